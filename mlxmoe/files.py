"""Our own files and the user's text: where they are kept, how they are read, and how they are written."""

import codecs
import errno
import os
import sys
import threading
from contextlib import nullcontext
from pathlib import Path

import platformdirs

from mlxmoe.errors import StorageError
from mlxmoe.sizes import format_size

# UTF-32's marks come first, because one begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def cache_folder(name: str) -> Path:
    """For what can be made again. `MLXMOE_HOME` moves it, and `data_folder` too."""
    return Path(os.environ.get("MLXMOE_HOME") or platformdirs.user_cache_path("mlxmoe")).expanduser() / name


def data_folder(name: str) -> Path:
    return Path(os.environ.get("MLXMOE_HOME") or platformdirs.user_data_path("mlxmoe")).expanduser() / name


def read_text(path: str | Path | None, most: int, keeps_bad_bytes: bool = False) -> str:
    """A file of up to `most` bytes, or standard input for None. Any failure is a `ValueError` that says why."""
    try:
        with nullcontext(sys.stdin.buffer) if path is None else Path(path).expanduser().open("rb") as file:
            data = file.read(most + 1)
    except (OSError, RuntimeError) as error:
        raise ValueError(getattr(error, "strerror", error)) from None
    if len(data) > most:
        raise ValueError(f"it is too large, at over {format_size(most)}")
    return decode_text(data, keeps_bad_bytes)


def decode_text(data: bytes, keeps_bad_bytes: bool = False) -> str:
    """Honour a byte-order mark and make line ends plain. Raises `ValueError`, saying why, if this is not text.

    Bad bytes that are kept become lone surrogates, so that only the lines that have them need be refused.
    """
    encoding = next((encoding for mark, encoding in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding, "surrogateescape" if keeps_bad_bytes else "strict")
    except UnicodeDecodeError as error:
        if b"\0" not in data:
            raise ValueError(f"it is not UTF-8 or UTF-16 text (byte {error.start}); save it as UTF-8") from None
        text = "\0"
    if "\0" in text:
        raise ValueError("it is a binary file, not text")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, content: str | bytes) -> None:
    """The file appears whole or not at all. A failure is a `StorageError`."""
    unfinished = path.with_name(f".{path.name}.{os.getpid()}.{threading.get_ident()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            unfinished.write_bytes(content.encode() if isinstance(content, str) else content)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
    except OSError as error:
        raise write_error(path, error) from None


def write_error(place: Path, error: OSError) -> StorageError:
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StorageError(f"The disk is full: no space is left for {place}. Free some, or use another disk.")
    return StorageError(f"Cannot write {place}: {error.strerror or error}. Choose another place.")
