"""Parts of layers' caches as plain bytes, which any thread may read, and which take no memory of MLX's."""

import math
import mmap
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from itertools import accumulate
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe import pages
from mlxmoe.kernels.dtypes import HostArray, allocate, itemsize, numpy_type, type_name

Array = mx.array | HostArray
Layout = list[tuple[str, Sequence[int], bool]]  # each array's type and shape, and whether it is MLX's

ALIGNMENT = 64  # bytes


def flatten(value: Any, arrays: list[Array]) -> Any:
    """The value as JSON. Its arrays are appended to `arrays`, and named by their place there."""
    if isinstance(value, mx.array | np.ndarray):
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, dict):
        return {"dict": {name: flatten(each, arrays) for name, each in value.items()}}
    if isinstance(value, list | tuple):
        return {"list" if isinstance(value, list) else "tuple": [flatten(each, arrays) for each in value]}
    if value is None or isinstance(value, int | float | str):
        return value
    raise TypeError(f"a cache cannot be kept if it holds a {type(value).__name__}")


def unflatten(tree: Any, arrays: Sequence[Array]) -> Any:
    if not isinstance(tree, dict):
        return tree
    ((kind, value),) = tree.items()
    if kind == "dict":
        return {name: unflatten(each, arrays) for name, each in value.items()}
    if kind == "array":
        return arrays[value]
    return (list if kind == "list" else tuple)(unflatten(each, arrays) for each in value)


def layout_of(arrays: Sequence[Array]) -> Layout:
    return [(type_name(array.dtype), array.shape, isinstance(array, mx.array)) for array in arrays]  # type: ignore[arg-type]


def offsets_of(layout: Layout) -> list[int]:
    """Where each array starts, and then where the last one ends."""
    sizes = (itemsize(dtype) * math.prod(shape) for dtype, shape, _ in layout)
    return [0, *accumulate(size + -size % ALIGNMENT for size in sizes)]


def new_array(dtype: str, shape: Sequence[int], is_mlx: bool) -> tuple[Array, HostArray]:
    """An array, and a view through which it can be filled."""
    return allocate(tuple(shape), dtype) if is_mlx else (host := pages.empty(shape, dtype), host)


class Blob:
    """Arrays, one after another, and the `tree` that says whose they are."""

    def __init__(self, tree: Any, layout: Layout) -> None:
        self.tree, self.layout, self._offsets = tree, layout, offsets_of(layout)
        self.nbytes = self._offsets[-1]
        self._memory = pages.reserve(self.nbytes)
        self._filling: Future[None] | None = None
        with suppress(AttributeError, OSError):  # many are filled side by side, and each would take a large page early
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)

    @property
    def memory(self) -> mmap.mmap:
        """The blob's bytes, once any filling in the background is over."""
        if self._filling:
            self._filling.result()
        return self._memory

    def fill(self, sources: list[HostArray]) -> None:
        """Copy in every array. The list is emptied on the way, so that each is freed as soon as it has been copied."""
        while sources:
            number = len(sources) - 1
            self._view(self._memory, number)[...] = sources.pop()

    def fill_in_background(self, sources: list[HostArray]) -> None:
        """Like `fill`, on a thread of its own. Nothing may write to the sources meanwhile."""
        copier = ThreadPoolExecutor(1, "mlxmoe-snapshot")
        self._filling = copier.submit(self.fill, sources)
        copier.shutdown(wait=False)

    def __getitem__(self, number: int) -> HostArray:
        return self._view(self.memory, number)

    def _view(self, memory: mmap.mmap, number: int) -> HostArray:
        dtype, shape, _ = self.layout[number]
        return np.ndarray(shape, numpy_type(dtype), memory, self._offsets[number])

    def release_through(self, number: int) -> None:
        """Give back the memory of the arrays up to this one."""
        start = self._offsets[number]
        pages.release(self.memory, start - start % mmap.PAGESIZE, self._offsets[number + 1])
