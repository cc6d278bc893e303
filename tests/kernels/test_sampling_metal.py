"""The kernel that draws tokens."""

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.engine import sampler
from mlxmoe.kernels.metal import check, library
from mlxmoe.kernels.metal.sampling import Draw, draw_by_kernel, draw_by_sorting
from tests.support.metal_shim import metal_source
from tests.support.sampling import FILTERS, assert_distributed, probabilities

pytestmark = [metal_source, pytest.mark.usefixtures("metal_kernel")]


@pytest.mark.parametrize("dtype", check.BOUNDS)
def test_the_check_passes(dtype):
    assert check.kernel_error(check.SAMPLER, dtype) == 0


@pytest.mark.parametrize("filters", FILTERS, ids=str)
def test_its_draws_follow_the_distribution(filters):
    rng = np.random.default_rng(0)
    logits = np.round(3 * rng.standard_normal(41)) / 2  # with ties
    logits[::9] = -np.inf
    draws = [Draw(rng.bytes(8), **filters) for _ in range(1500)]
    tokens = draw_by_kernel(mx.array(np.tile(logits, (len(draws), 1))), draws)
    assert_distributed(tokens.tolist(), probabilities(logits, **filters))


def test_it_draws_what_sorting_does_from_a_real_vocabulary():
    rng = np.random.default_rng(0)
    draws = [Draw(rng.bytes(8), **filters) for filters in FILTERS]
    logits = mx.array(3 * rng.standard_normal((len(draws), 151_936))).astype(mx.bfloat16)
    assert draw_by_kernel(logits, draws).tolist() == draw_by_sorting(logits, draws).tolist()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_it_ends_with_a_token_in_range_whatever_the_logits(value):
    logits = np.full((2, 200), value, np.float32)
    logits[1, ::2] = np.arange(100)
    assert max(draw_by_kernel(mx.array(logits), [Draw(bytes(8), 9.0, 3, 0.5)] * 2).tolist()) < 200


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("found.count < top_k", "found.count <= top_k"),
        ("top_p * total", "top_p"),
        ("token < chosen", "token > chosen"),
        ("gap < least_gap", "gap * coldness < least_gap"),
    ],
)
def test_the_check_notices_an_error(metal_kernel, monkeypatch, right, wrong):
    def with_error(name, inputs, outputs, source, **options):
        assert right in source
        source = source.replace(right, wrong).replace("while (!is_done)", "for (int i = 0; i < 50 && !is_done; i++)")
        return metal_kernel(f"{name}_{abs(hash(wrong))}", inputs, outputs, source, **options)

    monkeypatch.setattr(mx.fast, "metal_kernel", with_error)
    library.kernel.cache_clear()
    assert "disagrees" in check.problem([check.SAMPLER], "float32")


def test_a_reply_uses_it_and_is_the_same_as_by_sorting(olmoe, monkeypatch):
    options = dict(temperature=1.2, top_k=30, top_p=0.9, seed=3, max_tokens=12, min_tokens=12)
    with mlxmoe.load(olmoe, backend="mlx", dtype="float32") as model:
        monkeypatch.setattr(sampler, "machine", type("WithoutGpu", (), {"has_gpu": staticmethod(lambda: False)}))
        expected = mlxmoe.generate(model, "Hello", **options)
        monkeypatch.setattr(sampler, "machine", type("WithGpu", (), {"has_gpu": staticmethod(lambda: True)}))
        monkeypatch.delattr(sampler, "draw_by_sorting")
        assert mlxmoe.generate(model, "Hello", **options) == expected
