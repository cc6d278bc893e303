"""Reads and maps a checkpoint's files."""

import mmap
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self, TypeGuard

import mlx.core as mx
import numpy as np
from numpy.lib.stride_tricks import as_strided

from mlxmoe import machine
from mlxmoe.errors import CheckpointError
from mlxmoe.formats.tensors import Ragged, Region, Stored, Tensor
from mlxmoe.kernels.dtypes import HostArray, itemsize, mlx_type, numpy_type, to_host
from mlxmoe.kernels.native import guard_mapping
from mlxmoe.pages import prefer_large_pages

MAX_READ = 1 << 30  # macOS refuses a read of 2 GiB or more
GPU_ALIGNMENT = 16  # bytes; enough for any vector type that Metal's kernels load
MOST_BUFFERS = 256  # in one read; systems take 1,024
LOAD_THREADS = 4  # as in MLX's own loader
LOAD_READ = 2 << 20  # bytes
LEAST_SHARE = 512 << 10  # bytes that are worth starting a thread for


class Files:
    """Holds every file open from the start, so that replacing one does not change a loaded model."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._descriptors: dict[Path, int] = {}
        self._mappings: dict[Path, mmap.mmap] = {}
        self._guards: list[object] = []
        try:
            for path in paths:
                self._descriptors[path] = os.open(path, os.O_RDONLY)
        except OSError as error:
            self.close()
            raise CheckpointError(f"Cannot open {error.filename}: {error.strerror}.") from None
        self._identities = {path: _identity(os.fstat(each)) for path, each in self._descriptors.items()}

    def close(self) -> None:
        """A mapping ends when the last array over it has gone."""
        self._guards.clear()
        self._mappings.clear()
        while self._descriptors:
            os.close(self._descriptors.popitem()[1])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def descriptor(self, path: Path) -> int:
        return self._descriptors[path]

    def check_as_opened(self, path: Path, found: os.stat_result) -> None:
        if self._identities[path] != _identity(found):
            raise CheckpointError(f"{path} has been changed or replaced since it was opened. Load the model again.")

    def check_mappings(self) -> None:
        """A write shows through a mapping, and so does a new end."""
        for path in self._mappings:
            self.check_as_opened(path, os.fstat(self._descriptors[path]))

    def check_unchanged(self) -> None:
        """All of them, however they are read. A change of date counts, since only that shows a write in place."""
        for path, descriptor in self._descriptors.items():
            self.check_as_opened(path, os.fstat(descriptor))

    def _read(self, region: Region, into: HostArray) -> None:
        if region.is_packed:
            spans = [_bytes_of(each) for each in ([into] if into.flags.c_contiguous else into)]
        else:
            spans = [np.empty(region.end - region.offset, np.uint8)]
        read_fully(
            region.path, self._descriptors[region.path], [span.data for span in spans], region.offset, region.end
        )
        if not region.is_packed:
            into[...] = region.within(spans[0], region.offset)

    def _fill(self, targets: Iterable[tuple[Stored, HostArray]]) -> None:
        """On several threads, as one cannot keep an SSD busy."""
        reads = [read for tensor, into in targets for read in _reads(tensor, into)]
        threads = min(LOAD_THREADS, len(reads), sum(into.nbytes for _, into in reads) // LEAST_SHARE)

        def read_all(share: Iterable[tuple[Region, HostArray]]) -> None:
            for region, into in share:
                self._read(region, into)

        if threads < 2:
            return read_all(reads)
        with ThreadPoolExecutor(threads, "mlxmoe-loader") as pool:
            list(pool.map(read_all, [reads[first::threads] for first in range(threads)]))

    def copy(self, tensor: Stored) -> HostArray:
        values = np.empty(tensor.shape, numpy_type(tensor.dtype))
        self._fill([(tensor, values)])
        return values

    def load(self, tensor: Tensor) -> mx.array:
        return self.load_all({"": tensor})[""]

    def load_all(self, tensors: Mapping[str, Tensor]) -> dict[str, mx.array]:
        """The tensors as evaluated arrays, read straight into MLX's memory, with one wait for the device."""
        arrays = {
            name: mx.contiguous(each) if isinstance(each, mx.array) else mx.zeros(each.shape, mlx_type(each.dtype))
            for name, each in tensors.items()
        }
        mx.eval(arrays)
        targets = []
        for name, tensor in tensors.items():
            if isinstance(tensor, Stored):
                targets.append((tensor, to_host(arrays[name])))
            elif isinstance(tensor, Ragged):
                for member, row in zip(tensor.members, to_host(arrays[name]), strict=True):
                    if isinstance(member, Region):
                        targets.append((Stored((member,)), row[: member.shape[0]]))
                    else:
                        row[: member.shape[0]] = member
        self._fill(targets)
        return arrays

    def load_joined(self, stacks: Mapping[str, Sequence[Stored]]) -> dict[str, mx.array]:
        """Each list of stacks as one, in which an expert has the rows of the first, then those of the next."""
        arrays = {}
        for name, parts in stacks.items():
            experts, rows, columns = parts[0].shape
            arrays[name] = mx.zeros((experts, len(parts) * rows, columns), mlx_type(parts[0].dtype))
        mx.eval(arrays)
        self._fill(
            target
            for name, parts in stacks.items()
            for target in zip(parts, np.split(to_host(arrays[name]), len(parts), axis=1), strict=True)
        )
        return arrays

    def member(self, tensor: Stored | Ragged, index: int) -> HostArray:
        """One of a stack, where it lies."""
        member = tensor.members[index]
        return self.view(member) if isinstance(member, Region) else member

    def _mapping(self, path: Path) -> mmap.mmap:
        if path not in self._mappings:
            self.check_as_opened(path, os.fstat(self._descriptors[path]))
            try:
                self._mappings[path] = mmap.mmap(self._descriptors[path], 0, access=mmap.ACCESS_READ)
            except OSError as error:
                raise CheckpointError(f"Cannot map {path}: {error.strerror}. Move it to a local disk.") from None
            prefer_large_pages(self._mappings[path])
            self._guards.append(guard_mapping(self._mappings[path]))
        return self._mappings[path]

    def touch(self, tensor: Stored | Ragged) -> None:
        """Bring its mapped pages in now, in order, which is several times faster than as tokens happen to ask."""
        for region in tensor.regions:
            np.frombuffer(self._mapping(region.path), np.uint8)[region.offset : region.end : mmap.PAGESIZE].max(
                initial=0
            )

    def let_pages_go(self) -> None:
        """Take mapped pages out of this process's memory. Those that are used again come back."""
        for mapping in self._mappings.values():
            mapping.madvise(mmap.MADV_DONTNEED)

    def view(self, region: Region) -> HostArray:
        """The region where it lies, in a memory map."""
        return region.within(np.frombuffer(self._mapping(region.path), np.uint8))

    def share(self, tensor: Tensor) -> mx.array | None:
        """The tensor as an MLX array over the memory map, or None if the GPU cannot read it there."""
        if not can_share(tensor):
            return None
        region = tensor.regions[0]
        (start, end), element = _pages_of(region), numpy_type(region.dtype)
        mapping = self._mapping(region.path)
        # The last page may run past the end of the file, where the system maps zeros.
        pages = as_strided(
            np.frombuffer(mapping, element, 1, start), ((end - start) // element.itemsize,), (element.itemsize,)
        )
        try:
            whole = mx.asarray(pages, copy=not machine.has_gpu())
        except ValueError:  # Metal would not take it
            return None
        if not machine.has_gpu():  # MLX has its own copy, so let ours go
            mapping.madvise(mmap.MADV_DONTNEED, start, region.end - start)
        first, last = ((offset - start) // element.itemsize for offset in (region.offset, region.end))
        array = whole[first:last].view(mlx_type(region.dtype)).reshape(region.shape)
        mx.eval(array)
        return array


def _bytes_of(values: HostArray) -> HostArray:
    return values.reshape(-1, copy=False).view(np.uint8)


def _reads(tensor: Stored, into: HostArray) -> Iterator[tuple[Region, HostArray]]:
    """The tensor in parts that can be read at once, each with its place."""
    start = 0
    for region in tensor.regions:
        place = into[start : start + region.shape[0]] if region.shape else into
        start += len(place) if region.shape else 0
        if region.is_packed and place.flags.c_contiguous:
            span = _bytes_of(place)
            for at in range(0, len(span), LOAD_READ):
                part = span[at : at + LOAD_READ]
                yield Region(region.path, region.offset + at, "uint8", part.shape, part.strides), part
        elif region.is_packed:  # one read scatters several experts
            count = max(1, min(MOST_BUFFERS, LOAD_READ // place[0].nbytes))
            for at in range(0, len(place), count):
                yield Stored((region,)).rows(at, at + count).regions[0], place[at : at + count]
        elif len(region.shape) < 3:
            yield region, place
        else:  # an expert at a time, so that the gaps between them are not read
            yield from zip(Stored((region,)).members, place, strict=True)


def _pages_of(region: Region) -> tuple[int, int]:
    """Metal takes whole pages."""
    return region.offset - region.offset % mmap.PAGESIZE, region.end + -region.end % mmap.PAGESIZE


def can_share(tensor: Tensor | None) -> TypeGuard[Stored]:
    """Whether the GPU can read it where it lies."""
    if not isinstance(tensor, Stored) or len(tensor.regions) > 1:
        return False
    region = tensor.regions[0]
    start, end = _pages_of(region)
    fits_a_dimension = (end - start) // itemsize(region.dtype) < 2**31
    return region.is_packed and region.offset % GPU_ALIGNMENT == 0 and fits_a_dimension


def _identity(found: os.stat_result) -> tuple[int, ...]:
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns


def read_fully(path: Path, descriptor: int, buffers: list[memoryview], start: int, end: int, block: int = 1) -> None:
    """Fill the buffers with the file from `start` on, at least as far as `end`. Safe from any thread.

    A short read is taken up again from a multiple of `block`, as an uncached one must be.
    """
    while start < end:
        try:
            count = os.preadv(descriptor, buffers if end - start < MAX_READ else [buffers[0][:MAX_READ]], start)
        except OSError as error:
            raise CheckpointError(f"Cannot read {path}: {error.strerror}. Is its disk still there?") from None
        if start + count >= end:
            return
        count -= count % block
        if count == 0:
            raise CheckpointError(f"{path} has been truncated since it was opened. Restore it, and load it again.")
        start += count
        while count >= len(buffers[0]):
            count, buffers = count - len(buffers[0]), buffers[1:]
        buffers = [buffers[0][count:], *buffers[1:]]
