"""Makes MLX's CPU kernels round by shape, as Metal's do, only far more. What still repeats, repeats by construction."""

import math
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlxmoe.decoders import compiled


def round_by_shape(monkeypatch):
    """Call it before a model is loaded."""

    def shape(owner, name, kernel_of):
        original = getattr(owner, name)

        def shaped(*arguments, **options):
            return original(*arguments, **options) * (1 + kernel_of(*arguments, **options) % 13 / 128)

        monkeypatch.setattr(owner, name, shaped)

    shape(nn.Linear, "__call__", lambda _, x: math.prod(x.shape[:-1]))
    shape(mx, "quantized_matmul", lambda x, *_, **__: math.prod(x.shape[:-1]))
    shape(mx.fast, "scaled_dot_product_attention", lambda queries, *_, **__: queries.shape[2])
    shape(mx, "gather_mm", lambda *_, sorted_indices=False, **__: sorted_indices)
    shape(mx, "gather_qmm", _takes_sorted_kernel)
    monkeypatch.setattr(compiled, "mx", SimpleNamespace(array=mx.array, compile=_fusing))


def _takes_sorted_kernel(x, weight, scales, biases, lhs_indices=None, rhs_indices=None, sorted_indices=False, **_):
    """The rule of `GatherQMM::eval_gpu`."""
    return sorted_indices and lhs_indices is None and rhs_indices.size >= max(16, 4 * len(weight))


def _fusing(block):
    def fused(*inputs):
        output, routing = block(*inputs)
        return tree_map(lambda x: x * (1 + 1 / 64) if mx.issubdtype(x.dtype, mx.floating) else x, output), routing

    return fused
