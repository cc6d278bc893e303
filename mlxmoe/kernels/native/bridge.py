"""Carries activations between MLX and the kernels."""

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.dtypes import HostArray


def floats(x: mx.array) -> HostArray:
    return np.ascontiguousarray(x if x.dtype == mx.float32 else x.astype(mx.float32))


def integers(x: mx.array | HostArray) -> HostArray:
    return np.ascontiguousarray(x, np.int32)


def to_array(y: HostArray, dtype: mx.Dtype) -> mx.array:
    return mx.array(y).astype(dtype)
