"""Memory straight from the system, which takes none until it is written, and can be given back in part."""

import ctypes
import math
import mmap
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

LEAST_MAPPED = 1 << 18  # bytes of an array that has a mapping to itself
_MAP_FIXED = 0x10  # on macOS and Linux alike
_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64
_mmap.restype = ctypes.c_void_p
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
WORTH_TRIMMING = 1 << 20  # bytes


def reserve(size: int) -> mmap.mmap:
    return mmap.mmap(-1, max(1, size), flags=mmap.MAP_PRIVATE)


def empty(shape: Sequence[int], dtype: DTypeLike) -> NDArray[Any]:
    """An array whose memory goes back to the system when it is freed. `malloc` might keep it."""
    if (size := math.prod(shape) * np.dtype(dtype).itemsize) < LEAST_MAPPED:
        return np.empty(shape, dtype)
    prefer_large_pages(memory := reserve(size))
    return np.ndarray(shape, dtype, memory)


def trim_heap(freed: int) -> None:
    """Give the system what glibc has kept of `freed` bytes. Nothing made by `reserve` could use them otherwise."""
    if _malloc_trim and freed >= WORTH_TRIMMING:
        _malloc_trim(0)


def prefer_large_pages(memory: mmap.mmap) -> None:
    """A processor finds them sooner, and a disk, which is given a list of the pages, fills them faster."""
    with suppress(AttributeError, OSError):  # only Linux has them, and not every kernel
        memory.madvise(mmap.MADV_HUGEPAGE)


def release(memory: mmap.mmap, start: int, end: int) -> None:
    """The whole pages between these offsets become unwritten again. `madvise` would not free them on macOS."""
    start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
    if start < end:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory, start))
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_FIXED
        if _mmap(address, end - start, mmap.PROT_READ | mmap.PROT_WRITE, flags, -1, 0) != address:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
