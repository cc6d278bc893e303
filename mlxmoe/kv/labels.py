"""Remembers which files of the disk cache a conversation has used, so that they can be deleted with it."""

import hashlib
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path

from mlxmoe.errors import OptionError
from mlxmoe.files import cache_folder, write_error

_writes: set[Future[bool]] = set()  # of this process, that have not ended


def expect(write: Future[bool]) -> Future[bool]:
    _writes.add(write)
    write.add_done_callback(_writes.discard)
    return write


def _list_for(root: Path, label: str) -> Path:
    return root / "labels" / hashlib.sha256(label.encode(errors="replace")).hexdigest()[:32]


def _names_in(listing: Path) -> set[str]:
    with suppress(FileNotFoundError):
        return set(listing.read_text(errors="replace").split())
    return set()


def mark(file: Path, label: str) -> None:
    """Before the file is written. The list is then newer than its files, and so is evicted after them."""
    listing, name = _list_for(file.parents[2], label), "/".join(file.parts[-3:])
    listing.parent.mkdir(0o700, exist_ok=True)
    listing.touch(0o600)
    if name not in _names_in(listing):
        with listing.open("a") as lines:
            lines.write(f"{name}\n")


def forget_prefixes(label: str) -> None:
    """Delete from the disk cache what prompts with this `cache_label` used, unless another label uses it too."""
    if not isinstance(label, str):
        raise OptionError(f"The label must be text, not {label!r:.60}.")
    wait(list(_writes))
    own = _list_for(root := cache_folder("prefixes"), label)
    try:
        if names := _names_in(own):
            names = names.difference(*(_names_in(other) for other in own.parent.iterdir() if other != own))
        for file in root.glob("*/*/*") if names else ():
            if "/".join(file.parts[-3:]) in names:
                file.unlink(missing_ok=True)
                with suppress(OSError):
                    file.parent.rmdir()  # if that was its last
        own.unlink(missing_ok=True)
    except NotADirectoryError:
        return
    except OSError as error:
        raise write_error(root, error) from None
