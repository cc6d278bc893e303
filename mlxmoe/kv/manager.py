"""Owns a model's key/value caches, and keeps them within the memory plan. It belongs to the engine's thread."""

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from mlxmoe.errors import ContextError, OptionError
from mlxmoe.experts.plan import Plan
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.prefix_cache import PrefixCache


class KVCacheManager:
    def __init__(self, make_layers: Callable[[], list[Any]], plan: Callable[[], Plan], conversations: int) -> None:
        self._make_layers, self._plan = make_layers, plan
        self.prefixes = PrefixCache(conversations)
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()  # a user frees one by dropping it
        self.nbytes = 0  # after the last pass; any thread may read it

    def new(self, max_tokens: int | None = None) -> Cache:
        self._caches.add(cache := Cache(self._make_layers(), max_tokens))
        return cache

    def allocate(self, prompt: Sequence[int]) -> Cache:
        """A cache that holds as much of the prompt as is already computed."""
        cache = self.prefixes.match(prompt, may_copy=lambda kept: self.size_of(kept) <= self.room())
        if cache is None:
            return self.new()
        self._caches.add(cache)
        return cache

    def keep(self, cache: Cache) -> None:
        """For later prompts that begin the same way."""
        if cache.is_intact and len(cache):
            cache.compact()
            self.prefixes.insert(cache)

    def free(self, cache: Cache) -> None:
        self._caches.discard(cache)

    def copy(self, cache: Cache) -> Cache:
        self._check(cache)
        if self.size_of(cache) > self.room(without=self.prefixes.caches):
            raise ContextError(
                f"There is memory for {self._plan().kv_tokens:,} tokens of context in all, which leaves none for "
                f"another sequence of {len(cache):,}. Use fewer or shorter sequences."
            )
        self._caches.add(twin := cache.copy())
        return twin

    def rewind(self, cache: Cache, length: int) -> None:
        self._check(cache)
        if length > len(cache):
            raise OptionError(f"The cache holds {len(cache):,} tokens, so it cannot be rewound to {length:,}.")
        if (nearest := cache.reachable(length)) != length:
            raise OptionError(
                f"This model's sliding or recurrent layers no longer have their state after {length:,} tokens. "
                f"Rewind to {nearest:,} instead, and prefill the rest again."
            )
        cache.shorten(length)

    def size_of(self, cache: Cache) -> int:
        """In the plan's unit, tokens, but counting spare room and recurrent state."""
        return max(len(cache), self._plan().in_tokens(cache.nbytes))

    def room(self, without: Iterable[Cache] = ()) -> int:
        """The tokens that there would be memory for, if these caches went."""
        return self._plan().kv_tokens - sum(map(self.size_of, self._caches)) + sum(map(self.size_of, without))

    def tokens_held(self) -> int:
        return sum(map(len, self._caches))

    def bytes_held(self) -> int:
        return sum([cache.nbytes for cache in self._caches])

    def make_room(self, caches: Sequence[Cache], counts: Sequence[int]) -> None:
        """For so many more tokens in each."""
        plan = self._plan()
        for cache, count in zip(caches, counts, strict=True):
            self._check(cache)
            limit = min(cache.limit or plan.context, plan.context)
            if len(cache) + count > limit:
                reason = plan.context_reason if limit == plan.context else "its max_tokens"
                raise ContextError(
                    f"{len(cache) + count:,} tokens do not fit in this cache's context of {limit:,}, "
                    f"which is set by {reason}. Use fewer tokens."
                )
        while self.tokens_held() + sum(counts) > plan.kv_tokens:
            if not self.prefixes.evict():
                raise ContextError(
                    f"The open key/value caches would hold more than the {plan.kv_tokens:,} tokens of context "
                    "that there is memory for. Let some of them go, or load the model with a smaller expert cache."
                )

    @contextmanager
    def writing(self, caches: Sequence[Cache], tokens: Sequence[Any], is_decoding: bool) -> Iterator[None]:
        """Around a pass that adds these tokens. If it fails, each cache is as it was, or else is never used again."""
        self.make_room(caches, list(map(len, tokens)))
        # A mark makes the next write copy a sliding window, which is too dear for every decoded token.
        marks = [None if is_decoding and cache.needs_snapshots else cache.mark() for cache in caches]
        try:
            yield
            for cache, added in zip(caches, tokens, strict=True):
                cache.tokens += added if isinstance(added, list) else added.tolist()
                cache.nbytes = cache.measure()
        except BaseException:
            for cache, mark in zip(caches, marks, strict=True):
                if mark is None:
                    cache.is_intact = False
                else:
                    cache.return_to(mark)
            raise
        self.nbytes = self.bytes_held()

    def _check(self, cache: Cache) -> None:
        if not isinstance(cache, Cache) or cache not in self._caches:
            raise OptionError(f"The cache must come from this model's new_cache(), unlike {cache!r:.40}.")
        if not cache.is_intact:
            raise OptionError("This cache was left half-written by an earlier error. Make another with new_cache().")

    def close(self) -> None:
        self.prefixes.caches, self.nbytes = [], 0
