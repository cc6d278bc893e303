"""Which files of a repository in the Hugging Face cache were downloaded, and how to delete those.

A downloaded file is a link in `snapshots/COMMIT` to a file in the repository's `blobs`, which is named by its hash.
That blob may be a link in turn, into a `blobs` folder that the whole cache shares. Any other file is the user's.
"""

import hashlib
import os
import re
import shutil
import warnings
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import DeleteCacheStrategy
from huggingface_hub.file_download import are_symlinks_supported

from mlxmoe.formats.folders import all_files, remove_if_empty

_HASH = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")  # Git's SHA-1, or the SHA-256 of a large file


def blob_of(link: Path, repository: Path) -> Path | None:
    """The repository's blob that a file of a snapshot links to."""
    if not link.is_symlink():
        return None
    target = link.parent / link.readlink()
    is_blob = target.parent.resolve() == (repository / "blobs").resolve() and _HASH.fullmatch(target.name)
    return repository / "blobs" / target.name if is_blob else None


def blobs_in(repository: Path) -> list[Path]:
    return sorted(path for path in repository.glob("blobs/*") if _HASH.fullmatch(path.name))


def is_downloaded(file: Path, repository: Path) -> bool:
    """Whether a snapshot's file is a link to a blob that is as it arrived. Saving over the link changes the blob."""
    blob = blob_of(file, repository)
    if blob is None:
        return False
    if not blob.exists() or blob.stat().st_mtime_ns <= file.lstat().st_mtime_ns:
        return True
    return _hash_of(blob) == blob.name  # it may only have been copied or touched


def _hash_of(blob: Path) -> str:
    is_large = len(blob.name) == 64
    start = hashlib.sha256() if is_large else hashlib.sha1(b"blob %d\0" % blob.stat().st_size)
    with blob.open("rb") as file:
        return hashlib.file_digest(file, lambda: start).hexdigest()


def lacks_links(repository: Path) -> bool:
    """True if a repository's disk has no symbolic links, so that its snapshots hold the files themselves."""
    if not (repository / "blobs").is_dir() or blobs_in(repository):
        return False
    with warnings.catch_warnings(action="ignore"):
        return not are_symlinks_supported(repository)


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path))  # Path.resolve raises on a loop of links


def unneeded(blobs: list[Path], going: list[Path], cache: Path) -> list[Path]:
    """The blobs to which no link leads, from any repository, once the links in `going` have gone."""
    targets = set()
    for link in _links_in(cache) - set(going):
        target = link.parent / link.readlink()
        targets.add(real_path(target.parent) / target.name)
    return [blob for blob in blobs if real_path(blob.parent) / blob.name not in targets]


def own_data(files: Iterable[Path]) -> dict[Path, int]:
    """The sizes of those files that take space of their own, unlike symbolic links and files with another name."""
    statuses = {file: file.lstat() for file in files if file.is_file() and not file.is_symlink()}
    return {file: status.st_size for file, status in statuses.items() if status.st_nlink == 1}


def data_of(files: list[Path], cache: Path) -> dict[Path, int]:
    """The files whose space is freed once these are deleted, those of the shared store too, with their sizes."""
    shared = {real_path(file) for file in files if _is_in_shared_store(file, cache)}
    needed = {real_path(link) for link in _links_in(cache) - set(files)}
    return own_data([*files, *shared - needed])


def _links_in(cache: Path) -> set[Path]:
    files = [file for snapshots in cache.glob("*--*/snapshots") for file in all_files(snapshots)]
    return {file for file in [*files, *cache.glob("*--*/blobs/*")] if file.is_symlink()}


def _is_in_shared_store(blob: Path, cache: Path) -> bool:
    return blob.parent.name == "blobs" and real_path(blob).is_relative_to(real_path(cache / "blobs"))


def delete(files: Iterable[Path], data: Collection[Path], cache: Path) -> None:
    """Delete links and blobs. huggingface_hub deletes what they were the last to use in its shared store."""
    last_links = []
    for file in files:
        if _is_in_shared_store(file, cache) and real_path(file) in data:
            last_links.append(file)
        else:
            file.unlink(missing_ok=True)
    nothing = frozenset[Path]()
    blobs = frozenset(last_links)
    DeleteCacheStrategy(0, blobs=blobs, refs=nothing, repos=nothing, snapshots=nothing, cache_dir=cache).execute()
    for link in last_links:  # it only logs a failure, which this raises
        link.unlink(missing_ok=True)


def tidy(repository: Path) -> None:
    """Remove the snapshots that are empty, with the notes about them; and the repository's folder once that is."""
    for snapshot in repository.glob("snapshots/[!.]*/"):
        if not remove_if_empty(snapshot):
            continue
        commit = snapshot.name
        (repository / "trees" / f"{commit}.json").unlink(missing_ok=True)
        shutil.rmtree(repository / ".no_exist" / commit, ignore_errors=True)
        for ref in all_files(repository / "refs"):
            with suppress(OSError):
                if ref.read_bytes().strip() == commit.encode():
                    ref.unlink()
    if not any(repository.glob("snapshots/[!.]*")):  # these may also be about commits that were never fetched
        shutil.rmtree(repository / ".no_exist", ignore_errors=True)
        for listing in repository.glob("trees/*.json"):
            listing.unlink()
    remove_if_empty(repository)
