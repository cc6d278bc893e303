"""Writes folders so that they appear whole or not at all."""

import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from mlxmoe.errors import StorageError
from mlxmoe.files import write_error
from mlxmoe.formats.folders import all_files
from mlxmoe.sizes import format_size

SUFFIX = ".mlxmoe-partial"


def check_free_space(folder: Path, needed: int, purpose: str) -> None:
    """Raises a `StorageError` unless the folder's disk has this many bytes free."""
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    free = shutil.disk_usage(existing).free
    if needed > free:
        raise StorageError(
            f"{purpose} needs {format_size(needed)} of disk space, and {existing} has {format_size(free)} free. "
            "Free some, or use another disk."
        )


def try_lock(descriptor: int) -> bool:
    """Locks a file if nothing else has. The lock ends with the descriptor, so also when its process is killed."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def claim(path: Path, flags: int = os.O_RDONLY) -> int | None:
    """A descriptor that holds the lock of a folder or a file, or None if it is taken or gone."""
    try:
        descriptor = os.open(path, flags, 0o666)
    except FileNotFoundError:
        return None
    with suppress(FileNotFoundError):
        if try_lock(descriptor) and os.path.samestat(os.fstat(descriptor), path.stat()):
            return descriptor
    os.close(descriptor)
    return None


def remove_abandoned(parent: Path) -> None:
    """Removes the staging folders that killed processes have left."""
    for folder in parent.glob(f".*{SUFFIX}"):
        descriptor = claim(folder)
        if descriptor is not None:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)


@contextmanager
def staging(destination: Path, while_waiting: Callable[[], object]) -> Iterator[Path]:
    """A hidden, empty folder beside `destination`, held by one process at a time. Fill it, then `publish` it."""
    folder = destination.with_name(f".{destination.name}{SUFFIX}")
    try:
        while True:
            remove_abandoned(destination.parent)
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = claim(folder)
            if descriptor is not None:
                break
            while_waiting()
            time.sleep(0.2)
        try:
            shutil.rmtree(folder / "new", ignore_errors=True)
            (folder / "new").mkdir()
            yield folder / "new"
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            os.close(descriptor)
    except OSError as error:
        raise write_error(destination, error) from None


def publish(staged: Path, destination: Path, replace: bool) -> None:
    """Moves a staged folder to its destination, once its files are on the disk."""
    for path in all_files(staged):
        if not path.is_symlink():
            with path.open("rb") as file:
                os.fsync(file)
    if not (replace and destination.exists()):
        staged.rename(destination)  # fails, rather than overwrites, if something has appeared there
        return
    old = destination.rename(staged.with_name("old"))
    try:
        staged.rename(destination)
    except BaseException:
        old.rename(destination)
        raise
