"""Streamed decode steps whose graphs are built before their experts are known."""

import errno
import os
import sys
import threading
from collections import Counter
from functools import cache as remembered
from itertools import product

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import olmoe as mlx_lm_olmoe

import mlxmoe
from mlxmoe.experts.build_ahead import BuildAhead
from mlxmoe.experts.pool import _Slots
from mlxmoe.kernels.interface import Interrupted
from tests.support import tiny
from tests.support.decode_steps import decode, gpu, step
from tests.support.device import watching
from tests.support.families import EXPERTS
from tests.support.metal_shim import metal_source
from tests.support.running import refuses, smallest_cache, until

LAYERS = 4
CHOSEN = 2  # experts of a token


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=LAYERS)


@pytest.fixture(autouse=True)
def poisoned_slots(monkeypatch):
    """A slot holds NaNs from the moment that it is given to another expert."""
    pieces = _Slots.pieces

    def poison_first(part, region, slot):
        part._bytes[slot] = 255
        return pieces(part, region, slot)

    monkeypatch.setattr(_Slots, "pieces", poison_first)


@pytest.fixture
def opened(monkeypatch):
    """The layers that were built ahead."""
    layers = []
    open_layer = BuildAhead.open

    def noting(builder, layer, *arguments):
        layers.append(layer)
        return open_layer(builder, layer, *arguments)

    monkeypatch.setattr(BuildAhead, "open", noting)
    return layers


@remembered
def expert_bytes(folder):
    return smallest_cache(folder, backend="mlx")


def load(folder, slots=None, **options):
    options |= {"backend": "mlx", "compile": False, "warm_start": False}
    if slots:
        options |= {"experts": "streamed", "cache": slots * expert_bytes(folder)}
    return mlxmoe.load(folder, **options)


@remembered
def expected_logits(folder, work):
    with load(folder, experts="mapped") as mapped:
        return decode(mapped, work)


@pytest.mark.parametrize("speed", ["fast", "slow"])
def test_a_miss_at_every_layer_changes_no_bit(deep, opened, speed):
    with load(deep, slots=CHOSEN, prefetch=False) as model, gpu(speed):
        logits = decode(model, "reply")
        assert model.stats().expert_hits == 0
    assert opened == 5 * list(range(LAYERS))
    tiny.assert_same(logits, expected_logits(deep, "reply"))


def test_no_size_of_cache_changes_a_bit(deep, opened):
    """The small ones have too few slots to build ahead, and the large ones have layers that are whole."""
    expected = {work: expected_logits(deep, work) for work in ("reply", "batch", "draft")}
    for slots in (1, 3, 6, 17, 28):
        with load(deep, slots) as model:
            for work, speed in product(expected, ["fast", "slow"]):
                with gpu(speed):
                    tiny.assert_same(decode(model, work), expected[work])
    assert opened


@pytest.mark.parametrize("slots", [CHOSEN, 28])
def test_routing_that_needs_no_earlier_layer_changes_no_bit(deep, monkeypatch, slots):
    """DeepSeek V4 routes some layers by the token alone, so reading those choices shows nothing of earlier layers."""

    def routed_at_random(block, x):
        chosen = mx.array(random.permutation(EXPERTS)[:CHOSEN].astype(np.uint32))
        return block.switch_mlp(x, mx.broadcast_to(chosen, (*x.shape[:-1], CHOSEN))).sum(axis=-2)

    monkeypatch.setattr(mlx_lm_olmoe.OlmoeSparseMoeBlock, "__call__", routed_at_random)
    random = np.random.default_rng(0)
    logits = []
    for placement in ({"experts": "mapped"}, {"slots": slots, "prefetch": False}):
        with load(deep, **placement) as model, gpu("slow"):
            random = np.random.default_rng(0)  # after the load, which calls the block too
            logits.append(decode(model, "reply", steps=25))
    tiny.assert_same(*logits)


def test_a_batch_whose_rows_are_sorted_changes_no_bit(deep, opened):
    with load(deep, experts="mapped") as mapped:
        expected = decode(mapped, "large batch", steps=2)
    with load(deep, slots=12) as model, gpu("slow"):
        tiny.assert_same(decode(model, "large batch", steps=2), expected)
    assert len(opened) == 2 * LAYERS


@pytest.mark.parametrize(
    ("family", "work"),
    [("gpt_oss", "batch"), ("qwen3_next", "draft"), ("nemotron_h", "batch"), ("longcat_flash", "reply")],
)
def test_other_kinds_of_layer_change_no_bit(tmp_path, opened, family, work):
    folder = tiny.write_model(tmp_path, family, tiny.mixed_widths if family == "qwen3_next" else None)
    with load(folder, slots=3 * EXPERTS // 2) as model, gpu("slow"):
        logits = decode(model, work)
    assert opened
    tiny.assert_same(logits, expected_logits(folder, work))


@metal_source
@pytest.mark.usefixtures("metal_kernel")
def test_the_fused_step_changes_no_bit(deep, opened):
    with load(deep, experts="mapped", fused_step="on") as mapped:
        expected = logits_by_work(mapped)
    with load(deep, slots=12, fused_step="on") as model:
        for logits, right in zip(logits_by_work(model), expected, strict=True):
            tiny.assert_same(logits, right)
    assert opened


def logits_by_work(model):
    return [decode(model, work, steps=3) for work in ("reply", "batch", "draft")]


def test_a_step_has_the_mapped_models_operations_and_waits_once_a_layer(deep):
    totals = []
    for placement in ({"experts": "mapped"}, {"slots": 4, "prefetch": False}):
        with load(deep, **placement) as model, watching() as device:
            model.forward([7], model.new_cache())
        totals.append(sum(device.graphs, Counter()))
    mapped, streamed = totals
    assert set(streamed - mapped) <= {"Squeeze", "Split"}  # which are views
    assert len(device.waits) == LAYERS + 1  # and once for the logits


def calls_while_the_gpu_is_idle(model, monkeypatch):
    """For each layer of a step with no miss: the functions called from its wait's return to the next submission."""
    counts = []

    def count(frame, event, argument):
        counts[-1] += event in ("call", "c_call")

    def wait(*arrays, wait=mx.eval):
        sys.setprofile(None)
        wait(*arrays)
        counts.append(0)
        sys.setprofile(count)

    def submitting(*arrays, submit=mx.async_eval):
        sys.setprofile(None)
        submit(*arrays)

    model.forward([7], model.new_cache())
    cache = model.new_cache()
    misses = model.stats().expert_misses
    with monkeypatch.context() as patch:
        patch.setattr(mx, "eval", wait)
        patch.setattr(mx, "async_eval", submitting)
        model.forward([7], cache)
    model._thread.call(lambda: sys.setprofile(None))
    assert model.stats().expert_misses == misses
    return counts[:LAYERS]


def test_the_host_does_little_while_the_gpu_waits(deep, monkeypatch):
    with load(deep, slots=20, build_ahead=False) as model:
        plain = calls_while_the_gpu_is_idle(model, monkeypatch)
    with load(deep, slots=20) as model:
        ahead = calls_while_the_gpu_is_idle(model, monkeypatch)
    assert max(ahead) <= min(plain) / 4


@pytest.mark.parametrize("failing_read", [0, 1, LAYERS * CHOSEN - 1])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_step_that_fails_leaves_its_cache_and_the_pool_sound(deep, monkeypatch, failing_read, is_cancelled):
    expected = expected_logits(deep, "reply")
    tokens = np.random.default_rng(0).choice(tiny.IDS, (5, 1, 1)).tolist()
    cancel = threading.Event()
    with load(deep, slots=CHOSEN, prefetch=False, io_threads=1) as model, gpu("slow"):
        caches = [model.new_cache()]
        logits = [step(model, caches, tokens[0])]
        source = model._runner.model.manager.store.cache.reader._source
        reads = iter(range(1000))

        def fail_once(runs):
            if next(reads) != failing_read:
                return
            if not is_cancelled:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
            cancel.set()
            until(lambda: not cancel.is_set())

        monkeypatch.setattr(source, "check_unchanged", fail_once)  # which follows each expert's read
        with pytest.raises(Interrupted if is_cancelled else OSError):
            step(model, caches, tokens[1], [cancel])
        cancel.clear()
        logits += [step(model, caches, each) for each in tokens[1:]]
    tiny.assert_same(np.stack(logits), expected)


def test_a_failed_step_does_not_keep_the_pool_alive(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, intermediate_size=2048, num_hidden_layers=3)
    original = mlx_lm_olmoe.TransformerBlock.__call__

    def failing(layer, x, mask, cache):
        if cache is caches[0].layers[1]:
            layer.self_attn(x, mask, cache)  # so that its keys depend on the first layer, which is open
            raise ZeroDivisionError
        return original(layer, x, mask, cache)

    with load(folder, slots=20) as model:
        caches = [model.new_cache()]
        step(model, caches, [[7]])
        monkeypatch.setattr(mlx_lm_olmoe.TransformerBlock, "__call__", failing)
        with pytest.raises(ZeroDivisionError):
            step(model, caches, [[8]])
        before = mx.get_active_memory()
        pool = model.stats().expert_bytes
        model.resize_cache(expert_bytes(folder))
        assert before - mx.get_active_memory() > 0.9 * pool


def submit(hidden):
    mx.async_eval(hidden)


def submit_through_a_helper(hidden):
    submit(hidden)


def test_a_family_may_submit_its_layers_itself(deep, opened, monkeypatch):
    expected = expected_logits(deep, "reply")
    original = mlx_lm_olmoe.TransformerBlock.__call__

    def submitting(layer, x, mask, cache):
        hidden = original(layer, x, mask, cache)
        submit_through_a_helper(hidden)
        return hidden

    monkeypatch.setattr(mlx_lm_olmoe.TransformerBlock, "__call__", submitting)
    with load(deep, slots=6) as model, gpu("fast"):
        tiny.assert_same(decode(model, "reply"), expected)
    assert len(opened) == 5 * LAYERS


def test_reading_an_open_layer_is_an_error_and_then_the_model_waits_first(deep, monkeypatch):
    expected = expected_logits(deep, "reply")
    original = mlx_lm_olmoe.TransformerBlock.__call__

    def reading(layer, x, mask, cache):
        hidden = original(layer, x, mask, cache)
        hidden.sum().item()
        return hidden

    with load(deep, slots=6) as model:
        monkeypatch.setattr(mlx_lm_olmoe.TransformerBlock, "__call__", reading)
        with refuses("evaluated a layer before its streamed experts.*build_ahead=False"):
            decode(model, "reply")
        tiny.assert_same(decode(model, "reply"), expected)
