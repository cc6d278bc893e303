"""Does the commonest small steps between two kernels at once, in NumPy.

Evaluating even a reshape makes MLX wake another thread and wait for it, which takes as long as a projection.
Whatever is not covered here is left to MLX, so this changes only speed.
"""

from typing import Any

import mlx.core as mx
import numpy as np


class Computed(mx.array):
    """An array that is known to be evaluated: float32 values, or uint32 indices."""

    def reshape(self, *shape: Any, **stream: Any) -> mx.array:
        return Computed(np.asarray(self).reshape(*shape))

    def transpose(self, *axes: Any, **stream: Any) -> mx.array:
        return Computed(np.asarray(self).transpose(*axes))

    def swapaxes(self, axis1: int, axis2: int, **stream: Any) -> mx.array:
        return Computed(np.asarray(self).swapaxes(axis1, axis2))

    def astype(self, dtype: mx.Dtype, *args: Any, **kwargs: Any) -> mx.array:
        return Computed(np.asarray(self)) if dtype == self.dtype else super().astype(dtype, *args, **kwargs)

    def sum(self, axis: Any = None, keepdims: bool = False, **stream: Any) -> mx.array:
        if axis is None or not _are_floats(self):
            return super().sum(axis, keepdims)
        return Computed(np.asarray(self).sum(axis, keepdims=keepdims))

    def __getitem__(self, index: Any) -> mx.array:
        if type(index) is tuple and len(index) == 2 and index[0] is ... and isinstance(index[1], slice | None):
            return Computed(np.asarray(self)[index].copy())
        return super().__getitem__(index)

    def __matmul__(self, other: mx.array) -> mx.array:
        return mx.array(self) @ other  # only a plain array lets another subclass answer first

    def __neg__(self) -> mx.array:
        return Computed(-np.asarray(self)) if _are_floats(self) else super().__neg__()

    def __add__(self, other: Any) -> mx.array:
        return Computed(np.asarray(self) + np.asarray(other)) if _are_floats(self, other) else super().__add__(other)

    def __mul__(self, other: Any) -> mx.array:
        if type(other) is float and _are_floats(self):
            return Computed(np.asarray(self) * other)
        return Computed(np.asarray(self) * np.asarray(other)) if _are_floats(self, other) else super().__mul__(other)


def _are_floats(a: Any, b: Any = None) -> bool:
    return type(a) is Computed and a.dtype == mx.float32 and (b is None or _are_floats(b))


def _argpartition(a: mx.array, kth: int, axis: int | None = -1) -> mx.array:
    if not _are_floats(a):
        return mx.argpartition(a, kth, axis)
    # A stable sort is one valid partition, and breaks ties as MLX does.
    return Computed(np.asarray(a).argsort(axis, kind="stable").astype(np.uint32))


def _take_along_axis(a: mx.array, indices: mx.array, axis: int | None = None) -> mx.array:
    if type(a) is not Computed or type(indices) is not Computed:
        return mx.take_along_axis(a, indices, axis)
    return Computed(np.take_along_axis(np.asarray(a), np.asarray(indices), axis))


def _softmax(a: mx.array, axis: Any = None, precise: bool = False) -> mx.array:
    if not _are_floats(a):
        return mx.softmax(a, axis, precise=precise)
    values = np.asarray(a)
    weights = np.exp(values - values.max(axis, keepdims=True))
    return Computed(weights / weights.sum(axis, keepdims=True))


def _stop_gradient(a: mx.array) -> mx.array:
    return a  # nothing is trained here


# Stand-ins for the functions of `mlx.core` that routers use.
ROUTING_FUNCTIONS = {
    "argpartition": _argpartition,
    "take_along_axis": _take_along_axis,
    "softmax": _softmax,
    "stop_gradient": _stop_gradient,
}
