"""Carries activations between MLX and the kernels."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.dtypes import HostArray


def floats(x: mx.array) -> HostArray:
    return np.ascontiguousarray(x if x.dtype == mx.float32 else x.astype(mx.float32))


def integers(x: mx.array | HostArray) -> HostArray:
    return np.ascontiguousarray(x, np.int32)


def to_array(y: HostArray, dtype: mx.Dtype) -> mx.array:
    return mx.array(y).astype(dtype)


def from_floats(y: HostArray, dtype: mx.Dtype) -> mx.array:
    """`to_array` for one token's activations, which a library's code will rearrange and hand back."""
    return _Small(y) if dtype == mx.float32 else to_array(y, dtype)


class _Small(mx.array):
    """An array that is rearranged at once, by copying. Evaluating a lazy view would wait for MLX's thread."""

    def reshape(self, *shape: Any, **stream: Any) -> mx.array:
        return _Small(np.asarray(self).reshape(*shape))

    def transpose(self, *axes: Any, **stream: Any) -> mx.array:
        return _Small(np.asarray(self).transpose(*axes))
