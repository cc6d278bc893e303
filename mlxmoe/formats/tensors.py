"""Where a tensor's bytes lie on disk."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import mlx.core as mx
import numpy as np
from numpy.lib.stride_tricks import as_strided

from mlxmoe.kernels.dtypes import HostArray, itemsize, numpy_type, type_name
from mlxmoe.kernels.encodings import Shape


@dataclass(frozen=True)
class Region:
    """A strided array in a file."""

    path: Path
    offset: int
    dtype: str
    shape: Shape
    strides: Shape  # bytes

    @classmethod
    def packed(cls, path: Path, offset: int, dtype: str, shape: Shape) -> "Region":
        strides = tuple(itemsize(dtype) * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(path, offset, dtype, shape, strides)

    @property
    def nbytes(self) -> int:
        return itemsize(self.dtype) * math.prod(self.shape)

    @cached_property
    def end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + (last + itemsize(self.dtype) if self.nbytes else 0)

    @cached_property
    def is_packed(self) -> bool:
        """Whether it is one run of bytes, in row order."""
        packed = Region.packed(self.path, self.offset, self.dtype, self.shape).strides
        return all(size == 1 or a == b for size, a, b in zip(self.shape, self.strides, packed, strict=True))

    def viewed(self, change: Callable[[HostArray], HostArray], dtype: str | None = None) -> "Region":
        """The region that a NumPy view of this one covers. `change` must not touch elements: there are none."""
        phantom = as_strided(np.empty(1, numpy_type(self.dtype)), self.shape, self.strides)
        view = change(phantom)
        moved = view.__array_interface__["data"][0] - phantom.__array_interface__["data"][0]
        return Region(self.path, self.offset + moved, dtype or self.dtype, view.shape, view.strides)

    def within(self, buffer: HostArray, start: int = 0) -> HostArray:
        """This region's elements in a buffer that holds the file from byte `start` on."""
        return np.ndarray(self.shape, numpy_type(self.dtype), buffer, self.offset - start, self.strides)


@dataclass(frozen=True)
class Stored:
    """A tensor on disk: one region, or several joined along the first axis."""

    regions: tuple[Region, ...]

    @classmethod
    def joined(cls, tensors: Sequence["Stored"]) -> "Stored":
        return cls(tuple(region for tensor in tensors for region in tensor.regions))

    @property
    def dtype(self) -> str:
        return self.regions[0].dtype

    @cached_property
    def shape(self) -> Shape:
        first = self.regions[0].shape
        return (sum(region.shape[0] for region in self.regions), *first[1:]) if first else ()

    @property
    def nbytes(self) -> int:
        return sum(region.nbytes for region in self.regions)

    @property
    def has_packed_rows(self) -> bool:
        return all(r.shape[-1] == 1 or r.strides[-1] == itemsize(r.dtype) for r in self.regions)

    def rows(self, start: int, stop: int) -> "Stored":
        """A slice along the first axis."""
        kept = []
        for region in self.regions:
            first, last = max(start, 0), min(stop, region.shape[0])
            if first < last:
                offset = region.offset + first * region.strides[0]
                kept.append(replace(region, offset=offset, shape=(last - first, *region.shape[1:])))
            start, stop = start - region.shape[0], stop - region.shape[0]
        return Stored(tuple(kept))

    @cached_property
    def members(self) -> tuple[Region, ...]:
        """The tensor's slices along its first axis: for a stack of experts, each expert."""
        return tuple(
            Region(region.path, region.offset + i * region.strides[0], self.dtype, self.shape[1:], region.strides[1:])
            for region in self.regions
            for i in range(region.shape[0])
        )


@dataclass(frozen=True, eq=False)
class Ragged:
    """A stack of flat members, each on disk or in memory. They may be shorter than the shape says."""

    dtype: str
    shape: Shape
    members: tuple[Region | HostArray, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return tuple(member for member in self.members if isinstance(member, Region))

    def __getitem__(self, run: slice) -> "Ragged":
        members = self.members[run]
        return Ragged(self.dtype, (len(members), *self.shape[1:]), members)


@dataclass(frozen=True)
class Decoded:
    """A stack in an encoding that no kernel reads. It is converted, a member at a time."""

    dtype: str
    shape: Shape
    member: Callable[[int, Callable[[Stored], HostArray]], HostArray]  # takes its index, and a way to read from disk


# What is not simply on disk is a lazy array, which only the thread that made it can evaluate.
Tensor = Stored | Ragged | Decoded | mx.array


def dtype_of(tensor: Tensor) -> str:
    return type_name(tensor.dtype) if isinstance(tensor, mx.array) else tensor.dtype
