"""The names and the headers of the disk cache's files."""

import json
import os
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from mlxmoe.kv.keys import Key

MAGIC = b"mlxmoe-prefix-2\n"  # with the version, which must change whenever a cache would be computed differently
MOST_HEADER = 1 << 22  # bytes


def file_name(key: Key) -> str:
    return f"{key.count}-{key.digest}.{'checkpoint' if key.is_snapshot else 'block'}"


def packed_header(header: dict[str, Any]) -> bytes:
    """The bytes with which a file begins."""
    text = json.dumps(header).encode()
    return MAGIC + len(text).to_bytes(4, "little") + zlib.crc32(text).to_bytes(4, "little") + text


def read_header(file: BinaryIO) -> dict[str, Any]:
    """The header of an open file. Raises `ValueError` if it is damaged."""
    magic = file.read(len(MAGIC))
    size = int.from_bytes(file.read(4), "little")
    checksum = int.from_bytes(file.read(4), "little")
    if magic != MAGIC or size > MOST_HEADER:
        raise ValueError
    text = file.read(size)
    if zlib.crc32(text) != checksum:
        raise ValueError
    return dict(json.loads(text))


def names_in(folder: Path) -> set[str]:
    """The names in a folder; none if it cannot be listed."""
    with suppress(OSError):
        return set(os.listdir(folder))  # noqa: PTH208
    return set()
