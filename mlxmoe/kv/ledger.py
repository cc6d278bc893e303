"""Keeps running totals of what a model's open caches hold, so that a pass counts only its own."""

from collections.abc import Iterable
from typing import NamedTuple
from weakref import WeakKeyDictionary

from mlxmoe.kv.cache import Cache
from mlxmoe.memory.consumers import CacheUsage
from mlxmoe.memory.footprint import Footprint

NOTHING = CacheUsage()


class Demand(NamedTuple):
    """The length that a cache is going to reach."""

    cache: Cache | None  # None if it has yet to be made
    length: int


class CacheLedger:
    def __init__(self, needs: Footprint) -> None:
        self._needs = needs
        self._usages: WeakKeyDictionary[Cache, CacheUsage] = WeakKeyDictionary()  # a user frees one by dropping it
        self._counted = 0  # caches in the total
        self._total = NOTHING

    def __contains__(self, cache: Cache) -> bool:
        return cache in self._usages

    def caches(self) -> list[Cache]:
        return list(self._usages)

    def total(self) -> CacheUsage:
        if self._counted != len(self._usages):  # some have been dropped
            usages = list(self._usages.values())
            self._counted = len(usages)
            self._total = CacheUsage(*map(sum, zip(NOTHING, *usages, strict=True)))
        return self._total

    def total_with(self, demands: Iterable[Demand], context: int) -> CacheUsage:
        """The total once these caches have grown. None grows past the `context`."""
        total = self.total()
        for cache, length in demands:
            before = NOTHING if cache is None else self._usages[cache]
            nbytes = max(self._needs.cache_bytes(length, context), before.nbytes)
            after = self._usage(length, nbytes, 0 if cache is None else cache.mark_count)
            total = _exchanged(total, before, after)
        return total

    def record(self, cache: Cache) -> None:
        """Count a cache that is new, or has changed."""
        total = self.total()
        before = self._usages.get(cache)
        if before is None:
            before = NOTHING
            self._counted += 1
        after = self._usages[cache] = self._usage(len(cache), cache.nbytes, cache.mark_count)
        self._total = _exchanged(total, before, after)

    def remove(self, cache: Cache) -> None:
        total = self.total()
        if cache in self._usages:
            self._counted -= 1
            self._total = _exchanged(total, self._usages.pop(cache), NOTHING)

    def _usage(self, length: int, nbytes: int, marks: int) -> CacheUsage:
        needs = self._needs
        copies = needs.pass_copies(length) + marks * needs.state_bytes(length)
        return CacheUsage(length, nbytes, nbytes + copies + needs.overhead_per_token * length)


def _exchanged(total: CacheUsage, before: CacheUsage, after: CacheUsage) -> CacheUsage:
    return CacheUsage(
        total.tokens - before.tokens + after.tokens,
        total.nbytes - before.nbytes + after.nbytes,
        total.peak_bytes - before.peak_bytes + after.peak_bytes,
    )
