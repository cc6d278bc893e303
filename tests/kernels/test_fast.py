"""Our versions of `mx.fast`'s functions, against MLX's own."""

import mlx.core as mx
import numpy as np
import pytest

from tests.support import tiny

fast = pytest.importorskip("mlxmoe.kernels.native.fast")  # which needs the native kernels


def normal(*shape):
    return mx.array(np.random.default_rng(shape).standard_normal(shape), mx.float32)


@pytest.mark.parametrize("traditional", [False, True])
@pytest.mark.parametrize("shape", [(2, 3, 1, 16), (2, 1, 24)])
def test_rope(traditional, shape):
    x = normal(*shape)
    for options in (
        {"base": 500.0, "scale": 0.5, "offset": 7},
        {"base": None, "scale": 1.0, "offset": mx.array([3, 40]), "freqs": mx.array([1, 2, 3, 5, -8, 13, 21, mx.inf])},
    ):
        expected = mx.fast.rope(x, 16, traditional=traditional, **options)
        tiny.assert_close(fast.rope(x, 16, traditional=traditional, **options), expected, 1e-5)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("sinks", [None, normal(6)])
def test_attention(batch, sinks):
    """The keys are a slice of a cache with room to spare, and the values lie by token rather than by head."""
    q = normal(batch, 6, 1, 8)
    k = normal(batch, 2, 12, 8)[:, :, 1:10]
    v = normal(batch, 9, 2, 4).swapaxes(1, 2)
    cpu = fast.Processor(1, exact=True)
    for mask in (None, "causal", normal(1, 9) > 0, normal(batch, 6, 1, 9)):
        expected = mx.fast.scaled_dot_product_attention(q, k, v, scale=0.7, mask=mask, sinks=sinks)
        tiny.assert_close(fast.attention(cpu, q, k, v, scale=0.7, mask=mask, sinks=sinks), expected, 1e-5)
