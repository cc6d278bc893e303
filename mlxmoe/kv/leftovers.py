"""Removes files of the disk cache that hold prompts, and that nothing will read or that no label lists."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

UNFINISHED = ".unfinished"  # the suffix of a file while it is written


def remove_version_1(root: Path) -> None:
    """Remove the first release's prefixes, which mixed the chat's with the server's, and were not all labelled."""
    for folder in root.glob("*"):
        if re.fullmatch("[0-9a-f]{32}", folder.name):
            shutil.rmtree(folder, ignore_errors=True)


def remove_unfinished(root: Path) -> None:
    """Remove what killed writers have left. A writer that is still at work loses only that one block."""
    for file in list(root.glob(f"*/*/*{UNFINISHED}")):
        remove_file(file)


def remove_file(file: Path) -> None:
    """Remove a file of the cache, and its folder if that is then empty."""
    file.unlink(missing_ok=True)
    with suppress(OSError):
        file.parent.rmdir()
