"""Experts that are read into a bounded pool as the router asks for them."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import mlx.core as mx
import numpy as np

from mlxmoe import machine
from mlxmoe.experts.activity import Activity, Routing, by_token
from mlxmoe.experts.build_ahead import BuildAhead
from mlxmoe.experts.cache import NONE, ExpertCache
from mlxmoe.experts.keep_awake import KeepAwake
from mlxmoe.experts.mapped import Predict
from mlxmoe.experts.policy import ExpertId, Usage
from mlxmoe.experts.pool import Pool
from mlxmoe.experts.prediction import Guess, likely_experts
from mlxmoe.experts.prefetch import Prefetcher
from mlxmoe.experts.read_requests import Load, Priority
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.interface import Backend, ExpertKernel, ForwardContext, Weights
from mlxmoe.kernels.mlx_backend import SORT_FROM
from mlxmoe.options import LoadOptions

# A layer has only so many reads under way. A prefill, which wants nearly every expert, then keeps using the same few
# slots, rather than flush the experts that decoding needs.
WINDOW_SHARE = 1 / 16  # of the pool
WINDOW_BYTES = 256 << 20
LEAST_WINDOW = 16  # experts; enough for any one token


class StreamedStore:
    def __init__(
        self,
        cache: ExpertCache,
        usage: Usage,
        activity: Activity,
        options: LoadOptions,
        context: ForwardContext,
        backend: Backend,
    ) -> None:
        self.cache = cache
        self._usage = usage
        self._activity = activity
        self._context = context
        self._queues_work = backend.queues_work
        self._prefetcher = Prefetcher()
        self._awake = KeepAwake()
        self._windows: list[int] = []  # by layer: the most reads that it has under way
        self._fills_up = False
        self._guesses: dict[int, list[Load]] = {}  # by layer
        self._pending: list[mx.array] = []  # results whose graphs may still read slots
        self._ahead = BuildAhead(cache, self._fetch, self._pending)
        self.configure(options)

    def configure(self, options: LoadOptions) -> None:
        self._early_submit = options.early_submit
        self._prefetches = options.prefetch
        self._builds_ahead = options.build_ahead and self._queues_work
        self._keeps_awake = options.keep_awake and self._queues_work and machine.has_gpu()
        self._awake.stop()

    def resize(self, share: float) -> None:
        """Resize the pools to a share of their largest size. The kernels must then be made again."""
        self._finish_pending()
        self._guesses.clear()
        self.cache.resize(share)
        pools = self.cache.pools
        self._windows = [_window(pool, sum(each.slots for each in set(pools))) for pool in pools]
        # Layers stop reading back only once they are whole, so a GPU gains from filling a pool that has the room.
        self._fills_up = self._queues_work and self._prefetches and all(pool.holds_all for pool in pools)

    @property
    def reads_back(self) -> bool:
        return any(self.cache.absent)

    def weights(self, layer: int) -> Sequence[Weights]:
        return self.cache.pools[layer].projections

    def wants_prediction(self, layer: int) -> bool:
        """Whether `waves` would like to know what the layer after this one will choose."""
        is_partial = layer + 1 < self._usage.layers and self.cache.absent[layer + 1] > 0
        return self._prefetches and is_partial and self._prefetcher.is_worth_predicting()

    def waves(self, layer: int, chosen: HostArray, predicted: HostArray | None) -> Iterator[HostArray]:
        """The slot of each choice, [tokens, k], a few experts at a time: NONE stands for those of other waves.

        Each expert is read at most once, however many tokens want it and however small the pool is.
        `predicted` is the next layer's likely choices.
        """
        cache = self.cache
        window = self._windows[layer]
        slots = cache.slot_of[layer]
        here, coming, missing = self._take_in(layer, chosen)
        while here or coming or missing:
            self._context.check()
            if missing and len(coming) < window:
                if self._pending:
                    self._finish_pending()
                keep = _held(layer, here, coming)
                started = cache.start(layer, missing[: window - len(coming)], Priority.DEMANDED, layer, keep)
                coming += started
                del missing[: len(started)]
                if not (here or coming):
                    cache.free_a_slot(layer, self._context.check)
                    continue
            if predicted is not None and not missing:
                self._prefetch(layer, predicted, _held(layer, here, coming))
                predicted = None
            if coming and not (here and self._early_submit):
                # Half of a prefill's reads go on while the other half is multiplied.
                count = len(coming) if len(chosen) == 1 else max(1, window // 2)
                cache.wait(coming[:count], self._context.check)
                here += map(_arrived, coming[:count])
                del coming[:count]
            yield _slots_of(chosen, {expert: slots[expert] for expert in here})
            here = []

    def _fetch(self, layer: int, chosen: HostArray, predicted: HostArray | None) -> None:
        """Have all of a layer's chosen experts in slots at once. No graph may be reading any other slot."""
        cache = self.cache
        check = self._context.check
        here, coming, missing = self._take_in(layer, chosen)
        keep = _held(layer, here + missing, coming)
        check()
        while missing:
            started = cache.start(layer, missing, Priority.DEMANDED, layer, keep)
            coming += started
            del missing[: len(started)]
            if missing:
                cache.free_a_slot(layer, check)
        if predicted is not None:
            self._prefetch(layer, predicted, keep)
        if coming:
            cache.wait(coming, check)
            for load in coming:
                _arrived(load)

    def _take_in(self, layer: int, chosen: HostArray) -> tuple[list[int], list[Load], list[int]]:
        """Learn from a layer's choices. Returns its experts that are here, those on their way, and those missing."""
        cache = self.cache
        activity = self._activity
        self._usage.record(layer, chosen)
        cache.pools[layer].policy.was_used(layer)
        activity.fire(layer, chosen[-1])
        wanted = _distinct(chosen[0]) if len(chosen) == 1 else np.unique(chosen).tolist()
        self._prefetcher.score(layer, wanted)
        guessed = {load.expert for load in self._guesses.get(layer, ())}
        coming = self._sort_out_guesses(layer, wanted)
        slots = cache.slot_of[layer]
        here = [expert for expert in wanted if slots[expert] != NONE]
        missing = [expert for expert in wanted if slots[expert] == NONE and expert not in cache.loads[layer]]
        missing.sort()  # so that neighbours in the file can share a read
        activity.hits += len(wanted) - len(missing)
        activity.misses += len(missing)
        activity.resident_hits += len(here) - len(guessed.intersection(here))
        if self._keeps_awake and self._context.is_decoding:
            self._awake.touch()
        return here, coming, missing

    def _sort_out_guesses(self, layer: int, wanted: list[int]) -> list[Load]:
        """Call off the layer's wrong guesses, and return the loads under way that it wants."""
        cache = self.cache
        guesses = self._guesses.pop(layer, None)
        if guesses:
            wrong = [load for load in guesses if load.expert not in wanted]
            cache.reader.drop(wrong)
            wasted = sum([load.has_begun for load in wrong])
            self._activity.prefetches += len(guesses) - len(wrong) + wasted
            self._activity.wasted_prefetches += wasted
        cache.settle()
        loads = cache.loads[layer]
        if not loads:
            return []
        # One that was called off must give up its slot before it can be started again.
        cache.wait([loads[e] for e in wanted if e in loads and loads[e].is_dropped], self._context.check)
        coming = [loads[expert] for expert in wanted if expert in loads]
        cache.reader.demand(coming)
        return coming

    def _finish_pending(self) -> None:
        """Wait for whatever reads the slots, as nothing else orders our writes against the GPU."""
        mx.eval(self._pending)
        self._pending.clear()

    def _prefetch(self, now: int, predicted: HostArray, keep: set[ExpertId]) -> None:
        """Start reading the likely experts of the layer after `now`. Graphs may be reading only those in `keep`."""
        layer = now + 1
        slots = self.cache.slot_of[layer]
        loads = self.cache.loads[layer]
        likely = _distinct(predicted[0]) if len(predicted) == 1 else _commonest_first(predicted)
        experts = [expert for expert in likely if slots[expert] == NONE and expert not in loads]
        if len(predicted) == 1:  # many tokens together are seldom wrong about an expert
            experts = self._prefetcher.choose(layer, likely, experts)
        if experts:
            keep.update([(layer, expert) for expert in likely])
            experts = experts[: self._windows[layer]]
            self._guesses[layer] = self.cache.start(layer, experts, Priority.PREDICTED, now, keep)

    def decode_step(self, build: Callable[[], mx.array]) -> mx.array:
        """The logits from `build`, whose calls of `run` need not wait for the GPU."""
        if self._builds_ahead and self._ahead.is_usable:
            return self._ahead.step(build)
        return build()

    def run(self, layer: int, kernel: ExpertKernel, x: mx.array, experts: mx.array, predict: Predict) -> mx.array:
        absent = self.cache.absent
        may_skip_wait = self._queues_work and not self._gains_from_reading_back(experts)
        guess = None if may_skip_wait and not absent[layer] else predict()
        self._ahead.settle(experts, guess)  # which may evict this layer's experts, so it comes first
        if may_skip_wait and not absent[layer]:
            return self._run_whole(layer, kernel, x, experts)
        if self._ahead.is_building and self._fits_at_once(layer, experts):
            return self._ahead.open(layer, kernel, x, experts, guess)
        return self._run_in_waves(layer, kernel, x, experts, guess)

    def _gains_from_reading_back(self, experts: mx.array) -> bool:
        """Whether these choices are of a prefill that reaches a faster kernel if the host knows its slots."""
        return not self._context.is_decoding and (self._context.must_repeat or experts.size >= SORT_FROM)

    def _fits_at_once(self, layer: int, experts: mx.array) -> bool:
        """Whether the pool can hold all of these choices together, whichever they are, and not be flushed by them."""
        most_wanted = min(experts.size, len(self.cache.slot_of[layer]))
        return most_wanted <= max(self._windows[layer], self.cache.pools[layer].slots // 2)

    def _run_whole(self, layer: int, kernel: ExpertKernel, x: mx.array, experts: mx.array) -> mx.array:
        """Run a layer that has all of its experts in memory. Nothing can be missing, so nothing is read back."""
        self._activity.defer(layer, experts)
        result = kernel(x, experts, mx.array(self.cache.slot_of[layer], mx.uint32)[experts])
        if not self.cache.pools[layer].holds_all:  # or none of its slots is ever refilled
            self._pending.append(result)
        return result

    def _run_in_waves(
        self, layer: int, kernel: ExpertKernel, x: mx.array, experts: mx.array, guess: Guess | None
    ) -> mx.array:
        """Wait for the layer's choices, and then multiply its experts as they arrive."""
        mx.eval(experts, guess, self._pending)  # the layer's one wait
        self._pending.clear()
        chosen = by_token(experts)
        results = []
        places = []
        for slots in self.waves(layer, chosen, likely_experts(guess)):
            rows = np.flatnonzero(slots != NONE)
            if len(rows) == chosen.size:
                return self._submitted(kernel(x, experts, slots))
            inputs = x.reshape(-1, x.shape[-1])[mx.array(rows // experts.shape[-1])]
            which = mx.array(chosen.reshape(-1, 1)[rows])
            results.append(self._submitted(kernel(inputs, which, slots.reshape(-1)[rows])))
            places.append(rows)
        order = np.argsort(np.concatenate(places))
        return mx.concatenate(results)[mx.array(order)].reshape(*experts.shape, -1)

    def _submitted(self, result: mx.array) -> mx.array:
        if self._queues_work:
            self._pending.append(result)
            if self._early_submit:
                mx.async_eval(result)
        return result

    def count(self, routing: Routing) -> None:
        """Take in a pass that has been evaluated."""
        for layers, chosen in routing.stacked():
            self._activity.count(layers, chosen)
            self._usage.record_layers(layers, chosen)
        for layer in routing.layers:
            self.cache.pools[layer].policy.was_used(layer)
        if self._fills_up:
            self._fills_up = False
            self.cache.warm(also_unused=True)
        self.cache.settle()

    def warm(self) -> None:
        if self._prefetches:
            self.cache.warm(also_unused=False)

    def close(self) -> None:
        self._awake.close()
        self.cache.close()
        self._pending.clear()
        self._guesses.clear()


def _window(pool: Pool, all_slots: int) -> int:
    """How many reads a layer of this pool may have under way."""
    share = pool.slots if pool.holds_all else min(int(all_slots * WINDOW_SHARE), pool.slots // 2)
    return min(pool.slots, max(LEAST_WINDOW, min(share, WINDOW_BYTES // pool.expert_size)))


def _held(layer: int, here: list[int], coming: list[Load]) -> set[ExpertId]:
    return {(layer, expert) for expert in here + [load.expert for load in coming]}


def _arrived(load: Load) -> int:
    """The expert of a finished load. Raises the error of its read, if that failed."""
    if load.error:
        raise load.error
    return load.expert


def _slots_of(chosen: HostArray, slots: Mapping[int, int]) -> HostArray:
    if len(chosen) == 1:
        return np.array([[slots.get(expert, NONE) for expert in chosen[0].tolist()]], np.int32)
    table = np.full(chosen.max() + 1, NONE, np.int32)
    table[list(slots)] = list(slots.values())
    return table[chosen]


def _distinct(experts: HostArray) -> list[int]:
    """A token's experts, each once and in order. Some families name one expert several times for a token."""
    return list(dict.fromkeys(experts.tolist()))


def _commonest_first(predicted: HostArray) -> list[int]:
    experts, counts = np.unique(predicted, return_counts=True)
    return experts[np.argsort(-counts, kind="stable")].tolist()  # type: ignore[no-any-return]
