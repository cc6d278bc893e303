"""Attention in a fused step: MLX's own for each sequence, or one kernel for a batch whose caches are in a slab."""

import copy
from collections.abc import Mapping, Sequence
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


class SlabAttention:
    """Two scatters and one kernel for a layer, however many sequences there are."""

    def __init__(self, slab: Slab) -> None:
        self._slab = slab
        # Layers with the same size of window have the same places, so these are worked out once for each.
        self._places: dict[int | None, mx.array] = {}
        self._spans: dict[tuple[int | None, int], mx.array] = {}

    def append(self, leaf: int, keys: mx.array, values: mx.array, windows: Sequence[int]) -> None:
        slab = self._slab
        caches = [member[leaf] for member in slab.members]
        size = getattr(caches[0], "max_size", None)
        for cache in caches:
            cache.offset += 1
            if size:
                cache._idx = cache._idx % size + 1
        if size not in self._places:
            ends = [cache._idx if size else cache.offset for cache in caches]
            places = [start + end - 1 for start, end in zip(slab.starts[leaf], ends, strict=True)]
            self._places[size] = mx.array(places, mx.uint32)
        for name, rows in ((KEYS, keys), (VALUES, values)):
            slab.wholes[leaf, name][self._places[size]] = rows.squeeze(2)

    def attend(self, layer: AttentionLayer, queries: mx.array) -> mx.array:
        slab = self._slab
        leaf = layer.leaf
        key = getattr(slab.members[0][leaf], "max_size", None), layer.window
        if key not in self._spans:
            spans = []
            for start, member in zip(slab.starts[leaf], slab.members, strict=True):
                end = start + member[leaf].size()
                spans.append([max(start, end - layer.window) if layer.window else start, end])
            self._spans[key] = mx.array(spans, mx.uint32)
        keys = slab.wholes[leaf, KEYS]
        values = slab.wholes[leaf, VALUES]
        return ragged_attention(queries, keys, values, self._spans[key], layer.sinks, bool(layer.latent_size))
