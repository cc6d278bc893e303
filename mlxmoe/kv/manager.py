"""Owns a model's key/value caches, and shares memory between them, the prefixes and the experts.

It belongs to the engine's thread. docs/memory.md has the rules.
"""

import math
import time
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

from mlxmoe.errors import ContextError, OptionError
from mlxmoe.experts.manager import ExpertManager
from mlxmoe.kv.cache import GROWTH_STEP, SNAPSHOTS, Cache
from mlxmoe.kv.disk import DiskCache
from mlxmoe.kv.keys import BLOCK, USUAL_TREE, Tree, keys_of
from mlxmoe.kv.prefix_cache import FREE_TOKENS
from mlxmoe.kv.reuse import PrefixStore
from mlxmoe.kv.snapshots import INTERVAL, LIKELY, WITHIN, SnapshotRecorder, has_small_checkpoints, plan_checkpoints
from mlxmoe.memory import chunks
from mlxmoe.memory.chunks import CHUNK
from mlxmoe.memory.plan import Plan
from mlxmoe.memory.pressure import Pressure
from mlxmoe.options import LoadOptions
from mlxmoe.tokens import common_length

# A long prefix keeps the experts' memory through this many short requests; or, if it is on disk, while idle this long.
PATIENCE, IDLE_FOR = 1, 60.0
ROOM_TO_GROW = 1.25  # what the experts leave the caches when they take back only a part
OWN_LIMIT = "its max_tokens"


class KVCacheManager:
    def __init__(
        self, make_layers: Callable[[], list[Any]], experts: ExpertManager, options: LoadOptions, disk: DiskCache | None
    ) -> None:
        self._make_layers, self._experts, sample = make_layers, experts, Cache(make_layers(), None)
        self.prefixes = PrefixStore(bool(sample.stateful), disk, options.conversations)
        self._has_small_checkpoints = has_small_checkpoints(sample)
        self._keeps_replies = options.routers is None  # sparsity alters decoding, and not prefill
        self._caches: weakref.WeakSet[Cache] = weakref.WeakSet()  # a user frees one by dropping it
        self._reserved = 0  # tokens that the scheduler's sequences are going to need
        self._most_held = 0  # bytes that the open caches have ever taken
        self._rest = experts.resting_plan()
        self._pressure = Pressure(experts.at_load.available, 0, self._rest.room)
        self._most_prefix_bytes = self._pressure.wanted  # less while the system is short of memory
        self._used_at, self._short_requests = time.monotonic(), 0  # in a row, that did not need a trade's memory
        self.nbytes = self.prefix_bytes = 0  # after the last change; any thread may read them
        experts.before_change = self._fit_prefixes_to

    def new(self, max_tokens: int | None = None, tree: Tree = USUAL_TREE) -> Cache:
        cache = Cache(self._make_layers(), max_tokens, tree)
        self._caches.add(cache)
        return cache

    def allocate(self, tokens: Sequence[int], settled: int, controls: Collection[int], tree: Tree) -> tuple[Cache, int]:
        """A cache with as much as is kept of all but the last token, and how many of those came from disk."""
        prefixes, wanted = self.prefixes, tokens[:-1]
        for other in list(self._caches):
            if other.tree == tree:
                self._share(other, wanted)
        match = prefixes.match(wanted, tree)
        prefixes.use(match)
        # The prefix's own memory counts once, as it can move into the cache.
        own = self._plan.in_tokens(
            sum(each.blob.nbytes for key in match.keys if (each := prefixes.memory.entries.get(key)))
        )
        size = _in_steps(len(tokens))
        needed = max(self._reserved, self._tokens_taken() + size)
        is_short = match.length <= self._rest.free_tokens and self._could_give_back(needed)
        self._short_requests = self._short_requests + 1 if is_short else 0
        if self._short_requests > (0 if prefixes.is_all_on_disk() else PATIENCE):
            self._give_back(needed)
        self._trade_for(needed, moving=own)
        self._shrink(self._prefix_room(self._plan, max(0, size - own)))
        found, from_disk = prefixes.fetch(wanted, tree)
        cache = self.new(tree=tree)
        cache.matched = found.shared
        if found.length:
            may_copy = prefixes.memory.nbytes <= self._prefix_room(self._plan, size)
            prefixes.restore(found, tokens, cache, may_copy)
        cache.prefill_end = len(wanted)
        cache.settled = settled
        # A later prompt would prefill the reply's tokens, which rounds differently from decoding them.
        cache.keep_until = math.inf if self._keeps_replies and not tree.must_repeat else len(wanted)
        if cache.stateful:
            likely = {min(settled, len(wanted)), len(wanted), *[match.shared] * (match.shared >= FREE_TOKENS)}
            if tree.must_repeat:
                likely = {at - at % BLOCK for at in likely} | {len(wanted)}
            cache.planned = plan_checkpoints(tokens, len(cache), () if tree.must_repeat else controls, likely)
        self._count()
        return cache, from_disk

    def _share(self, running: Cache, tokens: Sequence[int]) -> None:
        """Keep now what a running sequence has computed of these tokens, if there is room."""
        length = int(min(running.keep_until, common_length(running.tokens, tokens))) if running.is_intact else 0
        length = running.resumable(length)
        if length < FREE_TOKENS:
            return
        is_new = length >= self.prefixes.match(tokens, running.tree, may_read=False).shared + FREE_TOKENS
        if is_new and (room := self._prefix_room(self._plan, length)) >= 0:
            self.prefixes.memory.shrink(room)
            self.prefixes.add_blocks(running, length, is_last_use=False)

    def keep(self, cache: Cache) -> None:
        """For later prompts that begin the same way. The cache is no use afterwards."""
        self._caches.discard(cache)
        if cache.is_intact and (length := int(min(len(cache), cache.keep_until))):
            if cache.stateful and length == len(cache):
                self.prefixes.add_checkpoint(
                    cache, length, LIKELY, partial(SnapshotRecorder(cache, 0, (), ()).take, length)
                )
            self.prefixes.add_blocks(cache, length, is_last_use=True)
            self._shrink(self._prefix_room(self._plan))
        self._used_at = time.monotonic()
        self._count()

    def clear(self) -> None:
        """Forget the prefixes in memory."""
        self.prefixes.clear()
        self._count()

    def copy(self, cache: Cache) -> Cache:
        self._check(cache)
        if self.size_of(cache) > self.room():
            raise ContextError(
                f"There is memory for {self._plan.kv_tokens:,} tokens of context in all, which leaves none for "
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
        return max(len(cache), self._plan.in_tokens(cache.nbytes))

    def room(self) -> int:
        """The tokens that there is memory for, once prefixes and experts have given way."""
        return self._plan.kv_tokens - self._tokens_taken()

    def _tokens_taken(self) -> int:
        return sum(map(self.size_of, self._caches))

    def reserve(self, tokens: int) -> None:
        """Sequences are going to need this many beyond what they have, so that one trade does for a whole prompt."""
        self._reserved = self._tokens_taken() + tokens if tokens else 0

    def tokens_held(self) -> int:
        return sum(map(len, self._caches))

    def bytes_held(self) -> int:
        return sum([cache.nbytes for cache in self._caches])

    def make_room(self, caches: Sequence[Cache], counts: Sequence[int]) -> None:
        """For so many more tokens in each."""
        self._follow_other_models()
        plan = self._plan
        for cache, count in zip(caches, counts, strict=True):
            self._check(cache)
            limit = min(cache.limit or plan.context, plan.context)
            if len(cache) + count > limit:
                reason, remedy = (
                    (plan.context_reason, plan.context_remedy) if limit == plan.context else (OWN_LIMIT, "")
                )
                raise ContextError(
                    f"{len(cache) + count:,} tokens do not fit in this cache's context of {limit:,}, "
                    f"which is set by {reason}. Use fewer tokens{remedy}."
                )
        if self.tokens_held() + sum(counts) > plan.kv_tokens:
            raise ContextError(
                f"The open key/value caches would hold more than the {plan.kv_tokens:,} tokens of context "
                "that there is memory for. Let some of them go, or load the model with a smaller expert cache."
            )
        beyond = plan.in_tokens(plan.needs.checkpoint)
        growth = [_in_steps(len(c) + count) + beyond - self.size_of(c) for c, count in zip(caches, counts, strict=True)]
        needed = max(self._reserved, self._tokens_taken() + sum(max(0, each) for each in growth))
        if max(counts) > 1:
            self._give_back(needed + plan.in_tokens(self.prefix_bytes))
        self._trade_for(needed)

    def _trade_for(self, tokens: int, moving: int = 0) -> None:
        """Prefixes go first, and then the experts give way."""
        plan = self._plan
        if tokens > plan.free_tokens < plan.kv_tokens:
            self._shrink(max(moving * plan.needs.kv_per_token, self._prefix_room(plan, tokens - self._tokens_taken())))
            self._experts.trade(tokens)

    def _could_give_back(self, tokens: int) -> bool:
        return self._rest.traded(self._with_room_to_grow(tokens)).kv_bytes < self._plan.kv_bytes

    def _with_room_to_grow(self, tokens: int) -> int:
        return tokens if tokens <= self._rest.free_tokens else int(tokens * ROOM_TO_GROW) + GROWTH_STEP

    def _give_back(self, tokens: int) -> None:
        """The experts take back what this many tokens do not need. Prefixes that no longer fit are evicted."""
        if self._could_give_back(tokens):
            self._experts.trade(self._with_room_to_grow(tokens))

    def _follow_other_models(self) -> None:
        if (rest := self._experts.resting_plan()) is not self._rest and rest != self._rest:
            self._rest = rest
            self._experts.trade(max(self._reserved, self._tokens_taken()))

    def when_idle(self) -> None:
        self._follow_other_models()
        self._heed_pressure()
        may_go = time.monotonic() - self._used_at > IDLE_FOR and self.prefixes.is_all_on_disk()
        self._give_back(self._tokens_taken() + (0 if may_go else self._plan.in_tokens(self.prefix_bytes)))
        self._count()

    @property
    def _plan(self) -> Plan:
        return self._experts.plan

    def _prefix_room(self, plan: Plan, tokens: int = 0) -> int:
        """The bytes that prefixes may take, if the open caches grow by this many tokens."""
        needs, growth = plan.needs, tokens + GROWTH_STEP * len(self._caches)
        states = (1 + SNAPSHOTS) * needs.checkpoint  # the plan has these among its room to work
        # What the plan would rather leave to the system is theirs only once a conversation has needed it.
        size = min(plan.kv_bytes, max(plan.kv_bytes - plan.spared_bytes, int(self._most_held * ROOM_TO_GROW)))
        return min(self._most_prefix_bytes, size + states - self.bytes_held() - growth * needs.kv_per_token)

    def _shrink(self, room: int) -> None:
        running = [cache for cache in list(self._caches) if cache.keep_until]
        held = chain.from_iterable(keys_of(cache.tokens, cache.tree) for cache in running)
        self.prefixes.memory.shrink(max(0, room), held=held)

    def _fit_prefixes_to(self, plan: Plan) -> None:
        if plan.kv_bytes < self._plan.kv_bytes:
            self._shrink(self._prefix_room(plan))

    def _heed_pressure(self) -> None:
        size = min(self._most_prefix_bytes, self.prefixes.memory.nbytes)
        has_choice = size or self._most_prefix_bytes < self._pressure.wanted
        if has_choice and (better := self._pressure.better_size(size)) != size:
            self._most_prefix_bytes = better
            self._shrink(better)

    def _count(self) -> None:
        self.prefix_bytes = self.prefixes.memory.nbytes
        self.nbytes = self._experts.held_bytes = self.bytes_held() + self.prefix_bytes
        self._most_held = max(self._most_held, self.nbytes - self.prefix_bytes)

    @contextmanager
    def writing(self, caches: Sequence[Cache], tokens: Sequence[Any], is_decoding: bool) -> Iterator[None]:
        """Around a pass that adds these tokens. If it fails, each cache is as it was, or else is never used again."""
        counts = list(map(len, tokens))
        self.make_room(caches, counts)
        self._heed_pressure()
        total, longest = sum(counts), max(map(len, caches)) + max(counts)
        in_pieces = all(cache.must_repeat for cache in caches)
        room = self._prefix_room(self._plan, total) - chunks.pass_bytes(self._plan, total, longest, in_pieces)
        self._shrink(room)
        recordings = self._recordings(caches, counts, room)
        # A mark makes the next write copy a sliding window, which is too dear for every decoded token.
        marks = [None if is_decoding and cache.stateful else cache.mark() for cache in caches]
        started = time.perf_counter()
        try:
            with ExitStack() as stack:
                for recording, _ in recordings.values():
                    stack.enter_context(recording.during_pass())
                yield
            for cache, added in zip(caches, tokens, strict=True):
                cache.tokens += added if isinstance(added, list) else added.tolist()
        except BaseException:
            for cache, mark in zip(caches, marks, strict=True):
                if mark is None:
                    cache.is_intact = False
                else:
                    cache.return_to(mark)
            raise
        self.prefixes.note_speed(0 if is_decoding else total, time.perf_counter() - started)
        for cache, (recording, wanted) in recordings.items():
            for at, likelihood in wanted.items():
                self.prefixes.add_checkpoint(cache, at, likelihood, partial(recording.take, at))
        for cache, count in zip(caches, counts, strict=True):
            if count > CHUNK:
                cache.trim_windows()
            cache.nbytes = cache.measure()
        self._count()

    def _recordings(
        self, caches: Sequence[Cache], counts: Sequence[int], room: int
    ) -> dict[Cache, tuple[SnapshotRecorder, dict[int, float]]]:
        """For the caches that pass a checkpoint: those that there is room for, with their likelihoods."""
        recordings, memory = {}, self.prefixes.memory
        for cache, count in zip(caches, counts, strict=True):
            if not cache.stateful or not (due := self._due(cache, len(cache) + count)):
                continue
            whole = cache.nbytes + count * self._plan.needs.kv_per_token // (1 + SNAPSHOTS)
            size = max(1, self._plan.needs.checkpoint if self._has_small_checkpoints else whole)
            needed = [at for at in due if due[at] >= LIKELY]
            self._shrink(room := room - size * len(needed))
            # The others take the place only of entries that are worth as little, and are spread evenly.
            others = [at for at in due if at not in needed]
            memory.shrink(max(room // 2, room - size * len(others)), below=4 * INTERVAL * WITHIN / size)
            fit = max(0, min(len(others), (room - memory.nbytes) // size))
            others = [others[number * len(others) // fit] for number in range(fit)]
            room -= size * fit
            wanted = {at: due[at] for at in sorted(needed + others)}
            recordings[cache] = SnapshotRecorder(cache, count, list(due), wanted), wanted
        return recordings

    def _due(self, cache: Cache, end: int) -> dict[int, float]:
        due = {at: likelihood for at, likelihood in cache.planned.items() if len(cache) < at <= end}
        for at in due:
            del cache.planned[at]
        if not (due or cache.planned) and end % INTERVAL == 0 and end <= cache.keep_until:  # within a reply
            return {end: WITHIN}
        if self._has_small_checkpoints or not due:
            return due
        return {end: WITHIN} | {at: likelihood for at, likelihood in due.items() if likelihood >= LIKELY}

    def _check(self, cache: Cache) -> None:
        if not isinstance(cache, Cache) or cache not in self._caches:
            raise OptionError(f"The cache must come from this model's new_cache(), unlike {cache!r:.40}.")
        if not cache.is_intact:
            raise OptionError("This cache was left half-written by an earlier error. Make another with new_cache().")

    def close(self) -> None:
        self.prefixes.close()
        self.nbytes = self.prefix_bytes = 0


def _in_steps(tokens: int) -> int:
    """The room that a cache takes for so many."""
    return tokens + -tokens % GROWTH_STEP
