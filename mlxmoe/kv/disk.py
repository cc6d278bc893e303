"""Keeps prefixes' blocks and snapshots in files. docs/formats.md has the layout.

A file's name follows from its tokens. The files alone say what is cached: `disk_index` and `disk_usage` only spare
each request a look at them all.
"""

import hashlib
import json
import math
import os
import shutil
import time
import zlib
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from mlxmoe.files import cache_folder
from mlxmoe.kv import disk_journal, disk_usage, labels, leftovers
from mlxmoe.kv.blob import Blob, offsets_of
from mlxmoe.kv.disk_files import MAGIC, file_name, packed_header, read_header
from mlxmoe.kv.disk_index import DiskIndex
from mlxmoe.kv.disk_usage import DiskUsage
from mlxmoe.kv.keys import USUAL_TREE, Key
from mlxmoe.kv.labels import Label
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import format_size

FOLDER_PREFIX = "v2-"
LEFT_FREE = 2_000_000_000  # bytes of the disk
CLOSING_TIME = 5.0  # seconds for the writes that are still waiting


class DiskCache:
    """One model's part of the disk cache. It reads on the caller's thread, and writes on its own."""

    def __init__(self, identity: object, limit: int, report: Report) -> None:
        """`identity` is everything that shapes the caches, apart from the tokens."""
        self._identity = hashlib.sha256(MAGIC + json.dumps(identity, default=str).encode()).hexdigest()[:32]
        self._root = cache_folder("prefixes")
        self._folder = self._root / (FOLDER_PREFIX + self._identity)
        self._limit = limit
        self._report = report
        self._has_warned = False
        self._give_up_at = math.inf
        self._index = DiskIndex(self._folder)
        self._usage = DiskUsage(self._root)
        self._unreadable: set[Key] = set()
        self._writer = ThreadPoolExecutor(1, "mlxmoe-prefixes")
        self._writer.submit(leftovers.remove_version_1, self._root)
        # Every prompt looks among the first blocks, so they are listed before one comes.
        self._writer.submit(self._index.neighbours, Key(USUAL_TREE.root, 0, b""))

    def _path(self, key: Key) -> Path:
        return self._folder / key.parent / file_name(key)

    def blocks_beside(self, wanted: Key) -> list[Key]:
        """The block itself if it is on disk, and otherwise those with its parent that are nearest to it in order."""
        if os.path.exists(self._path(wanted)) and wanted not in self._unreadable:  # noqa: PTH110 (Path's can raise)
            return [wanted]
        return self._index.neighbours(wanted, self._unreadable)

    def snapshots_within(self, block: Key) -> list[Key]:
        """The snapshots on disk that follow some of this block's tokens."""
        return [key for key in self._index.beginnings(block, snapshots=True) if key not in self._unreadable]

    def read(self, key: Key) -> Blob | None:
        """A file's arrays, or None if it has gone or is damaged."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                header = read_header(file)
                is_right = (header["identity"], header["name"]) == (self._identity, path.name)
                if not is_right or file.tell() + offsets_of(header["layout"])[-1] != os.fstat(file.fileno()).st_size:
                    raise ValueError
                blob = Blob(header["tree"], header["layout"])
                data = memoryview(blob.memory)[: blob.nbytes]
                if file.readinto(data) != blob.nbytes or zlib.crc32(data) != header["crc32"]:
                    raise ValueError
            return blob
        except (OSError, ValueError):
            self._unreadable.add(key)
            disk_usage.remove(self._root, path)
            return None

    def save(self, key: Key, blob: Blob, label: Label | None, now: float) -> Future[bool] | None:
        """Writes a file in the background, or marks it as used if it is there. The blob must stay as it is."""
        self._unreadable.discard(key)
        return self._in_background(partial(self._save, key, blob, label, _used_at(key, now)))

    def touch(self, key: Key, now: float) -> Future[bool] | None:
        """Marks a file as used, in the background. The result is whether it is there: it is never written again."""
        return self._in_background(partial(_touch, self._path(key), _used_at(key, now)))

    def _in_background(self, job: Callable[[], bool]) -> Future[bool] | None:
        with suppress(RuntimeError):  # Python is exiting
            return self._writer.submit(job)
        return None

    def _save(self, key: Key, blob: Blob, label: Label | None, used_at: float) -> bool:
        path = self._path(key)
        with label.writing if label else nullcontext():
            if label and label.is_forgotten:
                return False
            try:
                self._root.parent.mkdir(parents=True, exist_ok=True)
                self._root.mkdir(0o700, exist_ok=True)
                if label:
                    labels.mark(path, label)
                if _touch(path, used_at):
                    return True
                with self._usage.locked():
                    return self._write(key, blob, used_at)
            except FileNotFoundError:  # the folder is being cleared
                return False
            except OSError as error:
                self._warn(f"Prefixes cannot be saved in {self._root}: {error.strerror or error}.")
                return False

    def _write(self, key: Key, blob: Blob, used_at: float) -> bool:
        if time.monotonic() > self._give_up_at:
            return False
        path = self._path(key)
        data = memoryview(blob.memory)[: blob.nbytes]
        about = {"identity": self._identity, "name": path.name, "tokens": key.tokens.hex(), "crc32": zlib.crc32(data)}
        start = packed_header(about | {"tree": blob.tree, "layout": blob.layout})
        if not self._make_room(len(start) + len(data), used_at):
            return False
        disk_journal.record(self._root, path)  # first, so that it is counted even if this process is killed
        _write_privately(path, start, data, used_at)
        disk_journal.record(self._root, path)
        if not key.is_snapshot:
            for shorter in self._index.beginnings(key, snapshots=False):
                if shorter != key:
                    disk_usage.remove(self._root, self._path(shorter))
        return True

    def _make_room(self, size: int, used_at: float) -> bool:
        """Evicts files that were last used before `used_at`, within the cap and the disk's free space."""
        self._usage.catch_up()
        most = min(self._limit, self._usage.nbytes + shutil.disk_usage(self._root).free - LEFT_FREE)
        has_room = self._usage.make_room(size, most, used_at)
        if not has_room and most < self._limit:
            self._warn(f"Prefixes are not being saved, as the disk has under {format_size(LEFT_FREE + size)} free.")
        return has_room

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._report(Progress("warning", message))

    def close(self) -> None:
        self._give_up_at = time.monotonic() + CLOSING_TIME
        self._writer.shutdown()


def _used_at(key: Key, now: float) -> float:
    """A file's time. Of a prefix, whose parts have one `now`, the end is the first to be evicted."""
    return now - (key.end + key.is_snapshot) * 1e-6


def _touch(path: Path, used_at: float) -> bool:
    try:
        os.utime(path, (used_at, used_at))
    except OSError:
        return False
    return True


def _write_privately(path: Path, start: bytes, data: memoryview, used_at: float) -> None:
    """Writes a file whole or not at all, for this user alone. The caller holds the folder's lock."""
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, exist_ok=True)
    unfinished = path.with_name(path.name + leftovers.UNFINISHED)
    try:
        with open(os.open(unfinished, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:  # noqa: PTH123
            file.writelines([start, data])
        os.utime(unfinished, (used_at, used_at))
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)
