"""The state of sliding and recurrent layers at a position, which their caches would otherwise write over.

A streamed model reads nearly every expert in each pass, so passes do not end at snapshots. A recorded model's own
caches keep what is needed, and so do the layers that recurrent_snapshots.py knows. Any other model is called in pieces
that end at the snapshots.
"""

import copy
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import mlx.core as mx
import numpy as np
from mlx_lm.models.cache import ArraysCache, RotatingKVCache

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kv.blob import Array, Blob, flatten, layout_of, new_array, unflatten
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.host import HostState, HostWindow

INTERVAL = 256  # the most tokens between two snapshots
CLOSEST = 64  # the fewest between those at messages
# How likely a later prompt is to part there: within a message, at one, and where this one ends or another has parted.
WITHIN, AT_MESSAGE, LIKELY = 0.25, 1.0, 4.0


def plan_snapshots(tokens: Sequence[int], start: int, controls: Collection[int], likely: set[int]) -> dict[int, float]:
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


def has_small_snapshots(cache: Cache) -> bool:
    """Whether they hold only windows and recurrent states. Any other kind of cache is kept whole."""
    return all(type(layer) in (ArraysCache, HostState, HostWindow) or _is_window(layer) for layer in cache.stateful)


def _is_window(layer: Any) -> bool:
    return type(layer) is RotatingKVCache and not layer.keep


class SnapshotRecorder:
    """Of one pass for one cache. It is cut at all `positions`, so that having room for fewer changes no bit."""

    def __init__(self, cache: Cache, count: int, positions: Sequence[int], wanted: Collection[int]) -> None:
        self.positions = positions
        self._cache = cache
        self._end = len(cache) + count
        self.within = [at for at in wanted if at < self._end]
        self._on_host = [layer for layer in cache.stateful if type(layer) is HostState]
        # These are by the `id` of the layer, and then by position.
        self._noted: dict[int, dict[int, HostArray]] = {}
        self._states: dict[int, dict[int, dict[str, Any]]] = {id(layer): {} for layer in cache.stateful}

    @contextmanager
    def during_pass(self) -> Iterator[None]:
        self._cache.recording = self
        for layer in self._on_host:
            layer.note_at(self.within)
        try:
            yield
        finally:
            self._noted = {id(layer): layer.take_noted() for layer in self._on_host}
            self._cache.recording = None

    @contextmanager
    def watching(self, position: int) -> Iterator[None]:
        """Around some of the layers of the piece that ends here. It keeps what they write."""
        if position not in self.within:
            yield
            return
        attributes = [_attributes_of(layer) for layer in self._cache.stateful]
        yield
        for layer, before in zip(self._cache.stateful, attributes, strict=True):
            if not _are_same(list(_attributes_of(layer).values()), list(before.values())):
                self._keep(layer, before, position)

    def _keep(self, layer: Any, before: dict[str, Any], position: int) -> None:
        states = self._states[id(layer)]
        if not isinstance(layer, ArraysCache):
            states[position] = _copy_of(layer)
            return
        # Its arrays may be written in different layers, between which later pieces have their turns.
        kept = states.setdefault(position, _copy_of(layer))["cache"]
        for index, array in enumerate(layer.cache):
            if array is not None and array is not before["cache"][index]:
                layer.cache[index] = mx.contiguous(array)  # it may be a view of all of a piece's activations
                kept[index] = copy.copy(layer.cache[index])

    def keep_arrays(self, layer: ArraysCache, position: int, arrays: list[mx.array]) -> None:
        """Note a recurrent layer's state at a position that no piece ends at."""
        assert len(arrays) == len(layer.cache)
        self._states[id(layer)][position] = _copy_of(layer) | {"cache": arrays}

    def take(self, position: int) -> Blob:
        """The snapshot at one of the wanted positions, once the pass is over."""
        layers = [self._state_of(layer, position) for layer in self._cache.stateful]
        arrays: list[Array] = []
        blob = Blob(flatten(layers, arrays), layout_of(arrays))
        # NumPy has no bfloat16. Viewing all such arrays first makes one wait for the device, and not one for each.
        arrays = list(map(_for_numpy, arrays))
        mx.eval(arrays)
        views = list(map(np.asarray, arrays))
        # MLX never writes over an array that is still held, so those can be copied while the device goes on.
        if all(isinstance(array, mx.array) for array in arrays):
            blob.fill_in_background(views)
        else:
            blob.fill(views)
        return blob

    def _state_of(self, layer: Any, position: int) -> dict[str, Any]:
        if type(layer) is HostWindow:
            return layer.at(position)
        if type(layer) is HostState and position < self._end:
            return dict(vars(layer), values=self._noted[id(layer)].pop(position), offset=position)
        if position in self._states[id(layer)]:
            return self._states[id(layer)].pop(position)
        return _copy_of(layer)  # at the end of the pass, or of a layer that is never written


def _for_numpy(array: Array) -> Array:
    return array.view(mx.uint16) if isinstance(array, mx.array) and array.dtype == mx.bfloat16 else array


def _attributes_of(layer: Any) -> dict[str, Any]:
    return {name: list(value) if isinstance(value, list) else value for name, value in vars(layer).items()}


def _are_same(value: Any, other: Any) -> bool:
    """Arrays are compared by identity. A cache that writes one in place also moves an offset."""
    if isinstance(value, list) and isinstance(other, list):
        return len(value) == len(other) and all(map(_are_same, value, other))
    return value is other


def _copy_of(layer: Any) -> dict[str, Any]:
    """A cache's attributes, which its later writes leave as they are."""
    state: dict[str, Any] = copy.deepcopy(vars(layer))  # arrays share their memory until one is written to
    if _is_window(layer) and layer.keys is not None:
        # After several tokens it holds more than its size, in order. Otherwise it is a ring, whose order shapes sums.
        state["keys"] = layer.keys[:, :, -layer.max_size :]
        state["values"] = layer.values[:, :, -layer.max_size :]
        state["_idx"] = min(layer._idx, layer.max_size)
    return state


def restore(snapshot: Blob, cache: Cache) -> None:
    arrays = []
    for number, described in enumerate(snapshot.layout):
        array, view = new_array(*described)
        view[...] = snapshot[number]
        arrays.append(array)
    for layer, values in zip(cache.stateful, unflatten(snapshot.tree, arrays), strict=True):
        vars(layer).update(values)
