"""The prefixes that are kept in memory: a tree of blocks, with snapshots along it."""

import heapq
import math
import mmap
from collections import defaultdict
from collections.abc import Collection, Iterable
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count

from mlxmoe.kv.blob import Blob
from mlxmoe.kv.keys import Key
from mlxmoe.kv.snapshots import LIKELY

MOST_ENTRIES = 8192  # each is a mapping, of which a process may have only so many
ENTRY_BYTES = 1500  # of Python objects for each entry,
ARRAY_BYTES = 400  # and for each of its arrays
HALF_LIFE = 32  # uses of the cache, of which a request makes two
FREE_TOKENS = 32  # about what a pass that has to be made anyway computes at no cost
DOUBLY_DEAR_AT = 16384  # the position at which attention costs a token about as much as all else
ON_DISK = 0.1  # what reading an entry back costs, beside computing it
LATEST = 1e12  # added to the value of what the latest conversation needs, so that it goes last


@dataclass(eq=False)
class Entry:
    """A kept part of a prefix."""

    key: Key
    blob: Blob
    used_at: int
    uses: int = 1
    saving: Future[bool] | None = None  # whether it is on disk

    @cached_property
    def nbytes(self) -> int:
        """The entry's memory: whole pages for its blob, and the objects that describe it."""
        pages = self.blob.nbytes + -self.blob.nbytes % mmap.PAGESIZE
        return pages + ENTRY_BYTES + len(self.key.tokens) + ARRAY_BYTES * len(self.blob.layout)

    @property
    def is_on_disk(self) -> bool:
        return self.saving is not None and not (self.saving.done() and not self.saving.result())

    def finish_saving(self) -> None:
        """Wait until the entry is on disk, if it is being written. Its memory is not free until then."""
        wait([self.saving] if self.saving else [])


@dataclass(eq=False)
class Block(Entry):
    """The keys and values of up to BLOCK tokens."""

    snapshots: set["StateSnapshot"] = field(default_factory=set)  # those that need this block
    settled: Key | None = None  # in a prefix's last block: what its conversation's next prompt will begin with


@dataclass(eq=False)
class StateSnapshot(Entry):
    """The state of the sliding and recurrent layers after a prefix's last token."""

    likelihood: float = 0  # that a later prompt parts there
    earlier: "StateSnapshot | None" = None  # from which it could be computed again
    block: Block | None = None  # that ends its prefix


class PrefixCache:
    """Knows which entries are worth keeping, but nothing of layers or of disks."""

    def __init__(self, needs_snapshots: bool) -> None:
        self._needs_snapshots = needs_snapshots
        self.entries: dict[Key, Entry] = {}
        self._under: defaultdict[str, dict[Key, Entry]] = defaultdict(dict)  # by parent
        self._by_digest: dict[str, Block] = {}
        self._clock = 0
        self.nbytes = 0

    def under(self, parent: str) -> Collection[Key]:
        return self._under.get(parent, ())

    def block(self, key: Key) -> Block:
        entry = self.entries[key]
        assert isinstance(entry, Block)
        return entry

    def snapshot(self, key: Key) -> StateSnapshot:
        entry = self.entries[key]
        assert isinstance(entry, StateSnapshot)
        return entry

    def add(self, key: Key, blob: Blob) -> Entry:
        entry: Entry
        if key.is_snapshot:
            entry = StateSnapshot(key, blob, self._clock)
        else:
            entry = self._by_digest[key.digest] = Block(key, blob, self._clock)
        self.entries[key] = entry
        self._under[key.parent][key] = entry
        self.nbytes += entry.nbytes
        return entry

    def use(self, keys: Iterable[Key], is_reuse: bool) -> list[Entry]:
        """Make these blocks the latest conversation. Returns those that are here, and their snapshots."""
        self._clock += 1
        used: list[Entry] = []
        for key in keys:
            beside = self._under.get(key.parent, {}).values()
            snapshots = [each for each in beside if isinstance(each, StateSnapshot)]
            snapshots = [each for each in snapshots if key.tokens.startswith(each.key.tokens)]
            if key in self.entries:
                block = self.block(key)
                used.append(block)
                for snapshot in snapshots:
                    _attach(snapshot, block)
            used += snapshots
        for entry in used:
            entry.used_at = self._clock
            entry.uses += is_reuse
        return used

    def remove(self, entry: Entry) -> None:
        entry.finish_saving()
        key = entry.key
        del self.entries[key], self._under[key.parent][key]
        if not self._under[key.parent]:
            del self._under[key.parent]
        if isinstance(entry, StateSnapshot):
            _attach(entry, None)
        else:
            del self._by_digest[key.digest]
        self.nbytes -= entry.nbytes
        del entry.blob  # later snapshots may still point to this one

    def shrink(self, limit: float, below: float = math.inf, held: Iterable[Key] = ()) -> None:
        """Evict the entries that are worth least, down to `limit` bytes, as long as they are worth less than `below`.

        The `held` ones go first, since a running sequence has its own copy of them.
        """

        def is_over() -> bool:
            return self.nbytes > limit or len(self.entries) > MOST_ENTRIES

        if not self.entries or not is_over():
            return
        for key in held:
            if key in self.entries:
                self.remove(self.entries[key])
            if not is_over():
                return
        order = count()
        heap = [(self._value(entry), next(order), entry) for entry in self.entries.values()]
        heapq.heapify(heap)
        while is_over() and heap and heap[0][0] < below:
            value, _, entry = heapq.heappop(heap)
            if not self._has(entry):
                continue
            # A snapshot's value rises as those before it go. A block's falls once nothing needs it.
            changed = entry if self._value(entry) > value else self._evict(entry)
            if changed and self._has(changed):
                heapq.heappush(heap, (self._value(changed), next(order), changed))

    def _has(self, entry: Entry) -> bool:
        return self.entries.get(entry.key) is entry

    def _evict(self, entry: Entry) -> Block | None:
        """Remove an entry. Returns the block that it needed."""
        own_block = entry.block if isinstance(entry, StateSnapshot) else None
        self.remove(entry)
        return own_block or self._by_digest.get(entry.key.parent)

    def _value(self, entry: Entry) -> float:
        """The tokens' worth of work that would be lost for each byte freed, times the chance of its being wanted."""
        key = entry.key
        is_latest = entry.used_at == self._clock
        if isinstance(entry, StateSnapshot):
            while entry.earlier and not self._has(entry.earlier):
                entry.earlier = entry.earlier.earlier
            tokens = key.end - (entry.earlier.key.end if entry.earlier else 0)
            likelihood = entry.likelihood
            is_latest = is_latest and likelihood >= LIKELY
        elif self.block(key).snapshots or not self._is_last(entry):
            return math.inf
        elif self._needs_snapshots:
            return 0
        else:
            tokens = key.count
            likelihood = 1
        work = tokens * (1 + key.end / DOUBLY_DEAR_AT) * min(1, key.end / FREE_TOKENS) ** 2
        chance = likelihood * math.log2(1 + entry.uses) * 0.5 ** ((self._clock - entry.used_at) / HALF_LIFE)
        value: float = work * chance * (ON_DISK if entry.is_on_disk else 1) / entry.nbytes
        return LATEST * (1 + value) if is_latest else value

    def _is_last(self, block: Entry) -> bool:
        return all(key.is_snapshot for key in self.under(block.key.digest))

    def ends(self) -> list[Block]:
        """The last block of each prefix."""
        return [block for block in self._by_digest.values() if self._is_last(block)]

    def keep_at_most(self, prefixes: int, latest: Iterable[Key]) -> None:
        """Evict all but this many prefixes. The first to go is the latest conversation's own earlier turn."""
        tokens = {key.parent: key.tokens for key in latest}

        def rank(end: Block) -> int:
            is_continued = end.settled and tokens.get(end.settled.parent, b"").startswith(end.settled.tokens)
            return -1 if is_continued and end.used_at < self._clock else end.used_at

        for end in sorted(self.ends(), key=rank)[:-prefixes]:
            block: Block | None = end
            while block and self._is_last(block) and block.used_at < self._clock:
                for snapshot in list(block.snapshots):
                    self.remove(snapshot)
                block = self._evict(block)


def _attach(snapshot: StateSnapshot, block: Block | None) -> None:
    if snapshot.block:
        snapshot.block.snapshots.discard(snapshot)
    snapshot.block = block
    if block:
        block.snapshots.add(snapshot)
