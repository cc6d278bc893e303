"""Says which files git ignores. It does not run git, which on a Mac without Xcode's tools only opens a dialog."""

import codecs
import io
import os
import unicodedata
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from dulwich.config import ConfigFile, StackedConfig
from dulwich.ignore import IgnoreFilter, Pattern, default_user_ignore_filter_path, read_ignore_patterns

import mlxmoe


@dataclass(frozen=True)
class _Rules:
    """The patterns that apply in one folder, each with the folder that it is relative to. The last match decides."""

    ignores_case: bool
    precomposes: bool  # a Mac may spell é as two characters in a file's name
    patterns: tuple[tuple[Path, tuple[Pattern, ...]], ...] = ()

    def with_file(self, file: Path, base: Path) -> Self:
        if not file.is_file():
            return self
        lines = io.BytesIO(file.read_bytes().removeprefix(codecs.BOM_UTF8))  # git skips it, and dulwich does not
        added = IgnoreFilter(read_ignore_patterns(lines), self.ignores_case).patterns
        return replace(self, patterns=(*self.patterns, (base, tuple(added))))

    def ignores(self, path: Path, is_folder: bool) -> bool:
        for base, patterns in reversed(self.patterns):
            name = str(path.relative_to(base))
            encoded = os.fsencode(unicodedata.normalize("NFC", name) if self.precomposes else name)
            for pattern in reversed(patterns):
                if pattern.matches(encoded, is_folder):
                    return pattern.is_exclude
        return False


class GitIgnore:
    """The rules for a search that begins in a folder which the user has named, and enters no ignored folder."""

    def __init__(self, named: Path) -> None:
        self._named = Path(os.path.realpath(named))
        self._rules: dict[Path, _Rules | None] = {}

    def ignores(self, path: Path, is_folder: bool) -> bool:
        folder = Path(os.path.realpath(path.parent))
        try:
            rules = self._rules_in(folder)
        except (OSError, ValueError) as error:
            advice = "Name the files one by one."
            raise mlxmoe.Error(f"Cannot tell what git ignores in {folder}: {error}. {advice}") from None
        return rules is not None and rules.ignores(folder / path.name, is_folder)

    def _rules_in(self, folder: Path) -> _Rules | None:
        """None outside any repository and the named folder."""
        if folder not in self._rules:
            rules = self._inherited_by(folder)
            self._rules[folder] = rules and rules.with_file(folder / ".gitignore", folder)
        return self._rules[folder]

    def _inherited_by(self, folder: Path) -> _Rules | None:
        if (folder / ".git").exists():
            shared = _git_folder(folder)
            own = [ConfigFile.from_path(shared / "config")] if (shared / "config").is_file() else []
            config = StackedConfig([*own, *StackedConfig.default_backends()])
            return _users_rules(config, folder).with_file(shared / "info" / "exclude", folder)
        outer = None if folder == folder.parent else self._rules_in(folder.parent)
        # A folder that is ignored as a whole was named on purpose. Its own .gitignore files still count.
        if folder == self._named and (outer is None or outer.ignores(folder, is_folder=True)):
            return _users_rules(StackedConfig.default(), folder)
        return outer


def _git_folder(top: Path) -> Path:
    """Where a repository keeps its config. dulwich's `Repo` would find it, but refuses some, such as partial clones."""
    folder = top / ".git"
    if folder.is_file():  # in a submodule or a worktree
        folder = top / folder.read_text().removeprefix("gitdir:").strip()
    if (folder / "commondir").is_file():
        folder /= (folder / "commondir").read_text().strip()
    return folder


def _users_rules(config: StackedConfig, top: Path) -> _Rules:
    """Those of the global excludes file."""
    rules = _Rules(
        ignores_case=bool(config.get_boolean(b"core", b"ignorecase", False)),
        precomposes=bool(config.get_boolean(b"core", b"precomposeunicode", False)),
    )
    return rules.with_file(top / Path(default_user_ignore_filter_path(config)).expanduser(), top)
