"""Stands in for a weight file on the Hub: its header, followed by a hole where the tensors would be."""

import os
from contextlib import suppress
from pathlib import Path

from mlxmoe.errors import CheckpointError
from mlxmoe.formats import safetensors
from mlxmoe.formats.gguf.header import read_part
from mlxmoe.hub import download, remote
from mlxmoe.hub.remote import RemoteFile
from mlxmoe.hub.transfers import Transfer

# A GGUF header states no length. Only a model's first part has the vocabulary, of up to 16 MB.
FIRST_GGUF_BYTES = 32 << 10
MOST_GGUF_BYTES = 64 << 20


def write_stand_in(file: RemoteFile, path: Path, transfer: Transfer) -> None:
    if download.path_of(file).exists():
        return path.symlink_to(download.path_of(file))
    path.touch()
    os.truncate(path, file.size)

    def fill(start: int, end: int) -> bytes:
        data = b"".join(remote.read(file, start, min(end, file.size), transfer))
        with path.open("r+b") as output:
            output.seek(start)
            output.write(data)
        return data

    if file.name.endswith(".safetensors"):
        length = int.from_bytes(fill(0, 8), "little")
        fill(8, 8 + length if length <= safetensors.MAX_HEADER else 64)  # or enough to tell what it is instead
        return
    fetched = FIRST_GGUF_BYTES
    fill(0, fetched)
    while fetched < min(file.size, MOST_GGUF_BYTES) and not _has_gguf_header(path, fetched):
        fill(fetched, 2 * fetched)
        fetched *= 2


def _has_gguf_header(path: Path, fetched: int) -> bool:
    with suppress(CheckpointError):  # the hole was read as part of it
        return any(entry.region.offset <= fetched for entry in read_part(path, with_tensors=True).tensors.values())
    return False
