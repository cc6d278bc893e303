"""Passes one token through a twin of the model, whose matrices, experts and caches are stand-ins."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache, make_prompt_cache

from mlxmoe.architectures.tree import find, put
from mlxmoe.decoders.expert_layer import ExpertLayer
from mlxmoe.decoders.interface import Inputs, Positions
from mlxmoe.decoders.recorded import attention, recurrence
from mlxmoe.decoders.recorded.attention import Attention, RecordedCache
from mlxmoe.decoders.recorded.layers import stand_in_for
from mlxmoe.decoders.recorded.places import StatePlace
from mlxmoe.decoders.recorded.recurrence import Advanced, Recurrence, State
from mlxmoe.decoders.taps import Ends, TappedCall, Taps
from mlxmoe.experts.prediction import Predictor
from mlxmoe.kernels.recording.layout import BufferLayout
from mlxmoe.kernels.recording.steps import Buffer, Steps, Unrecordable, Value, fresh
from mlxmoe.kernels.recording.tape import Tape
from mlxmoe.kv.cache import leaves
from mlxmoe.patches import ATTENTION, Redirection, override
from mlxmoe.sparsity.estimates import Estimate, estimate_for
from mlxmoe.sparsity.plan import SparsityPlan

REDIRECTED = {ATTENTION, "contiguous", "gated_delta_update", "gated_delta_ops", "ssm_update", "recurrent_gla"}


@dataclass(frozen=True)
class RunExperts:
    """A pause whose buffers are x, the chosen experts, perhaps the next layer's likely ones, and y."""

    layer: int
    predicts_from: int | None  # the steps from here on are needed only for that


@dataclass(frozen=True)
class ChooseHeads:
    """A pause whose buffers are the input of this layer's attention, and for each group whether it is kept."""

    layer: int


@dataclass(frozen=True)
class RunMlp:
    """A pause whose buffers are x, the input of this layer's attention, from which neurons are chosen, and y."""

    layer: int


@dataclass(frozen=True)
class Recording:
    steps: Steps
    layout: BufferLayout
    token: Buffer
    position: Buffer
    logits: Buffer
    windows: Sequence[int | None]  # for each cached array, how many tokens it must keep, if not all
    # These are there only if the model's `ends` were given. Each `_end` is the number of steps that give the buffer.
    embedded: Buffer | None = None  # the token table's rows, which a pass may replace
    embedded_end: int = 0
    hidden: Buffer | None = None  # the output matrix's input
    hidden_end: int = 0
    rope_positions: Buffer | None = None  # one for each axis, if it was recorded with an `axis_of_pair`

    @property
    def cache_end(self) -> int:
        """The steps from here on only work out logits."""
        writing = [n for n, step in enumerate(self.steps.steps) if step.kind in ("append", "convolve", "recur")]
        return max(writing, default=-1) + 1


def record(
    model: nn.Module,
    expert_paths: Sequence[str],
    kv_bits: int | None,
    sparsity: SparsityPlan | None = None,
    is_skeleton: bool = False,
    ends: Ends | None = None,
    axis_of_pair: tuple[int, ...] | None = None,
) -> Recording:
    """Raises `Unrecordable` if the family needs more than a program can do. A skeleton shows that, and the sizes."""
    return _Recorder(model, expert_paths, kv_bits or 0, sparsity, is_skeleton).record(ends, axis_of_pair)


class Sizes(NamedTuple):
    """In floats."""

    per_token: int  # of a pass, apart from logits
    state: int  # of a sequence's convolutions and recurrent layers


def recorded_sizes(skeleton: nn.Module, expert_paths: Sequence[str]) -> Sizes:
    recording = record(skeleton, expert_paths, None, is_skeleton=True)
    pauses = [number + 1 for number, step in enumerate(recording.steps.steps) if step.kind == "pause"]
    return Sizes(recording.layout.width(max([recording.cache_end, *pauses])), recording.steps.state_size)


class _Recorder:
    def __init__(
        self,
        model: nn.Module,
        expert_paths: Sequence[str],
        kv_bits: int,
        sparsity: SparsityPlan | None,
        is_skeleton: bool,
    ) -> None:
        self._tape, self._kv_bits, self._predictor = Tape(), kv_bits, Predictor()
        self._effects: list[Callable[[], object]] = []  # what must happen, and in this order, even without logits
        self._attention = Attention(self._tape, self._effects)
        self._to_fill: list[tuple[Estimate, mx.array]] = []  # for the coming attention, with the groups that it keeps
        self._token, self._position = fresh((1, 1)), fresh(())
        self._caches: list[RecordedCache] = []
        self._states: list[tuple[State, int]] = []  # each with what the model left in its place
        self._make_caches = partial(make_prompt_cache, model)
        self._model = twin = self._redirection().twin(model)
        for number, path in enumerate(expert_paths):
            put(twin, path, ExpertLayer(find(twin, path), partial(self._run_experts, number)))
        self._swap_layers(model, twin, is_skeleton)
        if not is_skeleton:
            self._predictor.learn(twin, expert_paths)
        if sparsity:
            for number in sparsity.sparse_attentions:
                estimate = estimate_for(sparsity.routers, number)
                self._choose_heads_before(twin.layers[number].self_attn, number, sparsity.layout.groups, estimate)
            for number in sparsity.sparse_mlps:
                twin.layers[number].feed_forward = partial(self._run_mlp, number)

    def _redirection(self) -> Redirection:
        fast = SimpleNamespace(**vars(mx.fast) | {ATTENTION: lambda *given, **named: self._attend(*given, **named)})
        stand_ins = Recurrence(self._tape).stand_ins()
        stand_ins[id(mx)] = SimpleNamespace(**vars(mx) | {"fast": fast, "contiguous": lambda x: x})
        return Redirection(stand_ins, lambda f: not REDIRECTED.isdisjoint(f.__code__.co_names), follows_calls=True)

    def _swap_layers(self, original: Any, twin: Any, is_skeleton: bool) -> None:
        def settled(node: Any) -> Any:
            """A placeholder's graph of random numbers would be recorded too."""
            if is_skeleton and isinstance(node, mx.array):
                return mx.broadcast_to(mx.array(1, node.dtype), node.shape)
            mx.eval(node)
            return node

        for key in list(twin) if isinstance(twin, Mapping) else range(len(twin)):
            child = original[key]
            if isinstance(child, nn.Module) and (stand_in := stand_in_for(self._tape, child)) is not None:
                twin[key] = stand_in
                self._swap_layers(stand_in, stand_in, is_skeleton)
            elif isinstance(child, nn.Module | list):
                self._swap_layers(child, twin[key], is_skeleton)
            else:
                twin[key] = tree_map(settled, child)

    def record(self, ends: Ends | None, axis_of_pair: tuple[int, ...] | None) -> Recording:
        tape, steps = self._tape, self._tape.steps
        rope_positions = None if axis_of_pair is None else fresh((max(axis_of_pair, default=0) + 1, 1))
        kept_ends: list[int] = []

        def trace() -> None:
            inputs = Inputs()
            if rope_positions:
                values = tape.promise(rope_positions.shape, lambda: rope_positions, mx.int32)
                inputs = Inputs(positions=Positions(values, axis_of_pair or ()))
            call = TappedCall(self._model, inputs)
            self._trace(call)
            if call.embedded is not None and call.hidden is not None:
                kept_ends.extend([tape.keep(call.embedded), tape.keep(call.hidden)])

        with Taps(self._model, ends).attached() if ends else nullcontext():
            tape.record(trace)
        if not all(cache.arrays for cache in self._caches if cache.keys_and_values):
            raise Unrecordable(attention.OWN_WAY)
        embedded = steps.whole(tape.value(kept_ends[0])) if kept_ends else None
        embedded_end = len(steps.steps)
        for effect in self._effects:
            effect()
        hidden = steps.whole(tape.value(kept_ends[1])) if kept_ends else None
        hidden_end = len(steps.steps)
        token, position, logits = map(steps.whole, (self._token, self._position, tape.value(self._logits)))
        if any(tape.anything(after) != Advanced(state) or state.uses != 1 for state, after in self._states):
            raise Unrecordable(recurrence.OWN_WAY)
        rope = rope_positions.buffer if rope_positions else None
        layout = BufferLayout(steps.steps, [token, position, *filter(None, [rope])], [logits, *filter(None, [hidden])])
        windows = self._attention.windows
        return Recording(
            steps, layout, token, position, logits, windows, embedded, embedded_end, hidden, hidden_end, rope
        )

    def _trace(self, model: TappedCall) -> None:
        tape, caches = self._tape, self._make_caches()
        token, position = (tape.promise(x.shape, partial(Value, *x), mx.int32) for x in (self._token, self._position))
        self._leaf_numbers = {id(leaf): number for number, leaf in enumerate(leaves(caches))}
        holders = _holders_in(caches)
        if holders:  # a first pass shows the shapes of their states
            model(mx.array(token), cache=[self._stand_in(cache, position) for cache in caches])
            for each in (self._effects, self._caches, self._attention.windows, tape.steps.cached):
                each.clear()
        before = {}
        for holder in holders:
            if set(vars(holder)) != set(vars(ArraysCache(0))):
                raise Unrecordable(recurrence.OWN_WAY)
            for index, array in enumerate(holder.cache):
                if array is not None:
                    place = StatePlace(self._leaf_numbers[id(holder)], index)
                    before[holder, index] = state = State(tape.steps, array.shape, place)
                    holder[index] = tape.promise(array.shape, partial(lambda x: x, state))
        self._logits = tape.keep(model(token, cache=[self._stand_in(cache, position) for cache in caches]))
        self._states = [(state, tape.keep(holder[index])) for (holder, index), state in before.items()]

    def _stand_in(self, cache: Any, position: mx.array) -> Any:
        if cache is None or type(cache) is ArraysCache:
            return cache
        if type(cache) is CacheList:
            return CacheList(*[self._stand_in(each, position) for each in cache.caches])
        if type(cache) is not KVCache and (type(cache) is not RotatingKVCache or cache.keep):
            raise Unrecordable(f"it has a {type(cache).__name__}")
        window = getattr(cache, "max_size", None)
        self._caches.append(RecordedCache(position, window, self._kv_bits, self._leaf_numbers[id(cache)]))
        return self._caches[-1]

    def _run_experts(self, layer: int, x: mx.array, chosen: mx.array) -> mx.array:
        self._predictor.notice(chosen)
        tape, shape, likely = self._tape, (*chosen.shape, x.shape[-1]), self._predictor.after(layer, x)
        if x.size != x.shape[-1]:
            raise Unrecordable("it has several inputs for its experts")
        needed, optional = [tape.keep(x), tape.keep(chosen)], [] if likely is None else [tape.keep(likely)]

        def whole(kept: int) -> Value:
            buffer = tape.steps.whole(tape.value(kept))
            return Value(buffer.stand_in, buffer)

        def write() -> Value:
            inputs = list(map(whole, needed))
            with tape.optional() as first:
                inputs += map(whole, optional)
            return tape.steps.add("pause", inputs, shape, purpose=RunExperts(layer, first if optional else None))

        y = tape.promise(shape, write)
        self._effects.append(partial(tape.value, tape.keep(y)))
        return y

    def _run_mlp(self, layer: int, x: mx.array, attention_input: mx.array) -> mx.array:
        tape, shape = self._tape, x.shape
        kept = tape.keep(x), tape.keep(attention_input)
        return tape.promise(
            shape, lambda: tape.steps.add("pause", list(map(tape.value, kept)), shape, purpose=RunMlp(layer))
        )

    def _attend(self, q: mx.array, k: Any, v: Any, **options: Any) -> mx.array:
        y = self._attention(q, k, v, **options)
        if not self._to_fill:
            return y
        estimate, is_kept = self._to_fill.pop()
        return estimate.fill(y, is_kept, v.cache.keys_and_values[1], v.cache.offset == 1)

    def _choose_heads_before(self, layer: nn.Module, number: int, groups: int, estimate: Estimate | None) -> None:
        tape, original = self._tape, type(layer).__call__

        def call(layer: nn.Module, x: mx.array, *arguments: Any, **keywords: Any) -> Any:
            held, shape, purpose = tape.keep(x), (1, groups), ChooseHeads(number)
            is_kept = tape.promise(shape, lambda: tape.steps.add("pause", [tape.value(held)], shape, purpose=purpose))
            self._effects.append(partial(tape.value, tape.keep(is_kept)))
            if estimate:
                self._to_fill.append((estimate, is_kept > 0))
            return original(layer, x, *arguments, **keywords)

        override(layer, __call__=call)


def _holders_in(caches: Sequence[Any]) -> list[Any]:
    return [cache for cache in leaves(caches) if type(cache) is ArraysCache]
