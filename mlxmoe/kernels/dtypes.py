"""Element types by name, and arrays as both MLX and NumPy see them. NumPy holds bfloat16 as uint16."""

from functools import cache
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

HostArray = NDArray[Any]

FLOAT_TYPES = ("float32", "float16", "bfloat16")  # in the order of the native kernels' `float_type`


def numpy_type(name: str) -> np.dtype[Any]:
    return np.dtype("uint16" if name == "bfloat16" else name)


def mlx_type(name: str) -> mx.Dtype:
    dtype: mx.Dtype = getattr(mx, "bool_" if name == "bool" else name)
    return dtype


def type_name(dtype: mx.Dtype) -> str:
    return str(dtype).rpartition(".")[2]


def itemsize(name: str) -> int:
    return numpy_type(name).itemsize


def to_host(array: mx.array) -> HostArray:
    """Evaluate the array, and return a writable view of its memory."""
    return np.asarray(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array)


def from_host(values: HostArray, dtype: str) -> mx.array:
    return mx.array(values).view(mlx_type(dtype))


def bfloat16_to_float16(bits: HostArray, into: HostArray) -> None:
    """Convert as MLX does: to the nearest value, and to infinity beyond float16's range."""
    np.take(_float16_of_bits(), bits, out=into, mode="clip")  # the default mode would copy the result once more


@cache
def _float16_of_bits() -> HostArray:
    """A table of every bfloat16, as NumPy's own conversion is slower than a lookup on some processors."""
    with np.errstate(all="ignore"):
        return (np.arange(1 << 16, dtype=np.uint32) << 16).view(np.float32).astype(np.float16)


def allocate(shape: tuple[int, ...], dtype: str) -> tuple[mx.array, HostArray]:
    """An array, and a view through which it can be filled."""
    array = mx.zeros(shape, mlx_type(dtype))
    mx.eval(array)
    return array, to_host(array)
