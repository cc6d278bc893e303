"""Fetches files into the Hugging Face cache. `hf_hub_download` would start an interrupted file afresh."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from huggingface_hub import constants

from mlxmoe.errors import DownloadError
from mlxmoe.hub import remote
from mlxmoe.hub.remote import RemoteFile
from mlxmoe.hub.storage import check_free_space, claim
from mlxmoe.hub.transfers import Transfer, in_parallel
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import format_size


def repo_folder(repo: str) -> Path:
    """A repository's folder in the Hugging Face cache."""
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def path_of(file: RemoteFile) -> Path:
    """Where a remote file lies in the cache once it is downloaded."""
    return repo_folder(file.repo) / "snapshots" / file.commit / file.name


def _blob_of(file: RemoteFile) -> Path:
    return repo_folder(file.repo) / "blobs" / file.blob_id


def _partial_of(file: RemoteFile) -> Path:
    return _blob_of(file).with_suffix(".incomplete")


def _bytes_here(file: RemoteFile) -> int:
    """How many of a file's bytes have been downloaded."""
    sizes = [0]
    for path in (_partial_of(file), _blob_of(file), path_of(file)):  # in the order in which it moves
        with suppress(FileNotFoundError):
            sizes.append(path.stat().st_size)
    return min(max(sizes), file.size)


def fetch_weights(files: Sequence[RemoteFile], name: str, report: Report) -> None:
    """Downloads a model's weight files in parallel, and reports the progress."""
    total = sum(file.size for file in files)
    here = sum(map(_bytes_here, files))
    check_free_space(repo_folder(files[0].repo), total - here, f"Downloading {name}")
    resumed = f", of which {format_size(total - here)} is left" if here else ""
    message = f"Downloading {name} ({format_size(total)}{resumed})"

    def progress() -> Progress:
        return Progress("download", message, sum(map(_bytes_here, files)), total)

    report(progress())
    in_parallel(lambda file, transfer: fetch(file, transfer, xet=True), files, report, progress)
    report(progress())


def fetch(file: RemoteFile, transfer: Transfer, xet: bool = False) -> None:
    """Downloads one file into the cache, resuming an earlier try, or waits for the process that is doing so."""
    path = path_of(file)
    blob = _blob_of(file)
    partial = _partial_of(file)
    if path.exists():
        return
    blob.parent.mkdir(parents=True, exist_ok=True)
    while (descriptor := claim(partial, os.O_RDWR | os.O_CREAT)) is None:
        transfer.pause(0.2)  # another process is fetching it
        blob.parent.mkdir(parents=True, exist_ok=True)  # in case the cache has been cleared meanwhile
    with os.fdopen(descriptor, "r+b") as output:
        transfer.on_stop.append(output.close)  # which frees the lock, even if this thread is stuck on the network
        transfer.pause()
        if path.exists() or blob.exists():
            partial.unlink()
        elif _complete(file, output, transfer, xet):
            partial.rename(blob)
        else:
            partial.unlink()
            raise DownloadError(f"{file.name} from {file.repo} arrived damaged, and was discarded. Try again.")
        _link(path, blob)


def _complete(file: RemoteFile, output: BinaryIO, transfer: Transfer, xet: bool) -> bool:
    """Downloads the rest of a file, and returns whether it is intact. Only an earlier run's bytes are read back."""
    digest = hashlib.sha256()
    while data := output.read(1 << 22):
        digest.update(data)
    for data in remote.read(file, output.tell(), file.size, transfer, xet):
        output.write(data)
        output.flush()
        digest.update(data)
    os.fsync(output)
    transfer.pause()
    return output.tell() == file.size and file.sha256 in (None, digest.hexdigest())


def _link(path: Path, blob: Path) -> None:
    """Links a snapshot's file to its blob."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # a link whose blob was removed
    try:
        path.symlink_to(os.path.relpath(blob, path.parent))
    except FileExistsError:  # another process has just made it
        pass
    except OSError:  # the disk has no links, as with exFAT or some network shares
        blob.rename(path)
