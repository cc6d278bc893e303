"""Opens a file so that reading it bypasses the system's file cache.

The offset, length and address of each read must be whole pages. Linux refuses any other read, and macOS quietly passes
it through the cache.
"""

import fcntl
import mmap
import os
from pathlib import Path

import numpy as np

from mlxmoe.kernels.dtypes import Host


def open_uncached(path: Path) -> int | None:
    """A descriptor, which the caller closes; or None if the file system refuses."""
    try:
        descriptor = os.open(path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    except OSError:
        return None
    try:
        if hasattr(fcntl, "F_NOCACHE"):  # macOS
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        os.preadv(descriptor, [aligned_bytes(mmap.PAGESIZE).data], 0)  # some file systems refuse only now
        return descriptor
    except OSError:
        os.close(descriptor)
        return None


def aligned_bytes(size: int) -> Host:
    """Memory that starts on a page."""
    return from_first_page(np.empty(size + mmap.PAGESIZE, np.uint8))[:size]


def from_first_page(memory: Host) -> Host:
    return memory[-memory.ctypes.data % mmap.PAGESIZE :]
