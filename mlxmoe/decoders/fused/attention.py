"""Attention in a fused step: MLX's own for each sequence, or one kernel for a batch whose caches are in a slab."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
from mlx_lm.models.base import create_causal_mask, scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, RotatingKVCache

from mlxmoe.decoders.fused.passes import AttentionLayer, PassShape
from mlxmoe.kernels.metal.sequences import ragged_attention
from mlxmoe.kv.slab import KEYS, VALUES, Slab


class _Visible(NamedTuple):
    """What some consecutive tokens of one sequence may attend to."""

    cache: Any
    keys: Any  # arrays, unless the cache is quantized
    values: Any
    masks: Mapping[int, Any]  # by window


class SeparateAttention:
    """A call of MLX's attention for each sequence, or for each token of a draft that must repeat."""

    def __init__(self, members: Sequence[Sequence[Any]], shape: PassShape) -> None:
        """`members` are each sequence's leaves."""
        self._members = members
        self._shape = shape
        self._is_one_token = shape.rows == 1
        self._calls = shape.rows if shape.is_by_row else shape.sequences
        self._visible: dict[int, list[_Visible]] = {}  # by leaf, for each call
        self._masks: dict[tuple[object, ...], Any] = {}  # like layers share theirs
        self._windows_before: dict[int, tuple[dict[str, Any], mx.array, mx.array]] = {}  # with what was appended

    def _for_each_call(self, rows: mx.array) -> Sequence[mx.array]:
        """[1, head, tokens, channel] for each."""
        if self._calls > 1:
            return list(mx.split(rows, self._calls))
        return [rows.swapaxes(0, 2)]

    def append(self, leaf: int, keys: mx.array, values: mx.array, windows: Sequence[int]) -> None:
        if self._is_one_token:  # the usual step, where Python's time counts
            cache = self._members[0][leaf]
            masks = self._masks_for(cache, 1, windows)
            held_keys, held_values = cache.update_and_fetch(keys, values)
            self._visible[leaf] = [_Visible(cache, held_keys, held_values, masks)]
            return
        caches = [member[leaf] for member in self._members]
        if self._shape.tokens > 1 and type(caches[0]) is RotatingKVCache:
            self._windows_before[leaf] = copy.deepcopy(vars(caches[0])), keys, values
        if self._shape.is_by_row and type(caches[0]) is KVCache:
            self._visible[leaf] = self._append_at_once(caches[0], keys, values, windows)
            return
        self._visible[leaf] = []
        caches *= self._calls // len(caches)
        calls = zip(caches, self._for_each_call(keys), self._for_each_call(values), strict=True)
        for cache, own_keys, own_values in calls:
            masks = self._masks_for(cache, own_keys.shape[2], windows)
            held = cache.update_and_fetch(own_keys, own_values)
            if self._shape.is_by_row:  # these may be the cache's own arrays, which the next token alters
                held = copy.deepcopy(held)
            self._visible[leaf].append(_Visible(cache, held[0], held[1], masks))

    def _append_at_once(self, cache: Any, keys: mx.array, values: mx.array, windows: Sequence[int]) -> list[_Visible]:
        """What each token of a draft sees. Writing after another token's attention would copy the whole cache."""
        cache.update_and_fetch(keys.swapaxes(0, 2), values.swapaxes(0, 2))
        cache.offset -= len(keys)
        visible = []
        for _ in range(len(keys)):
            masks = self._masks_for(cache, 1, windows)
            cache.offset += 1
            held_keys, held_values = cache.keys_and_values()
            visible.append(_Visible(cache, held_keys, held_values, masks))
        return visible

    def _masks_for(self, cache: Any, tokens: int, windows: Sequence[int]) -> dict[int, Any]:
        masks = {}
        for window in windows:
            key = window, cache.offset, getattr(cache, "max_size", None), getattr(cache, "_idx", None)
            if key not in self._masks:
                self._masks[key] = cache.make_mask(tokens, window_size=window or None, return_array=False)
            masks[window] = self._masks[key]
        return masks

    def attend(self, layer: AttentionLayer, queries: mx.array) -> mx.array:
        if self._is_one_token:
            return _attend(layer, queries, self._visible[layer.leaf][0])
        pairs = zip(self._for_each_call(queries), self._visible[layer.leaf], strict=True)
        results = [_attend(layer, own, visible) for own, visible in pairs]
        if self._calls > 1:
            return mx.concatenate(results)
        return results[0].swapaxes(0, 2)

    def forget_attended(self) -> None:
        """Holding a view of a cache would make its next write copy it."""
        self._visible.clear()

    def keep_first(self, count: int) -> None:
        """Take the rest of a draft's tokens out of the caches."""
        (leaves,) = self._members
        for leaf, cache in enumerate(leaves):
            if leaf not in self._windows_before:
                if cache.is_trimmable():
                    cache.trim(self._shape.tokens - count)
                continue
            before, keys, values = self._windows_before[leaf]
            vars(cache).update(before)
            for row in range(count):
                cache.update_and_fetch(keys[row : row + 1], values[row : row + 1])


def _attend(layer: AttentionLayer, queries: mx.array, visible: _Visible) -> mx.array:
    cache, keys, values, masks = visible
    mask = masks[layer.window]
    if layer.latent_size:  # the rotated channels' scores go in as the mask
        queries, rotated = mx.split(queries, [layer.latent_size], axis=-1)
        scores = rotated @ values.swapaxes(-1, -2)
        if isinstance(mask, str):
            mask = create_causal_mask(queries.shape[2], keys.shape[2] - queries.shape[2])
        mask = scores if mask is None else mx.where(mask, scores, mx.finfo(scores.dtype).min)
        values = keys
    y: mx.array = scaled_dot_product_attention(queries, keys, values, cache, 1.0, mask, layer.sinks)
    return y


def append_and_attend(
    queries: mx.array,
    slabs: list[mx.array],
    rows: list[mx.array],
    places: mx.array,
    spans: mx.array,
    sinks: mx.array | None,
    is_latent: bool,
) -> list[mx.array]:
    """Two scatters and one kernel for a layer of a batch. Returns its result, and its slabs of keys and values.

    `rows` are the new keys and values, or none if an earlier layer has written them.
    """
    for slab, own in zip(slabs, rows, strict=False):
        slab[places] = own.squeeze(2)
    keys, values = slabs
    return [ragged_attention(queries, keys, values, spans, sinks, is_latent), keys, values]


class SlabAttention:
    """Attention for a batch whose keys and values lie in a slab."""

    def __init__(self, slab: Slab, step: Callable[..., list[mx.array]]) -> None:
        """`step` is `append_and_attend`, perhaps compiled."""
        self._slab = slab
        self._step = step
        self._rows: list[mx.array] = []  # that the next call of `attend` writes
        # Like layers have the same places and spans, so these are worked out once for each kind.
        self._places_and_spans: dict[tuple[int | None, int], tuple[mx.array, mx.array]] = {}

    def append(self, leaf: int, keys: mx.array, values: mx.array, windows: Sequence[int]) -> None:
        self._rows = [keys, values]
        size = getattr(self._slab.members[0][leaf], "max_size", None)
        for member in self._slab.members:
            cache = member[leaf]
            cache.offset += 1
            if size:
                cache._idx = cache._idx % size + 1

    def attend(self, layer: AttentionLayer, queries: mx.array) -> mx.array:
        wholes = self._slab.wholes
        slabs = [wholes[layer.leaf, KEYS], wholes[layer.leaf, VALUES]]
        places, spans = self._locate(layer)
        y, keys, values = self._step(queries, slabs, self._rows, places, spans, layer.sinks, bool(layer.latent_size))
        wholes[layer.leaf, KEYS] = keys
        wholes[layer.leaf, VALUES] = values
        self._rows = []
        return y

    def _locate(self, layer: AttentionLayer) -> tuple[mx.array, mx.array]:
        """For each sequence: the place of its new token, and the span of places that it attends to."""
        slab = self._slab
        size = getattr(slab.members[0][layer.leaf], "max_size", None)
        if (size, layer.window) not in self._places_and_spans:
            places = []
            spans = []
            for start, member in zip(slab.starts[layer.leaf], slab.members, strict=True):
                cache = member[layer.leaf]
                end = start + cache.size()
                places.append(start + cache._idx - 1 if size else end - 1)
                spans.append([max(start, end - layer.window) if layer.window else start, end])
            self._places_and_spans[size, layer.window] = mx.array(places, mx.uint32), mx.array(spans, mx.uint32)
        return self._places_and_spans[size, layer.window]
