"""Tells the processes that share the disk cache which files the others have changed, so that none need list them all.

The journal is a random first line, and then a line for each path that was written or removed. It is only a hint, and
may be deleted at any time: its readers then look at the files themselves.
"""

import os
import secrets
from contextlib import suppress
from pathlib import Path

NAME = "journal"
MOST_BYTES = 128_000  # about a thousand changes


def begin(root: Path) -> int:
    """Starts a new journal if there is none or it is full, and returns its size. The caller holds the folder's lock."""
    path = root / NAME
    with suppress(FileNotFoundError):
        size = path.stat().st_size
        if 0 < size < MOST_BYTES:
            return size
        path.unlink()
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:  # noqa: PTH123
        return file.write(f"{secrets.token_hex(8)}\n")


def record(root: Path, path: Path) -> None:
    """Says that a file under `root` has changed, or is about to."""
    with suppress(OSError), open(os.open(root / NAME, os.O_WRONLY | os.O_APPEND), "wb") as file:  # noqa: PTH123
        file.write(os.fsencode(path.relative_to(root)) + b"\n")


def discard(root: Path) -> None:
    """Deletes the journal, and with it the names of files that are gone."""
    (root / NAME).unlink(missing_ok=True)


class JournalReader:
    """One reader's place in the journal."""

    def __init__(self, root: Path) -> None:
        self._path = root / NAME
        self._first_line: bytes | None = None
        self._position = 0

    def changes(self) -> set[str] | None:
        """The paths, from the root, that have changed since the last call. None if any of them may have."""
        try:
            with self._path.open("rb") as file:
                first_line = file.readline(100)
                is_same = first_line == self._first_line
                if is_same:
                    file.seek(self._position)
                start = file.tell()
                added = file.read()
        except OSError:
            was_missing = self._first_line == b""
            self._first_line = b""
            self._position = 0
            return set() if was_missing else None
        whole_lines = added[: added.rfind(b"\n") + 1]
        self._first_line = first_line
        self._position = start + len(whole_lines)
        if not is_same:
            return None
        paths = map(os.fsdecode, whole_lines.splitlines())
        return {path for path in paths if path and not path.startswith("/") and ".." not in path}  # it may be damaged
