"""Skipping neurons gives what zeroing them would, and does not touch their weights."""

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.sparsity.choice import best, pooled
from tests.support import tiny
from tests.support.routers import PROMPTS, SIZES, STEPS, decoded, masked, random_routers, saved
from tests.support.running import every_backend, is_recorded, needs_native

VARIANTS = {
    "norm first": {},
    "norm last": dict(do_layer_norm_before=False, word_embed_proj_dim=32),
    "odd sizes, no biases": dict(hidden_size=296, ffn_dim=1403, enable_bias=False),
    "quantized": dict(settings=lambda path: {"group_size": 32, "bits": 8, "mode": "affine"} if "fc" in path else None),
}


@every_backend
@pytest.mark.parametrize("variant", VARIANTS)
def test_skipping_equals_masking(tmp_path, backend, variant):
    folder = tiny.write_model(tmp_path / "model", "opt", **SIZES, **VARIANTS[variant])
    routers = random_routers(folder, rank=16 if variant == "norm first" else 160)
    kept = [int(0.1 * routers.origin.layout.neurons)] * 3
    options = dict(routers=saved(tmp_path / "routers", routers), head_density=0.5, neuron_density=0.1)
    with mlxmoe.load(folder, backend=backend, dtype="float32", threads=2, **options) as model:
        assert is_recorded(model) == (backend == "native")
        for prompts in (PROMPTS, PROMPTS[:1]):
            tiny.assert_close(decoded(model, prompts), masked(folder, routers, 4, kept, prompts))


@every_backend
@pytest.mark.parametrize("options", [{}, {"bits": 8}])
@pytest.mark.parametrize("dtype", [mx.float16, mx.bfloat16])
def test_other_neurons_are_not_read_in_16_bits(tmp_path, backend, dtype, options):
    """The routers can choose only among the first 40, and the others' weights are spoiled."""

    def spoiled(weights):
        for name in weights:
            if ".fc1." in name:
                weights[name][40:] = 1000
        return weights

    folder = tiny.write_model(tmp_path / "model", "opt", dtype=dtype, relayout=spoiled, **SIZES)
    routers = random_routers(folder, rank=1)
    for inward, outward in routers.neurons.values():
        outward[:] = np.repeat([1, -1, 0], [20, 20, 216])[:, None]
        inward /= 8
    counts, first = {1: [20] * 3}, STEPS[0][:1]
    with mlxmoe.load(folder, routers=saved(tmp_path / "routers", routers, counts), backend=backend, **options) as model:
        logits = np.array(model.forward(first, model.new_cache()))
    expected = masked(folder, routers, neurons=counts[1], prompts=[[]])[0]
    tiny.assert_close(logits, expected, 0.06)


@every_backend
def test_counts_follow_the_batch_size_and_large_ones_run_dense(opt, tmp_path, backend):
    routers = random_routers(opt)
    folder = saved(tmp_path / "routers", routers, {1: [10, 250, 30], 4: [40, 50, 999], 8: [5, 5, 5]})
    with mlxmoe.load(opt, routers=folder, backend=backend, dtype="float32") as model:
        tiny.assert_close(decoded(model, PROMPTS[:1]), masked(opt, routers, None, [10, None, 30], PROMPTS[:1]))
        tiny.assert_close(decoded(model), masked(opt, routers, None, [40, 50, None]))
        tiny.assert_close(np.array(model.forward(tiny.IDS, model.new_cache())), tiny.reference_logits(opt))
    for batch in (4, 8):
        (folder / f"mlp_router_configs_bsize_{batch}.csv").unlink()
    with mlxmoe.load(opt, routers=folder, backend=backend, dtype="float32") as model:
        tiny.assert_close(decoded(model), masked(opt, routers))
    with mlxmoe.load(opt, routers=folder, neuron_density=1, backend=backend, dtype="float32") as model:
        tiny.assert_close(decoded(model, PROMPTS[:1]), masked(opt, routers, prompts=PROMPTS[:1]))


@needs_native
def test_threads_change_no_bit(tmp_path):
    folder = tiny.write_model(tmp_path / "model", "opt", hidden_size=528, num_hidden_layers=1)
    options = dict(routers=saved(tmp_path / "routers", random_routers(folder)), neuron_density=0.3, backend="native")
    results = []
    for threads in (1, 3):
        with mlxmoe.load(folder, threads=threads, **options) as model:
            results.append(decoded(model))
    np.testing.assert_array_equal(*results)


def test_the_memory_plan_counts_the_copies(opt, tmp_path):
    options = dict(routers=saved(tmp_path / "routers", random_routers(opt)), neuron_density=0.1)
    with mlxmoe.load(opt, **options) as model:
        added = model.stats().shared_bytes - mlxmoe.describe(opt).shared_bytes
        assert model.stats().shared_bytes == mlxmoe.describe(opt, **options).shared_bytes
    assert added == 3 * 4 * (256 * 64 + 16 * (256 + 64) + 8 * 64 + 2 * 64)


def test_a_batch_keeps_the_largest_sums_of_positive_scores_and_then_the_nearest_misses():
    scores = np.array([[3, 2, -9, -1, -5], [-9, 2, 1, -7, -2]], np.float32)
    assert [best(pooled(scores), count).tolist() for count in (1, 2, 4)] == [[1], [0, 1], [0, 1, 2, 3]]
