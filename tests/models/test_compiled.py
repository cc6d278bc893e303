"""Compiled blocks. Other tests turn compiling off, since on a CPU it runs a C++ compiler for each new kernel."""

import gc

import mlx.core as mx
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.utils import load_model

import mlxmoe
from mlxmoe.engine import engine
from tests.support import tiny
from tests.support.device import watching
from tests.support.families import DENSE, MAIN, OTHERS
from tests.support.running import smallest_cache

QUICK = ["qwen3_moe", "qwen3_next"]
SLOW = [pytest.param(each, marks=pytest.mark.toolchain) for each in MAIN | OTHERS | DENSE if each not in QUICK]


@pytest.fixture(autouse=True)
def compiling():
    mx.enable_compile()
    yield
    if not mx.metal.is_available():
        mx.disable_compile()


def decoded(model):
    """Logits, the replies of a batch, and the count of experts used."""
    replies = mlxmoe.batch_generate(model, [tiny.IDS[:3], tiny.IDS[3:8]], max_tokens=4, min_tokens=4)
    return tiny.logits_of(model, tiny.IDS[:12]), replies, model.stats().expert_hits, model.stats().expert_map


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("family", QUICK + SLOW)
def test_compiling_changes_nothing(tmp_path, monkeypatch, family):
    if family == "muse_spark" and not mx.metal.is_available():
        pytest.skip("mlx-lm runs it only on Metal")
    folder, results = tiny.write_model(tmp_path, family), []
    compiled, compile = [], mx.compile
    monkeypatch.setattr(mx, "compile", lambda f, **more: compiled.append(f.__name__) or compile(f, **more))
    for is_on in (False, True):
        with mlxmoe.load(folder, backend="mlx", compile=is_on) as model:
            results.append(decoded(model))
            assert ("with_routing" in compiled) == is_on
    tiny.assert_same(results[1][0], results[0][0])
    assert results[1][1:] == results[0][1:]


@pytest.mark.parametrize("family", QUICK)
def test_a_step_has_fewer_operations_than_uncompiled_or_than_mlx_lms(tmp_path, monkeypatch, family):
    folder, counts = tiny.write_model(tmp_path, family, tiny.mixed_widths), []
    for is_on in (True, False):
        # A lone greedy reply has the fewest other operations, but its blocks with experts are never compiled.
        monkeypatch.setattr(engine, "_has_one_right_reply", lambda _, is_on=is_on: not is_on)
        with mlxmoe.load(folder, backend="mlx", compile=is_on) as model, watching() as device:
            mlxmoe.generate(model, [7], max_tokens=3, min_tokens=3)
        counts.append([graph for graph in device.graphs if graph["ArgReduce"]][-1].total())
    with watching() as device:
        list(generate_step(mx.array([7]), load_model(folder)[0], max_tokens=3))
    assert counts[0] < counts[1] < device.graphs[-1].total()


def test_a_seed_gives_the_same_reply_compiled_or_not(olmoe):
    with mlxmoe.load(olmoe, backend="mlx") as lazy:
        compiled = mlxmoe.generate(lazy, "Hi", max_tokens=30, temperature=0.9, seed=3)
        mx.disable_compile()
        assert mlxmoe.generate(lazy, "Hi", max_tokens=30, temperature=0.9, seed=3) == compiled
        mx.enable_compile()


def test_compiled_graphs_let_go_of_mapped_weights(tmp_path):
    folder = tiny.write_model(tmp_path, "qwen3_moe", moe_intermediate_size=2048)
    gc.collect()
    empty = mx.get_active_memory()
    with mlxmoe.load(folder, backend="mlx") as model:
        expected, experts = tiny.logits_of(model), model.stats().expert_bytes
        model.resize_cache(smallest_cache(folder))
        tiny.assert_same(tiny.logits_of(model), expected)
        assert mx.get_active_memory() - empty < experts / 4
    with mlxmoe.load(folder, backend="mlx") as model:
        tiny.logits_of(model)
    assert mx.get_active_memory() - empty < experts / 100
