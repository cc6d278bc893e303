"""The caches of finished replies, kept for prompts that begin the same way."""

from collections.abc import Callable, Sequence

from mlxmoe.kv.cache import Cache
from mlxmoe.text.prompts import common_length

WORTH_COPYING = 64  # tokens; nearly all prompts share a few, from the chat template


class PrefixCache:
    def __init__(self, most: int) -> None:
        self._most = most
        self.caches: list[Cache] = []  # the least recently used first

    def match(self, prompt: Sequence[int], may_copy: Callable[[Cache], bool]) -> Cache | None:
        """A cache that holds as much of the prompt as is already computed, short of its last token."""
        if not self.caches:
            return None
        lengths = {cache: common_length(cache.tokens, prompt[:-1]) for cache in reversed(self.caches)}
        cache = max(lengths, key=lambda each: (lengths[each], _continues(each, lengths[each])))
        length = lengths[cache]
        if self._most == 1 or _continues(cache, length) or (length >= WORTH_COPYING and not may_copy(cache)):
            self.caches.remove(cache)
        elif length >= WORTH_COPYING:  # another conversation, which will want its own back
            cache = cache.copy()
        else:
            return None
        cache.shorten(length)
        return cache if len(cache) else None

    def insert(self, cache: Cache) -> None:
        self.caches = [*self.caches, cache][-self._most :]

    def evict(self) -> bool:
        """Drop the oldest. Returns whether there was one."""
        had_one, self.caches = bool(self.caches), self.caches[1:]
        return had_one


def _continues(cache: Cache, common: int) -> bool:
    return common >= min(cache.settled - 1, len(cache))
