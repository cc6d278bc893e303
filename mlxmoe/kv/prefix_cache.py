"""The prefixes that are kept in memory: a tree of blocks, with checkpoints along it."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from itertools import count

from mlxmoe.kv.blob import Blob
from mlxmoe.kv.keys import Key
from mlxmoe.kv.snapshots import LIKELY

MOST_ENTRIES = 8192  # each is a mapping, of which a process may have only so many
HALF_LIFE = 32  # uses of the cache, of which a request makes two
FREE_TOKENS = 32  # about what a pass that has to be made anyway computes at no cost
DOUBLY_DEAR_AT = 16384  # the position at which attention costs a token about as much as all else
ON_DISK = 0.1  # what reading an entry back costs, beside computing it
LATEST = 1e12  # added to the value of what the latest conversation needs, so that it goes last


@dataclass(eq=False)
class Entry:
    key: Key
    blob: Blob
    used_at: int
    uses: int = 1
    saving: Future[bool] | None = None  # whether it is on disk
    # Of a checkpoint: how likely a prompt is to part there, the one before it, and the block that ends its prefix.
    likelihood: float = 1.0
    earlier: "Entry | None" = None
    block: "Entry | None" = None
    checkpoints: set["Entry"] = field(default_factory=set)  # of a block
    settled: Key | None = None  # of a prefix's last block: what its conversation's next prompt will begin with

    @property
    def is_on_disk(self) -> bool:
        return self.saving is not None and not (self.saving.done() and not self.saving.result())

    def finish_saving(self) -> None:
        """Its memory is not free until then."""
        wait([self.saving] if self.saving else [])


class PrefixCache:
    """It knows what is worth keeping, but nothing of layers or of disks."""

    def __init__(self, needs_checkpoints: bool) -> None:
        self._needs_checkpoints = needs_checkpoints
        self.entries: dict[Key, Entry] = {}
        self._under: defaultdict[str, dict[Key, Entry]] = defaultdict(dict)  # by parent
        self._by_digest: dict[str, Entry] = {}  # the blocks
        self._clock = self.nbytes = 0

    def under(self, parent: str) -> Collection[Key]:
        return self._under.get(parent, ())

    def add(self, key: Key, blob: Blob) -> Entry:
        entry = self.entries[key] = self._under[key.parent][key] = Entry(key, blob, self._clock)
        if not key.is_checkpoint:
            self._by_digest[key.digest] = entry
        self.nbytes += blob.nbytes
        return entry

    def use(self, keys: Iterable[Key], is_reuse: bool) -> list[Entry]:
        """These blocks are now the latest conversation. Returns those that are here, and their checkpoints."""
        self._clock += 1
        used = []
        for key in keys:
            block = self.entries.get(key)
            beside = self._under.get(key.parent, {}).values()
            checkpoints = [each for each in beside if each.key.is_checkpoint and key.tokens.startswith(each.key.tokens)]
            for checkpoint in checkpoints if block else ():
                self._attach(checkpoint, block)
            used += [block, *checkpoints] if block else checkpoints
        for entry in used:
            entry.used_at, entry.uses = self._clock, entry.uses + is_reuse
        return used

    @staticmethod
    def _attach(checkpoint: Entry, block: Entry | None) -> None:
        if checkpoint.block:
            checkpoint.block.checkpoints.discard(checkpoint)
        checkpoint.block = block
        if block:
            block.checkpoints.add(checkpoint)

    def remove(self, entry: Entry) -> None:
        entry.finish_saving()
        key = entry.key
        del self.entries[key], self._under[key.parent][key]
        if not self._under[key.parent]:
            del self._under[key.parent]
        if not key.is_checkpoint:
            del self._by_digest[key.digest]
        self._attach(entry, None)
        self.nbytes -= entry.blob.nbytes
        del entry.blob  # later checkpoints may still point to this one

    def shrink(self, limit: float, below: float = math.inf, held: Iterable[Key] = ()) -> None:
        """Evict what is worth least, as long as that is less than `below`. A running sequence has `held` too."""

        def is_over() -> bool:
            return self.nbytes > limit or len(self.entries) > MOST_ENTRIES

        for key in held if is_over() else ():
            if is_over() and key in self.entries:
                self.remove(self.entries[key])
        order = count()
        heap = [(self._value(entry), next(order), entry) for entry in self.entries.values()] if is_over() else []
        heapq.heapify(heap)
        while is_over() and heap and heap[0][0] < below:
            value, _, entry = heapq.heappop(heap)
            if self.entries.get(entry.key) is not entry:
                continue
            if self._value(entry) <= value:  # it rises as the checkpoints before it go
                freed = entry.block or self._by_digest.get(entry.key.parent)
                self.remove(entry)
                if freed is None or self.entries.get(freed.key) is not freed:
                    continue
                entry = freed
            heapq.heappush(heap, (self._value(entry), next(order), entry))

    def _value(self, entry: Entry) -> float:
        """The tokens' worth of work that would be lost for each byte freed, times the chance of its being wanted."""
        key = entry.key
        if key.is_checkpoint:
            while entry.earlier and self.entries.get(entry.earlier.key) is not entry.earlier:
                entry.earlier = entry.earlier.earlier
            tokens = key.end - (entry.earlier.key.end if entry.earlier else 0)
        elif entry.checkpoints or not self._is_last(entry):
            return math.inf
        elif self._needs_checkpoints:
            return 0
        else:
            tokens = key.count
        work = tokens * (1 + key.end / DOUBLY_DEAR_AT) * min(1, key.end / FREE_TOKENS) ** 2
        chance = entry.likelihood * math.log2(1 + entry.uses) * 0.5 ** ((self._clock - entry.used_at) / HALF_LIFE)
        value: float = work * chance * (ON_DISK if entry.is_on_disk else 1) / max(1, entry.blob.nbytes)
        is_latest = entry.used_at == self._clock and (entry.likelihood >= LIKELY or not key.is_checkpoint)
        return LATEST * (1 + value) if is_latest else value

    def _is_last(self, block: Entry) -> bool:
        return all(key.is_checkpoint for key in self.under(block.key.digest))

    def ends(self) -> list[Entry]:
        """The last block of each prefix."""
        return [block for block in self._by_digest.values() if self._is_last(block)]

    def keep_at_most(self, prefixes: int, latest: Iterable[Key]) -> None:
        """The first to go is the latest conversation's own earlier turn."""
        tokens = {key.parent: key.tokens for key in latest}

        def rank(end: Entry) -> int:
            is_continued = end.settled and tokens.get(end.settled.parent, b"").startswith(end.settled.tokens)
            return -1 if is_continued and end.used_at < self._clock else end.used_at

        for block in sorted(self.ends(), key=rank)[:-prefixes]:
            while block and self._is_last(block) and block.used_at < self._clock:
                for entry in (*block.checkpoints, block):
                    self.remove(entry)
                block = self._by_digest.get(block.key.parent)  # type: ignore[assignment]
