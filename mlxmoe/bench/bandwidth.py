"""Measures how fast this machine reads its memory and its disk, in bytes a second."""

import fcntl
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxmoe import machine
from mlxmoe.files import cache_folder
from mlxmoe.formats.direct_io import aligned_bytes, open_uncached

# Far beyond any cache; and for a GPU, enough that the cost of submitting the work is lost in it.
CPU_BYTES, GPU_BYTES = 512 << 20, 2 << 30
SECONDS = 0.4  # for each measurement
READ_BYTES = 1 << 20  # about an expert's matrix
READERS = 8
HUGE_PAGE = 2 << 20
SCRATCH_BYTES = 64 << 20


def memory_speed(backend: str, threads: int | None) -> float:
    """As read by what runs the model: the GPU, or as many threads as the kernels have."""
    on_gpu = backend == "mlx" and machine.has_gpu()
    size = max(1 << 20, min(GPU_BYTES if on_gpu else CPU_BYTES, machine.available_memory(on_gpu) // 4))
    if on_gpu:
        return _device_speed(size)
    # NumPy's integer maximum is vectorized and releases the GIL, so it waits only for memory. Its sums do not.
    parts = np.array_split(np.ones(size // 4, np.uint32), threads or machine.usable_cores())
    with ThreadPoolExecutor(len(parts)) as pool:
        return size / _shortest(lambda: list(pool.map(np.max, parts)))


def _device_speed(size: int) -> float:
    values = mx.ones((size // 4096, 1024), mx.float32)
    mx.eval(values)
    seconds = _shortest(lambda: mx.eval(values.sum()))
    values = mx.array([])
    mx.clear_cache()
    return size / seconds


def _shortest(work: Callable[[], object]) -> float:
    times: list[float] = []
    while sum(times) < SECONDS or len(times) < 2:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return min(times)


def disk_speed(files: Sequence[Path]) -> float | None:
    """Parallel random reads past the page cache, of these files if they will do. None if it cannot be bypassed."""
    folder = cache_folder("models")
    try:
        if sum(path.stat().st_size for path in files) >= SCRATCH_BYTES and _reach_the_disk(files[0], folder):
            return _random_reads([path for path in files if path.stat().st_size >= READ_BYTES])
        with _scratch_file(folder) as path:
            return _random_reads([path])
    except OSError:
        return None


def _reach_the_disk(file: Path, folder: Path) -> bool:
    # macOS serves even uncached reads from pages that it already has, so a new file on the same disk is better.
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return hasattr(os, "O_DIRECT") or file.stat().st_dev != existing.stat().st_dev


@contextmanager
def _scratch_file(folder: Path) -> Iterator[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".disk-speed-", buffering=0) as file:
        if keep_out := getattr(fcntl, "F_NOCACHE", None):
            fcntl.fcntl(file, keep_out, 1)
        noise = aligned_bytes(READ_BYTES).data  # or macOS would keep it in its cache after all
        noise[:] = os.urandom(READ_BYTES)  # which no file system can compress
        for _ in range(SCRATCH_BYTES // READ_BYTES):
            file.write(noise)
        os.fsync(file)
        yield Path(file.name)


def _random_reads(files: Sequence[Path]) -> float | None:
    with ExitStack() as opened:
        blocks: list[tuple[int, int]] = []
        for path in files:
            if (descriptor := open_uncached(path)) is None:
                return None
            opened.callback(os.close, descriptor)
            blocks.append((descriptor, path.stat().st_size // READ_BYTES))
        weights = [count for _, count in blocks]

        def read(buffer: memoryview) -> int:
            total = 0
            while not total or time.perf_counter() < started + SECONDS:
                descriptor, count = random.choices(blocks, weights)[0]
                total += os.preadv(descriptor, [buffer], random.randrange(count) * READ_BYTES)
            return total

        buffers = _read_buffers()
        with ThreadPoolExecutor(READERS) as pool:
            started = time.perf_counter()
            return sum(pool.map(read, buffers)) / (time.perf_counter() - started)


def _read_buffers() -> list[memoryview]:
    # NumPy asks for huge pages. A read into scattered small ones has been five times slower, on a virtual disk.
    memory = np.ones(READERS * READ_BYTES + 2 * HUGE_PAGE, np.uint8)
    aligned = memory[-memory.ctypes.data % HUGE_PAGE :].data
    return [aligned[n * READ_BYTES : (n + 1) * READ_BYTES] for n in range(READERS)]
