"""Keeps prefixes' blocks and checkpoints in files. docs/formats.md has the layout.

A file's name follows from its tokens, so there is no index for two processes to disagree about.
"""

import hashlib
import json
import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from mlxmoe.files import cache_folder
from mlxmoe.kv import labels, leftovers
from mlxmoe.kv.blob import Blob, offsets_of
from mlxmoe.kv.keys import Key
from mlxmoe.kv.labels import Label
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import format_size

MAGIC = b"mlxmoe-prefix-2\n"  # with the version, which must change whenever a cache would be computed differently
FOLDER_PREFIX = "v2-"
MOST_HEADER = 1 << 22  # bytes
MOST_FILES = 16384
LEFT_FREE = 2_000_000_000  # bytes of the disk
RECOUNT_AFTER = 1.0  # seconds; another process may have written since
CLOSING_TIME = 5.0  # seconds for the writes that are still waiting


class DiskCache:
    def __init__(self, identity: object, limit: int, report: Report) -> None:
        """`identity` is everything that shapes the caches, apart from the tokens."""
        self._identity = hashlib.sha256(MAGIC + json.dumps(identity, default=str).encode()).hexdigest()[:32]
        self._folder = cache_folder("prefixes") / (FOLDER_PREFIX + self._identity)
        self._limit, self._report, self._has_warned = limit, report, False
        self._writer = ThreadPoolExecutor(1, "mlxmoe-prefixes")
        self._files: dict[str, tuple[float, int]] = {}  # of every model: when each was used, and its size
        self._counted_at, self._give_up_at = -RECOUNT_AFTER, float("inf")
        self._unreadable: set[Key] = set()
        self._writer.submit(leftovers.remove_version_1, self._folder.parent)

    def _path(self, key: Key) -> Path:
        return self._folder / key.parent / _name(key)

    def blocks_beside(self, wanted: Key) -> list[Key]:
        """Those with the same parent; or only this one, if it is there."""
        if os.path.exists(self._path(wanted)) and wanted not in self._unreadable:  # noqa: PTH110 (Path's can raise)
            return [wanted]
        return [key for key in _blocks_in(self._folder / wanted.parent, wanted.start) if key not in self._unreadable]

    def checkpoints_within(self, block: Key) -> list[Key]:
        names = _names_in(self._folder / block.parent)
        counts = {name.partition("-")[0] for name in names if name.endswith(".checkpoint")}
        keys = [block.checkpoint_after(count) for count in range(1, block.count + 1) if str(count) in counts]
        return [key for key in keys if _name(key) in names and key not in self._unreadable]

    def read(self, key: Key) -> Blob | None:
        """None if it has gone or is damaged."""
        path = self._path(key)
        try:
            with path.open("rb") as file:
                header = _read_header(file)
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
            _remove(path)
            return None

    def save(self, key: Key, blob: Blob, label: Label | None, now: float) -> Future[bool] | None:
        """In the background; a file that is there already is only marked as used. The blob must stay as it is."""
        self._unreadable.discard(key)
        return self._in_background(partial(self._save, key, blob, label, _used_at(key, now)))

    def touch(self, key: Key, now: float) -> Future[bool] | None:
        """Mark a file as used, in the background. The result is whether it is there: it is never written again."""
        return self._in_background(partial(self._touch, self._path(key), _used_at(key, now)))

    def _in_background(self, job: Callable[[], bool]) -> Future[bool] | None:
        with suppress(RuntimeError):  # Python is exiting
            return self._writer.submit(job)
        return None

    def _save(self, key: Key, blob: Blob, label: Label | None, used_at: float) -> bool:
        with label.writing if label else nullcontext():
            if label and label.is_forgotten:
                return False
            try:
                self._folder.parent.parent.mkdir(parents=True, exist_ok=True)
                self._folder.parent.mkdir(0o700, exist_ok=True)
                if label:
                    labels.mark(self._path(key), label)
                return self._touch(self._path(key), used_at) or self._write(key, blob, used_at)
            except FileNotFoundError:  # the folder is being cleared
                return False
            except OSError as error:
                self._warn(f"Prefixes cannot be saved in {self._folder.parent}: {error.strerror or error}.")
                return False

    def _touch(self, path: Path, used_at: float) -> bool:
        try:
            os.utime(path, (used_at, used_at))
        except OSError:
            return False
        if known := self._files.get(str(path)):
            self._files[str(path)] = used_at, known[1]
        return True

    def _write(self, key: Key, blob: Blob, used_at: float) -> bool:
        path = self._path(key)
        if time.monotonic() > self._give_up_at:
            return False
        data = memoryview(blob.memory)[: blob.nbytes]
        about = {"identity": self._identity, "name": path.name, "tokens": key.tokens.hex(), "crc32": zlib.crc32(data)}
        header = json.dumps(about | {"tree": blob.tree, "layout": blob.layout}).encode()
        start = MAGIC + len(header).to_bytes(4, "little") + zlib.crc32(header).to_bytes(4, "little") + header
        if not self._make_room(len(start) + len(data), used_at):
            return False
        _write_privately(path, start, data, used_at)
        self._files[str(path)] = used_at, len(start) + len(data)
        for shorter in [] if key.is_checkpoint else _blocks_in(path.parent, key.start):
            if shorter != key and key.tokens.startswith(shorter.tokens):
                self._evict(str(self._path(shorter)))
        return True

    def _make_room(self, size: int, used_at: float) -> bool:
        """By evicting files that were last used before then."""
        if time.monotonic() - self._counted_at >= RECOUNT_AFTER:
            self._files, self._counted_at = dict(_files_in(self._folder.parent)), time.monotonic()
        total = sum(nbytes for _, nbytes in self._files.values())
        most = min(self._limit, total + shutil.disk_usage(self._folder.parent).free - LEFT_FREE)
        if size > most and most < self._limit:
            self._warn(f"Prefixes are not being saved, as the disk has under {format_size(LEFT_FREE + size)} free.")
        is_full = total + size > most or len(self._files) >= MOST_FILES
        for path, (when, nbytes) in sorted(self._files.items(), key=lambda file: file[1]) if is_full else ():
            if when >= used_at or (total + size <= most and len(self._files) < MOST_FILES):
                break
            if labels.is_needed(Path(path)):
                continue
            self._evict(path)
            total -= nbytes
        return total + size <= most and len(self._files) < MOST_FILES

    def _evict(self, path: str) -> None:
        self._files.pop(path, None)
        _remove(Path(path))

    def _warn(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._report(Progress("warning", message))

    def close(self) -> None:
        self._give_up_at = time.monotonic() + CLOSING_TIME
        self._writer.shutdown()


def _used_at(key: Key, now: float) -> float:
    """A file's time. Of a prefix, whose parts have one `now`, the end is the first to be evicted."""
    return now - (key.end + key.is_checkpoint) * 1e-6


def _name(key: Key) -> str:
    return f"{key.count}-{key.digest}.{'checkpoint' if key.is_checkpoint else 'block'}"


def _names_in(folder: Path) -> set[str]:
    with suppress(OSError):
        return set(os.listdir(folder))  # noqa: PTH208
    return set()


def _blocks_in(folder: Path, start: int) -> Iterator[Key]:
    for name in _names_in(folder):
        if name.endswith(".block"):
            with suppress(OSError, ValueError):
                yield _key_of(folder, name, start)


@lru_cache(MOST_FILES)
def _key_of(folder: Path, name: str, start: int) -> Key:
    with (folder / name).open("rb") as file:
        key = Key(folder.name, start, bytes.fromhex(_read_header(file)["tokens"]))
    if _name(key) != name:
        raise ValueError
    return key


def _read_header(file: BinaryIO) -> dict[str, Any]:
    magic, size, checksum = file.read(len(MAGIC)), *(int.from_bytes(file.read(4), "little") for _ in range(2))
    if magic != MAGIC or size > MOST_HEADER or zlib.crc32(header := file.read(size)) != checksum:
        raise ValueError
    return dict(json.loads(header))


def _write_privately(path: Path, start: bytes, data: memoryview, used_at: float) -> None:
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, exist_ok=True)
    descriptor, name = tempfile.mkstemp(leftovers.UNFINISHED, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:  # noqa: PTH123
            file.writelines([start, data])
        os.utime(name, (used_at, used_at))
        Path(name).replace(path)
    finally:
        Path(name).unlink(missing_ok=True)


def _files_in(root: Path) -> Iterator[tuple[str, tuple[float, int]]]:
    for folder, _, names in os.walk(root):
        for path in (f"{folder}/{name}" for name in names):
            with suppress(OSError):
                found = os.lstat(path)
                yield path, (found.st_mtime, found.st_size)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
        path.parent.rmdir()  # if that was its last
