"""Follows tensors through mlx-lm's `sanitize`, to learn which of its results are still plain bytes on disk.

`sanitize` is the only authority on a family's layout, but evaluating its results would load every expert. So it is
given lazy arrays that remember where they lie. Slicing, splitting, stacking, reshaping and turning keep track; any
other operation returns an ordinary lazy array, which then has to be computed.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.formats.tensors import Stored, Tensor
from mlxmoe.kernels.dtypes import HostArray, numpy_type, type_name
from mlxmoe.patches import Redirection


class Traced(mx.array):
    stored: Stored | None

    def __init__(self, array: mx.array, stored: Stored) -> None:
        super().__init__(array)
        self.stored = stored

    def follow(self, result: mx.array, change: Callable[[HostArray], HostArray]) -> mx.array:
        """`result`, traced if `change`, the same operation in NumPy, is a view of each region."""
        if self.stored is None:
            return result
        try:
            stored = Stored(tuple(region.viewed(change, type_name(result.dtype)) for region in self.stored.regions))
        except ValueError:  # it would need a copy
            return result
        forwards = all(stride >= 0 for stride in stored.regions[0].strides)
        return Traced(result, stored) if forwards and stored.shape == result.shape else result

    @property
    def is_joined(self) -> bool:
        """If so, only operations that leave the first axis alone can be applied region by region."""
        return self.stored is not None and len(self.stored.regions) > 1

    def __getitem__(self, index: Any) -> mx.array:
        result = super().__getitem__(index)
        parts = index if isinstance(index, tuple) else (index,)
        if result.ndim == 0 or not parts or not all(part is ... or isinstance(part, int | slice) for part in parts):
            return result
        keeps_first_axis = parts[0] == slice(None) or (parts[0] is ... and len(parts) <= self.ndim)
        return result if self.is_joined and not keeps_first_axis else self.follow(result, lambda view: view[parts])

    def _reshaped(self, result: mx.array) -> mx.array:
        if self.is_joined and result.shape[:1] != self.shape[:1]:
            return result
        shape = (-1, *result.shape[1:]) if self.is_joined else result.shape
        return self.follow(result, lambda view: view.reshape(shape, copy=False))

    def reshape(self, *args: Any, **kwargs: Any) -> mx.array:
        return self._reshaped(super().reshape(*args, **kwargs))

    def flatten(self, *args: Any, **kwargs: Any) -> mx.array:
        return self._reshaped(super().flatten(*args, **kwargs))

    def swapaxes(self, axis1: int, axis2: int, **kwargs: Any) -> mx.array:
        result = super().swapaxes(axis1, axis2, **kwargs)
        keeps_first_axis = axis1 % self.ndim and axis2 % self.ndim
        return self.follow(result, lambda view: view.swapaxes(axis1, axis2)) if keeps_first_axis else result

    def view(self, dtype: mx.Dtype, **kwargs: Any) -> mx.array:
        return self.follow(super().view(dtype, **kwargs), lambda view: view.view(numpy_type(type_name(dtype))))

    def astype(self, dtype: mx.Dtype, *args: Any, **kwargs: Any) -> mx.array:
        return self if dtype == self.dtype else super().astype(dtype, *args, **kwargs)


def _forgetting(name: str) -> Callable[..., Any]:
    def change_in_place(self: Traced, *args: Any) -> Any:
        self.stored = None
        return getattr(mx.array, name)(self, *args)

    return change_in_place


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul")
for _operator in ("setitem", *(f"i{name}" for name in (*_ARITHMETIC, "and", "or", "xor", "lshift", "rshift"))):
    setattr(Traced, f"__{_operator}__", _forgetting(f"__{_operator}__"))


def untraced(array: mx.array) -> Tensor:
    if not isinstance(array, Traced):
        return array
    return array.stored or mx.array(array)


def _joined(result: mx.array, pieces: Sequence[mx.array], axis: int | None) -> mx.array:
    places = [
        piece.stored for piece in pieces if isinstance(piece, Traced) and piece.stored and piece.dtype == result.dtype
    ]
    return Traced(result, Stored.joined(places)) if axis == 0 and len(places) == len(pieces) else result


def stack(arrays: list[mx.array], axis: int = 0, **kwargs: Any) -> mx.array:
    pieces = [array.reshape(1, *array.shape) for array in arrays if isinstance(array, Traced)]
    result = mx.stack(arrays, axis, **kwargs)
    return _joined(result, pieces, axis) if len(pieces) == len(arrays) else result


def concatenate(arrays: list[mx.array], axis: int | None = 0, **kwargs: Any) -> mx.array:
    return _joined(mx.concatenate(arrays, axis, **kwargs), arrays, axis)


def split(array: mx.array, indices_or_sections: Any, axis: int = 0, **kwargs: Any) -> list[mx.array]:
    pieces: list[mx.array] = list(mx.split(array, indices_or_sections, axis, **kwargs))
    if not isinstance(array, Traced):
        return pieces
    ends = list(accumulate(piece.shape[axis] for piece in pieces))
    before = (slice(None),) * (axis % array.ndim)
    return [array[(*before, slice(start, end))] for start, end in zip([0, *ends], ends, strict=False)]


def contiguous(array: mx.array, *args: Any, **kwargs: Any) -> mx.array:
    return array if isinstance(array, Traced) else mx.contiguous(array, *args, **kwargs)


TRACING_MX = SimpleNamespace(**vars(mx) | {each.__name__: each for each in (stack, concatenate, split, contiguous)})


def tracing_twin(model: nn.Module) -> Any:
    """The model with a `sanitize` that calls these functions in place of MLX's."""
    redirection = Redirection({id(mx): TRACING_MX}, lambda f: ".models." in str(f.__module__), follows_calls=True)
    return redirection.twin(model)
