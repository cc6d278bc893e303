"""Moves tokens through the network into caches, within the memory plan. Runs on the engine's thread."""

import threading
import time
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import mlx.core as mx

from mlxmoe import machine
from mlxmoe.engine.runner import Network, Output
from mlxmoe.errors import ContextError, OptionError
from mlxmoe.experts.activity import Routing
from mlxmoe.experts.plan import CHUNK, Plan
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.prefix_cache import PrefixCache
from mlxmoe.stats import Stats

Events = Sequence[threading.Event]

MEMORY_READ_EVERY = 0.1  # seconds, for chunks; asking the system costs as much as a layer's graph


class Engine:
    def __init__(self, network: Network, conversations: int) -> None:
        self.network, self.prefixes = network, PrefixCache(conversations)
        self.latest = Stats(
            network.backend.name, self.plan.placement, self.plan.context, shared_bytes=self.plan.shared_bytes
        )
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()
        self._memory, self._memory_read_at = machine.memory_in_use(), time.monotonic()

    @property
    def plan(self) -> Plan:
        return self.network.experts.plan

    def stats(self, for_chunk: bool = False) -> Stats:
        """Safe from any thread."""
        now = time.monotonic()
        if not for_chunk or now - self._memory_read_at > MEMORY_READ_EVERY:
            self._memory, self._memory_read_at = machine.memory_in_use(), now
        experts, (memory, peak) = self.network.experts, self._memory
        activity, plan = experts.activity, experts.plan
        return replace(
            self.latest,
            placement=plan.placement,
            context_limit=plan.context,
            expert_bytes=plan.expert_bytes,
            memory_bytes=memory,
            peak_memory_bytes=peak,
            kv_bytes=experts.kv_bytes,
            expert_map=activity.as_map(),
            expert_hits=activity.hits,
            resident_hits=activity.resident_hits,
            expert_misses=activity.misses,
            bytes_read=activity.bytes_read,
            prefetches=activity.prefetches,
            wasted_prefetches=activity.wasted_prefetches,
            read_s=activity.read_s,
            direct_io=experts.is_direct,
            **(experts.spread.stats() if experts.spread else {}),
        )

    def resize_cache(self, size: int) -> None:
        self.network.experts.resize(size, self._tokens_held())

    def new_cache(self, max_tokens: int | None = None) -> Cache:
        cache = Cache(self.network.new_caches(), max_tokens)
        self._caches.add(cache)
        return cache

    def cache_for(self, prompt: Sequence[int]) -> Cache:
        cache = self.prefixes.take(prompt, may_copy=lambda kept: self.size_of(kept) <= self.room_beside(()))
        if cache is None:
            return self.new_cache()
        self._caches.add(cache)
        return cache

    def copy(self, cache: Cache) -> Cache:
        self.check(cache)
        self.network.separate(cache)
        if self.size_of(cache) > self.room_beside(self.prefixes.caches):
            raise ContextError(
                f"There is memory for {self.plan.kv_tokens:,} tokens of context in all, which leaves none for another "
                f"sequence of {len(cache):,}. Use fewer or shorter sequences."
            )
        self._caches.add(twin := cache.copy())
        return twin

    def keep(self, cache: Cache) -> None:
        self.network.separate(cache)
        self.prefixes.keep(cache)

    def forget(self, cache: Cache) -> None:
        """Stop counting a cache that nothing will use again."""
        self.network.separate(cache)
        self._caches.discard(cache)

    def size_of(self, cache: Cache) -> int:
        """In the plan's unit, tokens, but counting spare room and recurrent state."""
        return max(len(cache), self.plan.in_tokens(cache.nbytes))

    def room_beside(self, caches: Sequence[Cache]) -> int:
        """The tokens that the plan has memory for, less what all other caches take."""
        return self.plan.kv_tokens - sum(self.size_of(cache) for cache in self._caches if cache not in caches)

    def check(self, cache: Cache) -> None:
        if not isinstance(cache, Cache) or cache not in self._caches:
            raise OptionError(f"The cache must come from this model's new_cache(), unlike {cache!r:.40}.")
        if not cache.is_intact:
            raise OptionError("This cache was left half-written by an earlier error. Make another with new_cache().")

    def make_room(self, caches: Sequence[Cache], count: int) -> None:
        """For `count` more tokens in each."""
        for cache in caches:
            self.check(cache)
            limit = min(cache.limit or self.plan.context, self.plan.context)
            if len(cache) + count > limit:
                reason = self.plan.context_reason if limit == self.plan.context else "its max_tokens"
                raise ContextError(
                    f"{len(cache) + count:,} tokens do not fit in this cache's context of {limit:,}, "
                    f"which is set by {reason}. Use fewer tokens."
                )
        while self._tokens_held() + count * len(caches) > self.plan.kv_tokens:
            if not self.prefixes.drop_oldest():
                raise ContextError(
                    f"The open key/value caches would hold more than the {self.plan.kv_tokens:,} tokens of context "
                    "that there is memory for. Let some of them go, or load the model with a smaller expert cache."
                )

    def _tokens_held(self) -> int:
        return sum(map(len, self._caches))

    def next_chunk(self, cache: Cache, remaining: int, may_borrow: bool) -> int:
        """How many of a prompt's `remaining` tokens to compute at once."""
        held = sum(each.nbytes for each in self._caches)
        if may_borrow:
            self.network.experts.lend_for_prefill(len(cache), held, remaining)
        return self.plan.next_chunk(len(cache), held)

    def feed(self, tokens: Sequence[int], cache: Cache, logits: bool, stop_on: Events) -> mx.array:
        """Compute at most a chunk of a prompt. If that fails or is interrupted, the cache is as it was."""
        self.make_room([cache], len(tokens))
        self.network.separate(cache)
        with _guarding([cache], marks=True):
            output = self.network.run(mx.array(list(tokens)), cache.layers, logits, stop_on)
            if len(tokens) > CHUNK:
                cache.trim_windows()
            self.network.submit_prefill(len(tokens), cache.layers)
            # Evaluating only the caches spares the head, and the last layer's experts.
            result = output.logits.astype(mx.float32) if logits else mx.array([])
            mx.eval(result, output.routing.experts, cache.arrays())
        self.grew(cache, tokens)
        self.account(output.routing)
        mx.clear_cache()
        return result

    @contextmanager
    def stepping(self, tokens: mx.array, caches: Sequence[Cache], stop_on: Events) -> Iterator[Output]:
        """A decode step, with a token for each cache. The caller evaluates it, and then tells `grew` the tokens."""
        self.make_room(caches, 1)
        # A mark makes the next write copy a sliding window, which is too dear for every decoded token.
        marks = not (caches[0].needs_snapshots or (len(caches) > 1 and self.network.pads))
        if len(caches) == 1:
            self.network.separate(caches[0])
        with _guarding(caches, marks):
            yield self.network.step(tokens, caches, stop_on)

    def step(self, tokens: Sequence[int], caches: Sequence[Cache], stop_on: Events) -> mx.array:
        with self.stepping(mx.array(list(tokens)), caches, stop_on) as output:
            result = output.logits.astype(mx.float32)
            if self.network.backend.is_lazy:
                self.network.submit_step((result, output.routing.experts), caches)
            mx.eval(result, output.routing.experts, self.network.arrays_of(caches))
        for cache, token in zip(caches, tokens, strict=True):
            self.grew(cache, [token])
        self.account(output.routing)
        return result

    def grew(self, cache: Cache, tokens: Sequence[int]) -> None:
        cache.tokens += tokens
        cache.nbytes = self.network.bytes_of(cache)

    def account(self, routing: Routing) -> None:
        """Bring the figures up to date with a pass that has been evaluated."""
        self.network.experts.after_pass(routing)
        self.network.experts.kv_bytes = sum(cache.nbytes for cache in self._caches)

    def extend(self, tokens: Sequence[int], cache: Cache, logits: bool, stop_on: Events) -> mx.array:
        if logits and len(tokens) == 1:
            return self.step(tokens, [cache], stop_on)
        self.make_room([cache], len(tokens))
        chunks, done = [], 0
        while done < len(tokens):
            size = self.next_chunk(cache, len(tokens) - done, may_borrow=not logits)
            size = min(size, CHUNK) if logits else size  # the plan leaves no room for more logits
            chunks.append(self.feed(tokens[done : done + size], cache, logits, stop_on))
            done += size
        if cache.needs_snapshots and not logits:
            self.network.separate(cache)
            cache.snapshot()
        if len(chunks) == 1:
            return chunks[0]
        result = mx.concatenate(chunks) if chunks else mx.zeros((0, self.network.vocabulary))
        mx.eval(result)
        return result

    def rewind(self, cache: Cache, length: int) -> None:
        self.check(cache)
        self.network.separate(cache)
        if length > len(cache):
            raise OptionError(f"The cache holds {len(cache):,} tokens, so it cannot be rewound to {length:,}.")
        if (nearest := cache.reachable(length)) != length:
            raise OptionError(
                f"This model's sliding or recurrent layers no longer have their state after {length:,} tokens. "
                f"Rewind to {nearest:,} instead, and prefill the rest again."
            )
        cache.shorten(length)

    def close(self) -> None:
        self.prefixes.caches, self.network.experts.kv_bytes = [], 0
        self.network.close()


@contextmanager
def _guarding(caches: Sequence[Cache], marks: bool) -> Iterator[None]:
    saved = [cache.mark() if marks else None for cache in caches]
    try:
        yield
    except BaseException:
        for cache, mark in zip(caches, saved, strict=True):
            if mark is None:
                cache.is_intact = False
            else:
                cache.return_to(mark)
        raise
