"""What /read adds to a message: a file, a folder's files, or those that a pattern matches."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import islice, takewhile
from pathlib import Path

from rich.filesize import decimal

import mlxmoe
from mlxmoe_chat import files

MOST_FILES = 500
MOST_NAMES = 50_000  # looked at in one search, since the window waits for it
GENERATED = ("node_modules", "__pycache__", "site-packages")


@dataclass
class Attachment:
    blocks: list[str] = field(default_factory=list)  # for each file, its name and its fenced text
    names: list[str] = field(default_factory=list)  # of the same files
    ignored: list[str] = field(default_factory=list)  # names of the files and folders that git ignores
    skipped: list[str] = field(default_factory=list)  # names of those that are not text, or too large


def attach(typed: str) -> Attachment:
    path = files.typed_path(typed)
    pattern: tuple[str, ...]
    if os.path.isdir(path):  # noqa: PTH112 (Path's can raise)
        folder, pattern = path, ("**", "*")
    elif _is_pattern(str(path)) and not os.path.lexists(path):
        folder = Path(*takewhile(lambda part: not _is_pattern(part), path.parts))
        pattern = path.parts[len(folder.parts) :]
        pattern += ("*",) * (pattern[-1] == "**")
    else:
        return Attachment([_block(path.name, files.read_text(path))], [path.name])

    def name_of(file: Path) -> str:
        return str(file.relative_to(folder.parent) if file.is_absolute() else file)

    search = _Search(path, folder)
    found = sorted(set(islice(search.matches(folder, pattern), MOST_FILES + 1)))
    if len(found) > MOST_FILES:
        raise mlxmoe.Error(f"{path} has over {MOST_FILES} files. Name fewer, with a pattern such as src/*.py.")
    attachment = Attachment(ignored=[name_of(each) for each in sorted(search.ignored)])
    size = 0
    for each in found:
        name = name_of(each)
        try:
            text = files.read_text(each)
        except mlxmoe.Error:
            attachment.skipped.append(name)
            continue
        if (size := size + each.stat().st_size) > files.MAX_TEXT_BYTES:
            raise mlxmoe.Error(f"{path} has over {decimal(files.MAX_TEXT_BYTES)} of text. Name fewer files.")
        attachment.blocks.append(_block(name, text))
        attachment.names.append(name)
    if not attachment.blocks:
        message = f"There is no text file {'in' if folder == path else 'that matches'} {path}"
        if attachment.ignored:
            message += f", but for what git ignores, such as {attachment.ignored[0]}. Name that to read it anyway"
        raise mlxmoe.Error(f"{message}.")
    return attachment


def _is_pattern(text: str) -> bool:
    return bool(re.search(r"[*?[]", text))


def _block(name: str, text: str) -> str:
    text = text.rstrip("\n")
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{name.encode(errors='replace').decode()}:\n{fence}\n{text}\n{fence}\n\n"


class _Search:
    """As `glob`, which cannot be stopped, and would look through what git ignores and every installed package."""

    def __init__(self, wanted: Path, folder: Path) -> None:
        from mlxmoe_chat.git_ignore import GitIgnore  # slow to import, and the window's start should not wait

        self._wanted = wanted
        self._seen = 0
        self._git = GitIgnore(folder)
        self.ignored: set[Path] = set()

    def matches(self, folder: Path, pattern: tuple[str, ...]) -> Iterator[Path]:
        first, rest = pattern[0], pattern[1:]
        if first == "**":
            yield from self.matches(folder, rest)
        for entry in _entries(folder, with_hidden=first.startswith(".")):
            self._seen += 1
            if self._seen > MOST_NAMES:
                raise mlxmoe.Error(f"There are too many files to search for {self._wanted}. Name a smaller folder.")
            if first == "**":
                is_searched = entry.is_dir(follow_symlinks=False) and entry.name not in GENERATED
                if is_searched and self._is_kept(entry):
                    yield from self.matches(folder / entry.name, pattern)
            elif fnmatchcase(entry.name, first) and bool(rest) == _is_folder(entry) and self._is_kept(entry):
                yield from self.matches(folder / entry.name, rest) if rest else [folder / entry.name]

    def _is_kept(self, entry: os.DirEntry[str]) -> bool:
        """False for what git ignores, which is noted."""
        path = Path(entry.path)
        if self._git.ignores(path, entry.is_dir(follow_symlinks=False)):
            self.ignored.add(path)
        return path not in self.ignored


def _is_folder(entry: os.DirEntry[str]) -> bool:
    return os.path.isdir(entry) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112 (a loop of links would raise)


def _entries(folder: Path, with_hidden: bool) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [entry for entry in islice(entries, MOST_NAMES + 1) if with_hidden or entry.name[0] != "."]
    except (OSError, ValueError) as error:
        raise mlxmoe.Error(f"Cannot read {folder}: {getattr(error, 'strerror', error)}.") from None


def path_completions(typed: str) -> list[str]:
    """What a path could become, spelled as it was begun. A folder ends with a slash."""
    begun = re.sub(r"\\(.)", r"\1", typed.rpartition("/")[2])
    folder = typed[: typed.rfind("/") + 1]
    try:
        entries = _entries(files.typed_path(folder or "."), with_hidden=begun.startswith("."))
    except mlxmoe.Error:
        return []
    return sorted(folder + entry.name + "/" * _is_folder(entry) for entry in entries if entry.name.startswith(begun))
