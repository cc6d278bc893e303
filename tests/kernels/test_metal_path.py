"""What makes the mlx back end fast on Metal, as far as it can be counted on any device. See docs/metal.md."""

from itertools import islice
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.generate import generate_step
from mlx_lm.models.switch_layers import SwitchGLU
from mlx_lm.sample_utils import make_logits_processors, make_sampler
from mlx_lm.utils import load_model

import mlxmoe
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from mlxmoe.kernels import mlx_backend
from mlxmoe.kernels.dtypes import to_host
from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.interface import ExpertMlp, Projection
from tests.support import layouts, tiny
from tests.support.device import operations, watching
from tests.support.families import LAYERS
from tests.support.running import smallest_cache

PROMPT, TOKENS = tiny.IDS[:3], 6
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "top_k": 20, "min_p": 0.01, "repetition_penalty": 1.2, "seed": 1}


def write(folder, family="olmoe", **changes):
    settings = tiny.mxfp4_experts if family == "gpt_oss" else tiny.mixed_widths
    return tiny.write_model(folder, family, settings, mx.bfloat16, **changes)


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return write(tmp_path_factory.mktemp("quantized"), head_dim=32)


def decoding(model, **options):
    """The device, over the TOKENS that follow a reply's first."""
    with watching() as device:
        chunks = mlxmoe.stream_generate(model, PROMPT, max_tokens=TOKENS + 2, min_tokens=TOKENS + 2, **options)
        next(chunks)
        graphs, waits = len(device.graphs), len(device.waits)
        assert len(list(islice(chunks, TOKENS))) == TOKENS
        result = SimpleNamespace(graphs=device.graphs[graphs:], waits=device.waits[waits:])
        list(chunks)
    return result


@pytest.mark.parametrize("family", ["olmoe", "granitemoe", "qwen3_next", "deepseek_v3", "gpt_oss", "nemotron_h"])
def test_mapped_decode_waits_once_a_token_and_does_no_more_than_mlx_lm(tmp_path, family):
    peer, _ = load_model(write(tmp_path, family))
    sampled = {
        "sampler": make_sampler(0.8, top_p=0.9, top_k=20, min_p=0.01),
        "logits_processors": make_logits_processors(repetition_penalty=1.2),
    }
    with mlxmoe.load(tmp_path, backend="mlx", experts="mapped") as model:
        # The greedy reply repeats itself. The sampled one has nothing to draft, and must then cost no more.
        for our_options, their_options in (({"speculate": False}, {}), (SAMPLED, sampled)):
            ours = decoding(model, **our_options)
            assert ours.waits == [1] * TOKENS  # each with the next step behind it
            assert len(ours.graphs) == TOKENS
            with watching() as theirs:
                list(generate_step(mx.array(PROMPT), peer, max_tokens=TOKENS, **their_options))
            assert 0 < ours.graphs[-2].total() <= theirs.graphs[-1].total()
            assert "".join(model.stats().expert_map).count("#") == 2 * len(model.stats().expert_map)


@pytest.mark.parametrize("family", ["olmoe", "qwen3_next", "gpt_oss"])
@pytest.mark.parametrize(("experts", "is_aligned", "count"), [("mapped", 0, 2), ("streamed", 1, 2), ("mapped", 1, 3)])
def test_gate_and_up_are_one_product_unless_they_are_used_in_place(tmp_path, family, experts, is_aligned, count):
    folder = layouts.with_data_at(write(tmp_path / "saved", family), 1)
    if is_aligned:
        convert(tmp_path / "saved", folder := tmp_path / "aligned", Recipe(), overwrite=False, report=lambda _: None)
    with mlxmoe.load(folder, backend="mlx", experts=experts, prefetch=False, early_submit=False) as model:
        cache = model.new_cache()
        with watching() as device:
            model.forward([7], cache)
    assert sum(graph["GatherQMM"] for graph in device.graphs) == count * LAYERS


def test_gate_and_up_of_different_widths_stay_apart(tmp_path):
    def settings(path):
        return {"group_size": 32, "bits": 8 if path.endswith("gate_proj") else 4} if "switch_mlp" in path else None

    folder = layouts.with_data_at(tiny.write_model(tmp_path, settings=settings), 1)
    for experts in ("mapped", "streamed"):
        with mlxmoe.load(folder, backend="mlx", experts=experts) as model:
            tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(folder))


def test_a_quantized_cache_adds_no_waits(quantized):
    with mlxmoe.load(quantized, backend="mlx", experts="mapped", kv_bits=4) as model:
        assert decoding(model, **SAMPLED).waits == [1] * TOKENS


def test_streamed_decode_waits_once_a_layer(quantized):
    with mlxmoe.load(quantized, backend="mlx", cache=6 * smallest_cache(quantized)) as model:
        waits = decoding(model).waits
    assert TOKENS < len(waits) <= TOKENS * (LAYERS + 1)  # and once for the token


@pytest.mark.parametrize("experts", ["mapped", "streamed"])
def test_prefill_computes_no_logits(tmp_path, experts):
    def only_the_head(path):
        return {"group_size": 32, "bits": 4} if path == "lm_head" else None

    folder = tiny.write_model(tmp_path, settings=only_the_head)
    with mlxmoe.load(folder, backend="mlx", experts=experts) as model, watching() as device:
        model.prefill(tiny.IDS, model.new_cache())
        assert device.graphs
        assert not any(graph["QuantizedMatmul"] for graph in device.graphs)
        mlxmoe.generate(model, tiny.IDS, max_tokens=1)
        assert sum(graph["QuantizedMatmul"] for graph in device.graphs) == 1


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The scales of one projection's experts take 256 KiB, as do the codes of its embedding and of its head."""
    return write(tmp_path_factory.mktemp("wide"), num_experts=512, vocab_size=8192, intermediate_size=128)


@pytest.mark.parametrize("experts", ["mapped", "streamed"])
@pytest.mark.parametrize("dtype", [None, "float16"])
def test_a_step_copies_no_stack_of_weights(wide, experts, dtype):
    with mlxmoe.load(wide, backend="mlx", experts=experts, dtype=dtype) as model:
        cache = model.new_cache()
        model.forward(PROMPT, cache)
        mx.reset_peak_memory()
        model.forward([7], cache)
        assert mx.get_peak_memory() - mx.get_active_memory() < 256 << 10


@pytest.fixture
def products(monkeypatch):
    """For each gather_qmm, the experts that it was given, and whether Metal would use its sorted kernel."""
    calls, original = [], mx.gather_qmm

    def gather_qmm(x, weight, scales, biases, lhs_indices=None, rhs_indices=None, sorted_indices=False, **options):
        assert scales.dtype == biases.dtype == x.dtype  # or they are cast
        # What is still lazy has been gathered, and so will be dense.
        assert all(operations([part]) or to_host(part).flags.c_contiguous for part in (weight, scales, biases))
        has_rows = rhs_indices.size >= max(16, 4 * len(weight))
        calls.append((len(weight), sorted_indices and lhs_indices is None and x.shape[-2] == 1 and has_rows))
        return original(x, weight, scales, biases, lhs_indices, rhs_indices, sorted_indices=sorted_indices, **options)

    monkeypatch.setattr(mx, "gather_qmm", gather_qmm)
    return calls


@pytest.mark.parametrize("experts", ["mapped", "streamed"])
def test_prefill_gives_dense_stacks_to_the_sorted_kernel(quantized, products, experts):
    with mlxmoe.load(quantized, backend="mlx", experts=experts) as model:
        model.forward(tiny.IDS * 4, model.new_cache())
    assert products
    assert all(is_sorted for _, is_sorted in products)


SLOTS, EXPERTS = 300, 8


@pytest.fixture(scope="module")
def pooled():
    """A kernel over a large pool, where its layer's experts lie, and mlx-lm's layer of only those."""
    layer, table = SwitchGLU(64, 64, EXPERTS), np.random.default_rng(0).permutation(SLOTS)[:EXPERTS].astype(np.uint32)
    projections = []
    for name in ("up_proj", "gate_proj", "down_proj"):
        layer[name] = layer[name].to_quantized(32, 4)
        pool = {part: mx.zeros((SLOTS, *a.shape[1:]), a.dtype) for part, a in layer[name].parameters().items()}
        for part, array in pool.items():
            array[mx.array(table)] = layer[name][part]
        mx.eval(pool)
        weights = SimpleNamespace(encoding=Encoding("affine", 4, 32), shape=(SLOTS, 64, 64), as_arrays=pool.copy)
        projections.append(Projection(weights))
    return ExpertMlp(projections[:2], layer.activation, projections[2]), table, layer


def routed(tokens):
    rng = np.random.default_rng(tokens)
    return mx.array(rng.standard_normal((1, tokens, 64))), rng.integers(EXPERTS, size=(1, tokens, 2), dtype=np.uint32)


@pytest.mark.parametrize(
    ("tokens", "limit", "expected"),
    [(1, 1e9, (SLOTS, False)), (40, 1e9, (EXPERTS, True)), (40, 1e4, (SLOTS, False)), (600, 1e9, (SLOTS, True))],
)
def test_experts_leave_a_pool_only_to_reach_the_sorted_kernel(pooled, products, monkeypatch, tokens, limit, expected):
    monkeypatch.setattr(mlx_backend, "GATHER_BYTES", limit)
    (mlp, table, layer), (x, experts) = pooled, routed(tokens)
    y = mlx_backend.MlxBackend(None).experts(mlp)(x, mx.array(experts), table[experts].reshape(-1))
    assert products == [expected] * 3
    monkeypatch.undo()
    tiny.assert_close(y, np.array(layer(x, mx.array(experts))))


@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_slots_on_the_device_are_not_read_back(pooled, tokens):
    (mlp, table, layer), (x, experts) = pooled, routed(tokens)
    kernel, experts = mlx_backend.MlxBackend(None).experts(mlp), mx.array(experts)
    with watching() as device:
        y = kernel(x, experts, mx.array(table)[experts])
        assert not device.graphs
        y = np.array(y)
        assert device.waits == [0]
    tiny.assert_close(y, np.array(layer(x, experts)))
