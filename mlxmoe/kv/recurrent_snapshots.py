"""Takes snapshots of recurrent layers in the middle of one call of the model.

Only the recurrence is cut at the snapshots' positions. The projections, the convolution and the rest of the layer run
once for all the tokens, and the convolution's state at any position is a slice of its input.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from types import FunctionType
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from mlxmoe.kv.cache import Cache
from mlxmoe.patches import Redirection, swapped_classes

# mlx-lm's layers whose cache holds the end of each convolution's input, in the order of their calls, and then the state
# of the recurrence, if there is one. A model with any other kind of state is cut into pieces instead.
LAYERS = {
    "granitemoehybrid.GraniteMoeHybridMamba2Mixer",
    "kimi_linear.KimiDeltaAttention",
    "lfm2_moe.ShortConv",
    "nemotron_h.NemotronHMamba2Mixer",
    "qwen3_5.GatedDeltaNet",
    "qwen3_next.Qwen3NextGatedDeltaNet",
}
# Each recurrence, with those of its arguments whose second axis is the tokens.
RECURRENCES = {
    "gated_delta_update": ("q", "k", "v", "a", "b", "mask"),
    "ssm_update": ("hidden_states", "B", "C", "dt", "mask"),
}


@dataclass
class _LayerCall:
    """One layer's call for a sequence whose snapshots are wanted."""

    bounds: list[int]  # of the runs of tokens between snapshots, from 0 to the number of tokens
    wanted: list[int]  # the inner bounds at which a snapshot is kept
    arrays: list[dict[int, mx.array]] = field(default_factory=list)  # for each of the cache's, by bound


class RecurrentSnapshots:
    def __init__(self, model: nn.Module) -> None:
        self._layers = [module for module in model.modules() if _is_known(module)]
        self._classes: dict[type, type] = {}  # the subclass that takes snapshots, for each class
        self._owners: dict[int, Cache] = {}  # by the `id` of a layer's cache
        self._call: _LayerCall | None = None

    def can_take(self, cache: Cache, count: int) -> bool:
        """Whether snapshots are due within the cache's next `count` tokens, and need no call of the model to end there.

        A reply that must repeat has its pieces anyway.
        """
        if not cache.recording or count == 1 or cache.must_repeat or len(cache.stateful) != len(self._layers):
            return False
        return all(type(layer) is ArraysCache for layer in cache.stateful)

    @contextmanager
    def taking(self, caches: Sequence[Cache]) -> Iterator[None]:
        """Around a pass for these caches. The layers are altered only for now, so that decoding pays nothing."""
        if not caches:
            yield
            return
        convolutions = [each for layer in self._layers for each in layer.modules() if isinstance(each, nn.Conv1d)]
        swaps = [(module, self._subclass(module)) for module in (*self._layers, *convolutions)]
        self._owners = {id(layer): cache for cache in caches for layer in cache.stateful}
        try:
            with swapped_classes(swaps):
                yield
        finally:
            self._owners = {}
            self._call = None

    def _subclass(self, module: nn.Module) -> type:
        kind = type(module)
        if kind not in self._classes:
            is_convolution = isinstance(module, nn.Conv1d)
            self._classes[kind] = self._convolution_class(kind) if is_convolution else self._layer_class(module)
        return self._classes[kind]

    def _convolution_class(self, kind: Any) -> type:
        def convolve(layer: nn.Conv1d, x: mx.array) -> Any:
            if self._call:
                history = x.shape[1] - self._call.bounds[-1]  # the state, which the layer has put before the tokens
                self._call.arrays.append({at: mx.contiguous(x[:, at : at + history]) for at in self._call.wanted})
            return kind.__call__(layer, x)

        return type(kind.__name__, (kind,), {"__call__": convolve})

    def _layer_class(self, example: nn.Module) -> type:
        def recurrences_in(method: FunctionType) -> set[str]:
            return RECURRENCES.keys() & set(method.__code__.co_names)

        stand_ins = {}
        for _, method in inspect.getmembers(type(example), inspect.isfunction):
            for name in recurrences_in(method):
                recurrence = method.__globals__[name]
                stand_ins[id(recurrence)] = self._in_runs(recurrence, RECURRENCES[name])
        redirection = Redirection(stand_ins, lambda method: bool(recurrences_in(method)), follows_calls=False)
        kind: Any = type(redirection.twin(example))
        forward = kind.__call__

        def call(layer: nn.Module, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
            owner = self._owners.get(id(cache))
            if owner is None:
                return forward(layer, x, mask, cache)
            start = len(owner)
            bounds = sorted({0, x.shape[1], *(position - start for position in owner.recording.positions)})
            self._call = noted = _LayerCall(bounds, [position - start for position in owner.recording.within])
            y = forward(layer, x, mask, cache)
            self._call = None
            for at in noted.wanted:
                owner.recording.keep_arrays(cache, start + at, [by_bound[at] for by_bound in noted.arrays])
            # Until they are evaluated, the snapshots would keep the activations of every layer alive.
            kept = [array for by_bound in noted.arrays for array in by_bound.values()]
            return mx.depends(y, kept) if kept else y

        return type(kind.__name__, (kind,), {"__call__": call})

    def _in_runs(self, recurrence: Callable[..., Any], by_token: Sequence[str]) -> Callable[..., Any]:
        """The recurrence, called for one run of tokens after another."""
        signature = inspect.signature(recurrence)

        def in_runs(*arguments: Any, **keywords: Any) -> Any:
            if not self._call:
                return recurrence(*arguments, **keywords)
            given = signature.bind(*arguments, **keywords).arguments
            state = given.get("state")
            outputs = []
            states = {}
            for start, end in pairwise(self._call.bounds):
                own = {name: given[name][:, start:end] for name in by_token if given.get(name) is not None}
                output, state = recurrence(**given | own | {"state": state})
                outputs.append(output)
                if end in self._call.wanted:
                    states[end] = state
            self._call.arrays.append(states)
            return mx.concatenate(outputs, axis=1), state

        return in_runs


def _is_known(module: nn.Module) -> bool:
    names = (f"{kind.__module__}.{kind.__name__}" for kind in type(module).__mro__)
    return any(name.removeprefix("mlx_lm.models.") in LAYERS for name in names)
