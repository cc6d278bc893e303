"""Frees a download or a converted copy. The files of LM Studio, Ollama and the user are never touched."""

import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from mlxmoe.errors import StorageError
from mlxmoe.files import cache_folder
from mlxmoe.formats import folders, hub, stores
from mlxmoe.formats.download import repo_folder
from mlxmoe.formats.library import files_of, is_unfinished, problem_of, size_of
from mlxmoe.formats.reference import Reference
from mlxmoe.formats.storage import claim, staging
from mlxmoe.formats.stores import Entry

_ELSEWHERE = {
    stores.OLLAMA: "belongs to Ollama, whose files mlxmoe never changes. Remove it with `ollama rm {name}`.",
    stores.LM_STUDIO: "belongs to LM Studio, whose files mlxmoe never changes. Remove it in LM Studio.",
    stores.HUB: "is not a model that mlxmoe downloads, so another program may need it. Remove it with `hf cache rm`.",
}


@dataclass(frozen=True)
class Removal:
    entry: Entry
    size_bytes: int  # that it frees
    files: tuple[Path, ...] = ()  # of a download: links, and then the blobs that no other link needs


def plan_removal(name: str) -> Removal:
    entry = _find(name)
    if entry.origin == stores.COPY:
        return Removal(entry, size_of(files_of(entry)))
    if entry.reference is None or (problem_of(entry) and not is_unfinished(entry)):
        raise StorageError(f"{entry.name} {_ELSEWHERE[entry.origin].format(name=entry.name)}")
    repository = repo_folder(entry.reference.repo)
    links = _links_of(entry, repository)
    kept = {file.resolve() for file in _snapshot_files(repository) if file not in links}
    blobs = {link.resolve() for link in links} - kept
    # A link may lead out of the repository's folder, to a file that is not ours.
    own = [blob for blob in sorted(blobs) if blob.is_relative_to(repository.resolve())]
    # A blob's name does not say whose it is, so those that are unfinished go with the repository's last model.
    if all(other == entry or not other.path.is_relative_to(repository) for other in stores.entries()):
        own += [blob for blob in stores.unfinished_blobs(repository) if not _is_being_fetched(blob)]
    if not (links or own):
        raise StorageError(f"{entry.name} is being downloaded. Stop that first.")
    return Removal(entry, size_of(own), (*links, *own))


def remove(removal: Removal) -> None:
    """A process that has the model open keeps it until it closes it."""
    if (reference := removal.entry.reference) is None:
        _remove_folder(removal.entry.path)
        return
    repository = repo_folder(reference.repo)
    try:
        for file in removal.files:
            file.unlink(missing_ok=True)
        # What else is there, such as ONNX weights, was fetched by another program.
        is_empty = all(file.name in hub.SMALL_FILES or file.suffix == ".jinja" for file in _snapshot_files(repository))
        if is_empty and not stores.unfinished_blobs(repository) and not repository.is_symlink():
            shutil.rmtree(repository)
    except OSError as error:
        raise StorageError(f"Cannot remove {error.filename or repository}: {error.strerror}.") from None


def remove_copy(name: str) -> Path:
    """`name` is that of a copy in the cache, its path, or the name of its folder. Nothing else can be removed."""
    copies = [entry for entry in stores.entries() if entry.origin == stores.COPY]
    if (entry := stores.named(name, copies) or _at(name, copies)) is None:
        raise StorageError(f"{name} is not one of mlxmoe's converted copies. `mlxmoe models` lists them.")
    _remove_folder(entry.path)
    return entry.path


def disk_cache_size() -> int:
    return size_of([Path(folder, name) for folder, _, names in os.walk(cache_folder("prefixes")) for name in names])


def clear_disk_cache() -> None:
    """It is safe while other processes use it."""
    if (folder := cache_folder("prefixes")).is_symlink():
        raise StorageError(f"{folder} is a link, which is not followed. Empty {folder.resolve()} yourself.")
    if folder.exists():
        _remove_folder(folder)


def _find(name: str) -> Entry:
    entries = stores.entries()
    if entry := stores.named(name, entries) or _at(name, entries):
        return entry
    if reference := Reference.parse(name):  # such as owner/name:Q4_K_M
        path = hub.cached(reference)
        matches = [entry for entry in entries if entry.path == path]
    else:
        matches = [] if os.path.exists(name) else stores.containing(name, entries)  # noqa: PTH110 (Path's can raise)
    if not matches:
        raise StorageError(f"{name} is not a download or a converted copy. `mlxmoe models` lists them.")
    return stores.only(name, matches)


def _at(name: str, entries: list[Entry]) -> Entry | None:
    for entry in entries:
        if Path(name) == entry.path or (entry.origin == stores.COPY and name == entry.path.name):
            return entry
    return None


def _snapshot_files(repository: Path) -> list[Path]:
    snapshots = sorted(repository.glob("snapshots/[!.]*/"))
    return [snapshot / name for snapshot in snapshots for name in folders.file_names(snapshot, folders.MAX_DEPTH)]


def _links_of(entry: Entry, repository: Path) -> list[Path]:
    """To its weights, in each revision that has the very same ones."""
    if entry.path == repository:  # nothing of it has arrived whole
        return []
    inside = entry.path.relative_to(repository).parts[2:]  # after snapshots/COMMIT
    weights, links = {file.resolve() for file in files_of(entry)}, []
    for snapshot in sorted(repository.glob("snapshots/[!.]*/")):
        files = files_of(Entry(entry.name, entry.origin, snapshot.joinpath(*inside)))
        if {file.resolve() for file in files} == weights:
            links += files
    return links


def _is_being_fetched(blob: Path) -> bool:
    if (descriptor := claim(blob)) is not None:
        os.close(descriptor)
    return descriptor is None


def _remove_folder(folder: Path) -> None:
    with staging(folder, lambda: None) as staged:  # so that it goes at once, and never in part
        folder.rename(staged / "removed")
