"""Finds one model's files in the disk cache, at a cost that does not grow with their number."""

import os
import threading
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Collection
from pathlib import Path

from mlxmoe.kv import disk_usage
from mlxmoe.kv.disk_files import file_name, names_in, read_header
from mlxmoe.kv.disk_journal import JournalReader
from mlxmoe.kv.keys import Key

LEAST_KEPT = 8  # files of a folder whose listing is kept; a smaller one is read again when it is needed


class DiskIndex:
    """The listings of a model's folders. Any thread may use it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._journal = JournalReader(folder.parent)
        self._listings: dict[str, _Listing] = {}  # by parent
        self._lock = threading.Lock()

    def neighbours(self, wanted: Key, unreadable: Collection[Key] = ()) -> list[Key]:
        """The blocks on each side of this one in order, one of which shares most with it."""
        with self._lock:
            blocks = self._listing(wanted.parent).blocks
            place = bisect_left(blocks, wanted.tokens)
            found = []
            for side in (range(place - 1, -1, -1), range(place, len(blocks))):
                keys = (Key(wanted.parent, wanted.start, blocks[number]) for number in side)
                nearest = next((key for key in keys if key not in unreadable), None)
                if nearest:
                    found.append(nearest)
            return found

    def beginnings(self, block: Key, snapshots: bool) -> list[Key]:
        """The blocks, or else the snapshots, whose tokens this block begins with or equals."""
        suffix = "checkpoint" if snapshots else "block"
        with self._lock:
            listing = self._listing(block.parent)
            counts = [count for count in range(1, block.count + 1) if listing.kinds[str(count), suffix]]
            keys = [block.snapshot_after(count)._replace(is_snapshot=snapshots) for count in counts]
            return [key for key in keys if file_name(key) in listing.tokens_by_name]

    def _listing(self, parent: str) -> "_Listing":
        self._catch_up()
        listing = self._listings.get(parent) or _Listing(self._folder / parent)
        if listing.is_stale:
            listing.read_again()
        if len(listing.tokens_by_name) >= LEAST_KEPT:
            self._listings[parent] = listing
        else:
            self._listings.pop(parent, None)
        return listing

    def _catch_up(self) -> None:
        changes = self._journal.changes()
        if changes is None:
            for listing in self._listings.values():
                listing.is_stale = True
            return
        for path in changes:
            parent, _, name = path.removeprefix(f"{self._folder.name}/").partition("/")
            if parent in self._listings:
                self._listings[parent].update(name)


class _Listing:
    """The files that follow one parent."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.is_stale = True
        self.tokens_by_name: dict[str, bytes] = {}  # empty for all but a sound block
        self.blocks: list[bytes] = []  # their tokens, in order
        self.kinds: Counter[tuple[str, str]] = Counter()  # by the count of tokens in a name, and its suffix

    def read_again(self) -> None:
        names = names_in(self._folder)
        for name in self.tokens_by_name.keys() - names:
            self._remove(name)
        for name in names - self.tokens_by_name.keys():
            self._add(name)
        self.is_stale = False

    def update(self, name: str) -> None:
        if name in self.tokens_by_name:
            self._remove(name)
        if os.path.exists(self._folder / name):  # noqa: PTH110 (Path's can raise)
            self._add(name)

    def _add(self, name: str) -> None:
        tokens = self._tokens_in(name) if name.endswith(".block") else b""
        self.tokens_by_name[name] = tokens
        self.kinds[_kind_of(name)] += 1
        if tokens:
            insort(self.blocks, tokens)

    def _remove(self, name: str) -> None:
        tokens = self.tokens_by_name.pop(name)
        self.kinds[_kind_of(name)] -= 1
        if tokens:
            del self.blocks[bisect_left(self.blocks, tokens)]

    def _tokens_in(self, name: str) -> bytes:
        """A block's tokens. A damaged block is removed, or it would never be written again."""
        try:
            with open(f"{self._folder}/{name}", "rb") as file:  # noqa: PTH123 (a Path is slow to make)
                tokens = bytes.fromhex(read_header(file)["tokens"])
            if file_name(Key(self._folder.name, 0, tokens)) != name:
                raise ValueError
            return tokens
        except OSError:
            return b""
        except ValueError:
            disk_usage.remove(self._folder.parents[1], self._folder / name)
            return b""


def _kind_of(name: str) -> tuple[str, str]:
    return name.partition("-")[0], name.rpartition(".")[2]
