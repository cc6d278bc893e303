"""The state of sliding and recurrent layers at a position, which their caches would otherwise write over.

A streamed model reads nearly every expert in each pass, so passes do not end at checkpoints. A sliding window still
holds a whole pass afterwards, and a recurrent layer runs on its tokens in pieces.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from inspect import signature
from itertools import pairwise
from operator import is_
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map
from mlx_lm.models.cache import ArraysCache, RotatingKVCache

from mlxmoe.kernels.dtypes import Host, to_host
from mlxmoe.kv.blob import Array, Blob, flatten, layout_of, new_array, unflatten
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.host import HostState, HostWindow
from mlxmoe.patches import calls_attention, override

INTERVAL = 256  # the most tokens between two checkpoints
CLOSEST = 64  # the fewest between those at messages
# How likely a later prompt is to part there: within a message, at one, and where this one ends or another has parted.
WITHIN, AT_MESSAGE, LIKELY = 0.25, 1.0, 4.0


def plan_checkpoints(
    tokens: Sequence[int], start: int, controls: Collection[int], likely: set[int]
) -> dict[int, float]:
    """Positions after `start`, each with its likelihood. A message ends where a control token follows text."""
    planned, last = {}, start
    for at in range(start + 1, len(tokens)):
        if at in likely:
            planned[last := at] = LIKELY
        elif at - last >= CLOSEST and tokens[at] in controls and tokens[at - 1] not in controls:
            planned[last := at] = AT_MESSAGE
        elif at - last == INTERVAL:
            planned[last := at] = WITHIN
    return planned


@dataclass
class _Pieces:
    """Of a pass through one recurrent layer. Positions count from the pass's first token."""

    ends: list[int]
    wanted: Collection[int]
    states: dict[int, list[Any]] = field(default_factory=dict)  # by end
    calls: int = 0


_pieces: dict[int, _Pieces] = {}  # by the `id` of the layer's cache, during a pass


def allow_checkpoints(model: nn.Module, cannot_split: Callable[[nn.Module], bool]) -> None:
    """Let whichever modules are given a recurrent state run in pieces."""

    def may_be_recurrent(module: nn.Module) -> bool:
        is_plain = not any(cannot_split(each) or calls_attention(each) for each in module.modules())
        return callable(module) and "cache" in signature(module).parameters and is_plain

    for module in list(filter(may_be_recurrent, model.modules())):
        override(module, __call__=_in_pieces(type(module).__call__))


def _in_pieces(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(module: nn.Module, *given: Any, **named: Any) -> Any:
        # Any other argument, such as a mask or an offset, might have to differ from piece to piece.
        others = [each for each in (*given[1:], *named.values()) if each is not None] if _pieces else []
        if not given or len(others) != 1 or id(others[0]) not in _pieces:
            return original(module, *given, **named)
        cache, outputs = others[0], []
        pieces = _pieces.pop(id(cache))  # so that the modules within this one run whole
        for start, end in pairwise([0, *pieces.ends]):
            outputs.append(original(module, given[0][:, start:end], *given[1:], **named))
            # A state may be a view of all of a piece's activations.
            cache.cache = [None if state is None else mx.contiguous(state) for state in cache.cache]
            if end in pieces.wanted or end == pieces.ends[-1]:
                pieces.states[end] = list(cache.cache)
        _pieces[id(cache)], pieces.calls = pieces, pieces.calls + 1
        return tree_map(lambda *parts: None if parts[0] is None else mx.concatenate(list(parts), axis=1), *outputs)

    return call


def can_look_within(cache: Cache) -> bool:
    """Whether a pass can give checkpoints before its end."""
    return all(type(layer) in (ArraysCache, HostState, HostWindow) or _is_window(layer) for layer in cache.stateful)


def _is_window(layer: Any) -> bool:
    return type(layer) is RotatingKVCache and not layer.keep


class Recording:
    """Of one pass for one cache. It is split at all `positions`, so that having room for fewer changes no bit."""

    def __init__(self, cache: Cache, count: int, positions: Sequence[int], wanted: Collection[int]) -> None:
        self._cache, self._start, self._end = cache, len(cache), len(cache) + count
        ends = [at - self._start for at in sorted({*positions, self._end})]
        recurrent = [layer for layer in cache.stateful if type(layer) is ArraysCache and len(ends) > 1]
        self._pieces = {id(layer): _Pieces(ends, {at - self._start for at in wanted}) for layer in recurrent}
        self._on_host = [layer for layer in cache.stateful if type(layer) is HostState]
        self._noted: dict[int, dict[int, Host]] = {}  # by the `id` of the layer, and by position
        self._within = [at for at in wanted if at < self._end]

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        _pieces.update(self._pieces)
        for layer in self._on_host:
            layer.note_at(self._within)
        try:
            yield
        finally:
            self._noted = {id(layer): layer.take_noted() for layer in self._on_host}
            for key in self._pieces:
                _pieces.pop(key, None)

    def take(self, position: int) -> Blob | None:
        """After the pass. None if a layer turns out not to run in pieces."""
        layers = [self._state_of(layer, position) for layer in self._cache.stateful]
        if None in layers:
            return None
        arrays: list[Array] = []
        blob = Blob(flatten(layers, arrays), layout_of(arrays))
        mx.eval(arrays)
        for number, array in enumerate(arrays):
            blob[number][...] = to_host(array)  # type: ignore[arg-type]
        return blob

    def _state_of(self, layer: Any, position: int) -> dict[str, Any] | None:
        if type(layer) is HostWindow:
            return layer.at(position)
        if type(layer) is HostState and position < self._end:
            return dict(vars(layer), values=self._noted[id(layer)].pop(position), offset=position)
        if _is_window(layer) and layer.keys is not None:
            keys, values = layer._temporal_order(layer.keys), layer._temporal_order(layer.values)
            end, size = keys.shape[2] - (self._end - position), min(position, layer.max_size)
            window = {"keys": keys[:, :, end - size : end], "values": values[:, :, end - size : end]}
            return dict(vars(layer), **window, offset=position, _idx=size)
        if position == self._end or layer.empty():
            return dict(vars(layer))
        pieces = self._pieces[id(layer)]
        if pieces.calls != 1 or not all(map(is_, pieces.states[pieces.ends[-1]], layer.cache)):
            return None
        return dict(vars(layer), cache=pieces.states.pop(position - self._start))


def restore(checkpoint: Blob, cache: Cache) -> None:
    arrays = []
    for number, described in enumerate(checkpoint.layout):
        array, view = new_array(*described)
        view[...] = checkpoint[number]
        arrays.append(array)
    for layer, values in zip(cache.stateful, unflatten(checkpoint.tree, arrays), strict=True):
        vars(layer).update(values)
