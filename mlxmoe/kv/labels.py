"""Remembers which files of the disk cache a conversation has used, so that they can be deleted with it."""

import hashlib
import threading
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

from mlxmoe.errors import OptionError
from mlxmoe.files import cache_folder, write_error
from mlxmoe.kv import disk_journal, leftovers

FOLDER = "labels"


class Label:
    """A `cache_label`, as the replies under way and their waiting writes share it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.is_forgotten = False  # then nothing more is written for it
        self.writing = threading.Lock()


_in_use: WeakValueDictionary[str, Label] = WeakValueDictionary()
_in_use_lock = threading.Lock()


def label_named(name: str | None) -> Label | None:
    """The label for a reply that begins now. A name that was forgotten gets a new one."""
    if name is None:
        return None
    with _in_use_lock:
        return _in_use.setdefault(name, Label(name))


def _list_for(root: Path, name: str) -> Path:
    return root / FOLDER / hashlib.sha256(name.encode(errors="replace")).hexdigest()[:32]


def _names_in(listing: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return set(listing.read_text(errors="replace").split())
    return set()


def mark(file: Path, label: Label) -> None:
    """Add a file to a label's list. This comes before the file is written, in case the process is killed."""
    listing = _list_for(file.parents[2], label.name)
    name = "/".join(file.parts[-3:])
    listing.parent.mkdir(0o700, exist_ok=True)
    listing.touch(0o600)
    if name not in _names_in(listing):
        with listing.open("a") as lines:
            lines.write(f"{name}\n")
        disk_journal.record(file.parents[2], listing)


def is_needed(path: Path) -> bool:
    """True for a label's list that names a file which is still there. Without it, that file could not be forgotten."""
    return path.parent.name == FOLDER and any((path.parents[1] / name).exists() for name in _names_in(path))


def forget_prefixes(label: str) -> None:
    """Delete from the disk cache what prompts with this `cache_label` used, unless another label uses it too.

    This process's replies that are under way with the label write nothing more.
    """
    if not isinstance(label, str):
        raise OptionError(f"The label must be text, not {label!r:.60}.")
    with _in_use_lock:
        in_use = _in_use.pop(label, None)
    if in_use:
        in_use.is_forgotten = True
        with in_use.writing:  # a write that has begun ends first
            pass
    root = cache_folder("prefixes")
    try:
        leftovers.remove_version_1(root)
        leftovers.remove_unfinished(root)
        _remove_listed(root, _list_for(root, label))
    except NotADirectoryError:
        return
    except OSError as error:
        raise write_error(root, error) from None


def _remove_listed(root: Path, listing: Path) -> None:
    names = _names_in(listing)
    if names:
        for other in listing.parent.iterdir():
            if other != listing:
                names -= _names_in(other)
        # The names are only compared, so a damaged list cannot lead outside the cache.
        for file in list(root.glob("*/*/*")):
            if "/".join(file.parts[-3:]) in names:
                leftovers.remove_file(file)
        disk_journal.discard(root)  # its names are hashes of the prompts
    listing.unlink(missing_ok=True)
