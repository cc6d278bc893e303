"""The kernel that selects a router's experts."""

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.kernels import mlx_backend
from mlxmoe.kernels.metal import check, router
from tests.support import tiny
from tests.support.metal_shim import metal_source

pytestmark = [metal_source, pytest.mark.usefixtures("metal_kernel")]


@pytest.mark.parametrize("dtype", check.BOUNDS)
def test_the_check_passes(dtype):
    assert check.kernel_error(check.ROUTER, dtype) == 0


@pytest.mark.parametrize("shape", [(8,), (1, 1, 129), (2, 3, 300)], ids=str)
def test_it_is_a_stable_sort(shape):
    scores = np.random.default_rng(0).standard_normal(shape).round(1).astype(np.float32)
    np.testing.assert_array_equal(router.order_of(mx.array(scores)), scores.argsort(-1, kind="stable"))


def test_the_check_notices_ties_that_are_broken_another_way(monkeypatch):
    monkeypatch.setattr(check, "order_of", lambda scores: scores.shape[-1] - 1 - router.order_of(scores[:, ::-1]))
    assert "disagrees" in check.problem([check.ROUTER], "float32")


# The selection is in a method, in a helper, and in a compiled helper.
@pytest.mark.parametrize("family", ["qwen3_moe", "gemma4_text", "gpt_oss", "glm4_moe", "deepseek_v3", "nemotron_h"])
def test_a_familys_router_uses_it_and_gives_the_same_logits(tmp_path, monkeypatch, family):
    folder, calls, order_of = tiny.write_model(tmp_path, family), [], router.order_of
    monkeypatch.setattr(router, "order_of", lambda scores: calls.append(scores.shape) or order_of(scores))
    monkeypatch.setattr(mlx_backend, "machine", type("WithGpu", (), {"has_gpu": staticmethod(lambda: True)}))
    with mlxmoe.load(folder, backend="mlx", dtype="float32") as model:
        logits = tiny.logits_of(model)
    assert calls
    tiny.assert_close(logits, tiny.reference_logits(folder))
