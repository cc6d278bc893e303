"""Converted copies of models: those that a user asks for, and those that we keep in the cache."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from mlxmoe.errors import CheckpointError, StorageError
from mlxmoe.files import cache_folder
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.config import Config, read_json, write_json
from mlxmoe.formats.convert import narrow_norms, write_model
from mlxmoe.formats.exl3.reader import is_exl3
from mlxmoe.formats.folders import is_hidden
from mlxmoe.formats.gguf.header import part_names
from mlxmoe.formats.gguf.reader import is_gguf
from mlxmoe.formats.recipe import Recipe
from mlxmoe.formats.source import Source, local_path, locate, name_of, open_checkpoint
from mlxmoe.formats.storage import publish, staging
from mlxmoe.progress import Progress, Report

RECORD = "mlxmoe.json"  # in each copy; docs/formats.md describes it
FORMAT_VERSION = 1

_WAITING = Progress("note", "Waiting for another process that is converting the same model.")


def prepare(
    source: Source, recipe: Recipe, backend: str, report: Report, check: Callable[[Checkpoint], object] = lambda _: None
) -> Checkpoint:
    """The checkpoint to run: the source itself if it will do, and otherwise a copy that is made once."""
    location = locate(source, report, check)
    record = _record(source, location, recipe)
    copy = _cached_place(record)
    # One back end may need a copy of a GGUF file that the other reads in place. So too with EXL3.
    if location.is_dir() and _is_current(copy, location) and not is_exl3(read_json(location / "config.json")):
        return _open_copy(copy)
    checkpoint = open_checkpoint(location)
    encodings = recipe.encodings_for(backend, checkpoint, report)
    if encodings is None:
        return checkpoint
    if not _is_current(copy, location):
        with staging(copy, lambda: report(_WAITING)) as staged:
            if not _is_current(copy, location):  # unless the process that we waited for has made it
                write_model(
                    checkpoint, encodings, staged, f"Converting {source} to {recipe}, once, into {copy}", report
                )
                write_json(staged / RECORD, record)
                publish(staged, copy, replace=True)
    return replace(_open_copy(copy), load_tokenizer=checkpoint.load_tokenizer)


def remove_copy(name: str) -> Path:
    """`name` is the path of a copy in the cache, or the name of its folder. Nothing else can be removed."""
    copies = list(cache_folder("models").glob("[!.]*"))
    copy = next((path for path in copies if name in (path.name, str(path), f"{path}/")), None)
    if copy is None:
        raise StorageError(f"{name} is not one of mlxmoe's converted copies. `mlxmoe models` lists them.")
    with staging(copy, lambda: None) as staged:  # so that it goes at once, and never in part
        copy.rename(staged / "removed")
    return copy


def convert(source: Source, destination: Path, recipe: Recipe, overwrite: bool, report: Report) -> None:
    destination = destination.resolve()
    _check_destination(destination, local_path(source), overwrite)
    location = locate(source, report)
    checkpoint = open_checkpoint(location)
    narrow_norms(checkpoint)
    encodings = recipe.encodings(checkpoint, report)
    with staging(destination, lambda: report(_WAITING)) as staged:
        _check_destination(destination, location, overwrite)
        write_model(checkpoint, encodings, staged, f"Converting {source} to {recipe}", report)
        write_json(staged / RECORD, _record(source, location, recipe))
        publish(staged, destination, replace=overwrite)


def _check_destination(destination: Path, source: Path | None, overwrite: bool) -> None:
    if source and source.resolve().is_relative_to(destination):
        raise StorageError(f"{destination} holds the source itself. Choose another destination.")
    if not destination.exists() or (destination.is_dir() and not any(destination.iterdir())):
        return
    if not overwrite:
        raise StorageError(f"{destination} already exists. Choose another destination, or replace it with --force.")
    if not (destination / "config.json").exists() or not any(destination.glob("*.safetensors")):
        raise StorageError(f"{destination} exists and is not a model, so it is not replaced. Choose another.")


def _record(source: Source, location: Path, recipe: Recipe) -> Config:
    name = name_of(source)
    return {"format_version": FORMAT_VERSION, "source": name, **asdict(recipe), "fingerprint": _fingerprint(location)}


def _fingerprint(location: Path, with_hidden: bool = False) -> str:
    """Changes whenever a file of the model does."""
    if is_gguf(location):
        paths = [location.with_name(name) for name in part_names(location.name)]
    else:
        suffixes = (".safetensors", ".json", ".jinja", ".model", ".txt")
        folder = location if location.is_dir() else location.parent
        paths = [path for path in sorted(folder.iterdir()) if path == location or path.suffix in suffixes]
        paths = [path for path in paths if with_hidden or path == location or not is_hidden(path.name)]
    stamps = [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths if path.is_file()]
    return _digest(stamps)


def _digest(value: object) -> str:
    return hashlib.sha256(os.fsencode(repr(value))).hexdigest()


def _cached_place(record: Config) -> Path:
    widths = (record["bits"], record["expert_bits"] or record["bits"])
    name = re.sub(r"[^\w.-]+", "-", Path(record["source"]).name)[:60].lstrip(".")
    return cache_folder("models") / f"{name}-{_digest((record['source'], *widths))[:12]}"


def _is_current(copy: Path, location: Path) -> bool:
    try:
        kept = read_json(copy / RECORD)
    except CheckpointError:
        return False
    # Earlier copies' fingerprints include macOS's ._NAME files.
    fingerprints = _fingerprint(location), _fingerprint(location, with_hidden=True)
    return kept.get("format_version") == FORMAT_VERSION and kept.get("fingerprint") in fingerprints


def _open_copy(copy: Path) -> Checkpoint:
    try:
        return open_checkpoint(copy)
    except CheckpointError as error:
        raise CheckpointError(
            f"The converted copy is damaged; remove {copy} to have it made again. ({error})"
        ) from None
