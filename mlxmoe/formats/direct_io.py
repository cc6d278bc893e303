"""Reads pieces of a checkpoint's files while a model runs: merged where they adjoin, and uncached if asked.

The offset, length and address of an uncached read must be whole pages. Linux refuses any other, and macOS quietly
passes it through the cache.
"""

import fcntl
import mmap
import os
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from mlxmoe.formats.files import Files, read_fully
from mlxmoe.formats.tensors import Region
from mlxmoe.kernels.dtypes import HostArray, bfloat16_to_float16

LONGEST_READ = 4 << 20  # bytes; longer ones would leave threads idle, and could not be called off


class Piece(NamedTuple):
    """Bytes `start` to `end` of a file, and where they go.

    Without `layout`, they are read straight into place: `into` is aligned bytes that stand for the whole blocks that
    they touch. With it, they pass through a buffer, and `into` is an array of the region's shape.
    It may be float16 where the region is bfloat16.
    """

    path: Path
    start: int
    end: int
    into: HostArray
    layout: Region | None = None

    def continues_with(self, other: "Piece") -> bool:
        """Whether one read can take both. Regions whose rows interleave, as gate and up may, share one too."""
        if (self.layout is None) != (other.layout is None) or (self.path is not other.path and self.path != other.path):
            return False
        return other.start == self.end or (self.layout is not None and self.start <= other.start < self.end)


class PieceReader:
    """Safe from any thread."""

    def __init__(self, files: Files, paths: Iterable[Path], direct: bool) -> None:
        self._files = files
        self._descriptors = {path: files.descriptor(path) for path in paths}
        self._uncached: dict[Path, int] = {}
        self.warning = ""  # why direct reads were asked for in vain
        if direct:
            for path in self._descriptors:
                self._reopen_uncached(path)
        self._descriptors |= self._uncached
        self.is_direct = bool(self._uncached)
        self.block = mmap.PAGESIZE if self.is_direct else 1
        self._each_thread = threading.local()

    def _reopen_uncached(self, path: Path) -> None:
        """Direct reads need a descriptor of their own, and the path may by now lead to another file."""
        descriptor = open_uncached(path)
        if descriptor is not None and os.path.sameopenfile(descriptor, self._files.descriptor(path)):
            self._uncached[path] = descriptor
            return
        if descriptor is None and path.exists():
            self.warning = f"The file system of {path} refuses direct reads, so it will cache experts too."
        else:
            self.warning = (
                f"{path} has been replaced or removed. The model goes on with the file that it opened, "
                "but without direct reads, so the system will cache experts too."
            )
        if descriptor is not None:
            os.close(descriptor)

    def read(self, pieces: Sequence[Piece]) -> int:
        """Read pieces of which each continues the one before, and return the bytes that they cover."""
        first, block = pieces[0], self.block
        start, end = first.start - first.start % block, max([piece.end for piece in pieces])
        descriptor = self._descriptors[first.path]
        if first.layout is None and len(pieces) == 1:
            read_fully(first.path, descriptor, [first.into.data], start, end, block)
        elif first.layout is None:
            # A block that two pieces share is read into the earlier one, and copied to the later.
            skipped = [block if n and piece.start % block else 0 for n, piece in enumerate(pieces)]
            buffers = [piece.into[skip:].data for piece, skip in zip(pieces, skipped, strict=True)]
            read_fully(first.path, descriptor, buffers, start, end, block)
            for n, skip in enumerate(skipped):
                if skip:
                    pieces[n].into[:block] = pieces[n - 1].into[-block:]
        else:
            span = self._buffer(end - start + -end % block)
            read_fully(first.path, descriptor, [span.data], start, end, block)
            for piece in pieces:
                _copy_out(span, start, piece)
        return end - first.start

    def _buffer(self, size: int) -> HostArray:
        """Each thread keeps its own, as the system would have to map and clear a new one for every read."""
        usual = LONGEST_READ + 2 * self.block
        if size > usual:
            return aligned_bytes(size)
        if not hasattr(self._each_thread, "buffer"):
            self._each_thread.buffer = aligned_bytes(usual)
        buffer: HostArray = self._each_thread.buffer
        return buffer[:size]

    def check_unchanged(self, runs: Iterable[Sequence[Piece]]) -> None:
        """A write marks a file before it lands, so looking after the reads misses none."""
        for path in {run[0].path for run in runs}:
            self._files.check_as_opened(path, os.fstat(self._descriptors[path]))

    def close(self) -> None:
        while self._uncached:
            os.close(self._uncached.popitem()[1])


def _copy_out(span: HostArray, start: int, piece: Piece) -> None:
    """Put a piece in its place, from a buffer that holds the file from byte `start` on."""
    assert piece.layout is not None
    values = piece.layout.within(span, start)
    if piece.layout.dtype == "bfloat16" and piece.into.dtype == np.float16:
        bfloat16_to_float16(values, piece.into)
    else:
        piece.into[...] = values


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


def aligned_bytes(size: int) -> HostArray:
    """Memory that starts on a page."""
    return from_first_page(np.empty(size + mmap.PAGESIZE, np.uint8))[:size]


def from_first_page(memory: HostArray) -> HostArray:
    return memory[-memory.ctypes.data % mmap.PAGESIZE :]
