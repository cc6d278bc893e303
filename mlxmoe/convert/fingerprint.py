"""Tells whether a model's files are still those that a converted copy was made of."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from mlxmoe.formats.chat_templates import NAMED_FOLDER
from mlxmoe.formats.folders import file_names, is_hidden
from mlxmoe.formats.gguf.header import part_names
from mlxmoe.formats.gguf.reader import is_gguf

SUFFIXES = (".safetensors", ".json", ".jinja", ".model", ".txt")
SAMPLES = 16  # from each file
SAMPLE_BYTES = 4096


def digest(value: object) -> str:
    return hashlib.sha256(os.fsencode(repr(value))).hexdigest()


def fingerprint(location: Path) -> str:
    """A hash that changes whenever one of the model's files does, without reading them whole.

    Size and modification time can be put back, but no program can set a file's status time. Some disks, such as
    exFAT ones, do not keep that time, so samples of the contents count too.
    """
    stamps = []
    for path in _files_of(location) + _named_templates(location):
        status = path.stat()
        stamps.append((path.name, status.st_size, status.st_mtime_ns, status.st_ctime_ns, _samples(path)))
    return digest(stamps)


def matches_version_1(location: Path, recorded: object, record: Path) -> bool:
    """True if a model still has the fingerprint in a record of version 1, and no file is newer than the record."""
    if _named_templates(location):  # which such a copy lacks
        return False
    written = record.stat().st_ctime_ns
    if any(path.stat().st_ctime_ns > written for path in _files_of(location)):
        return False
    for with_hidden in (False, True):  # the earliest copies counted macOS's ._NAME files
        stamps = [
            (path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in _files_of(location, with_hidden)
        ]
        if digest(stamps) == recorded:
            return True
    return False


def _files_of(location: Path, with_hidden: bool = False) -> list[Path]:
    """The files whose change would change a model."""
    if is_gguf(location):
        paths = [location.with_name(name) for name in part_names(location.name)]
    else:
        folder = location if location.is_dir() else location.parent
        paths = [path for path in sorted(folder.iterdir()) if path == location or path.suffix in SUFFIXES]
        paths = [path for path in paths if with_hidden or path == location or not is_hidden(path.name)]
    return [path for path in paths if path.is_file()]


def _named_templates(location: Path) -> list[Path]:
    folder = (location if location.is_dir() else location.parent) / NAMED_FOLDER
    if is_gguf(location) or not folder.is_dir():
        return []
    return [folder / name for name in file_names(folder) if (folder / name).is_file()]


def _samples(path: Path) -> str:
    """A hash of evenly spread blocks, which is all of a small file."""
    hashed = hashlib.sha256()
    with suppress(OSError), path.open("rb", buffering=0) as file:  # if the model needs the file, loading will say so
        size = path.stat().st_size
        for offset in range(0, size, max(SAMPLE_BYTES, size // SAMPLES)):
            hashed.update(os.pread(file.fileno(), SAMPLE_BYTES, offset))
    return hashed.hexdigest()
