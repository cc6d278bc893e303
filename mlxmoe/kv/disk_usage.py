"""Counts the disk cache's files, those of every model and process, and evicts the ones that were used longest ago."""

import fcntl
import heapq
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxmoe.kv import disk_journal, labels, leftovers
from mlxmoe.kv.disk_journal import JournalReader

MOST_FILES = 16384
LOCK_SECONDS = 2.0  # to wait for another writer, which may have been suspended
JOURNAL_MARGIN = 1024  # bytes that one write may add to the journal after room has been made
_SECONDS_BETWEEN_TRIES = 0.002


class DiskUsage:
    """One writer's count of the files. It is exact while that writer holds the lock."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._journal = JournalReader(root)
        self._sizes: dict[str, int] = {}  # by the path from the root
        self._by_age: list[tuple[float, str]] = []  # a heap; a file may since have been used again, or removed
        self._file_bytes = 0
        self._journal_bytes = 0
        self._has_timed_out = False

    @property
    def nbytes(self) -> int:
        return self._file_bytes + self._journal_bytes + JOURNAL_MARGIN

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other writers out of the folder. Raises `TimeoutError` if one does not let go."""
        descriptor = os.open(self._root, os.O_RDONLY)
        try:
            self._lock(descriptor)
            yield
        finally:
            os.close(descriptor)

    def _lock(self, descriptor: int) -> None:
        deadline = time.monotonic() + (0 if self._has_timed_out else LOCK_SECONDS)
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    self._has_timed_out = True
                    raise TimeoutError("another process is holding the folder") from None
                time.sleep(_SECONDS_BETWEEN_TRIES)
            else:
                self._has_timed_out = False
                return

    def catch_up(self) -> None:
        """Counts what has changed since the last call."""
        self._journal_bytes = disk_journal.begin(self._root)
        changes = self._journal.changes()
        if changes is None:
            self._count_all()
            return
        for name in changes:
            self._count(name)
            self._count(name + leftovers.UNFINISHED)  # if its writer was killed

    def _count_all(self) -> None:
        self._sizes = {}
        self._by_age = []
        self._file_bytes = 0
        for folder, _, names in os.walk(self._root):
            start = f"{folder}/".removeprefix(f"{self._root}/")
            for name in names:
                self._count(start + name)

    def _count(self, name: str) -> None:
        self._file_bytes -= self._sizes.pop(name, 0)
        if name == disk_journal.NAME:
            return
        with suppress(OSError, ValueError):
            found = os.lstat(f"{self._root}/{name}")
            self._sizes[name] = found.st_size
            self._file_bytes += found.st_size
            heapq.heappush(self._by_age, (found.st_mtime, name))

    def make_room(self, size: int, most: int, used_at: float) -> bool:
        """Evicts files last used before `used_at`, until `size` more bytes fit within `most`. True if they do."""
        while self.nbytes + size > most or len(self._sizes) >= MOST_FILES:
            if not self._by_age or self._by_age[0][0] >= used_at:
                return False
            self._evict_unless_used(*heapq.heappop(self._by_age))
        return True

    def _evict_unless_used(self, last_seen: float, name: str) -> None:
        path = self._root / name
        with suppress(OSError):
            if labels.is_needed(path):
                os.utime(path)  # so that it is not the oldest at every eviction
            if path.lstat().st_mtime <= last_seen:
                self._journal_bytes += len(name) + 1
                remove(self._root, path)
                if path.exists():  # it cannot be removed, so it stays counted, and is not tried again
                    return
        self._count(name)


def remove(root: Path, path: Path) -> None:
    """Removes a file of the cache, if that can be done, and tells the journal."""
    with suppress(OSError):
        leftovers.remove_file(path)
        disk_journal.record(root, path)
