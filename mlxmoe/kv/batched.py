"""Several sequences' caches as one, padded on the left, which is how mlx-lm's layers decode a batch."""

import copy
from collections.abc import Iterator, Sequence
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache

from mlxmoe.kv.cache import Cache, arrays_of, leaves
from mlxmoe.kv.quantized import QuantizedCache


def obstacle(model: nn.Module, layers: Sequence[Any]) -> str | None:
    """Why this model's sequences cannot share a pass, if they cannot."""
    for leaf in leaves(layers):
        if isinstance(leaf, QuantizedCache):
            return "kv_bits is set"
        if type(leaf) not in (KVCache, RotatingKVCache, ArraysCache) or getattr(leaf, "keep", None):
            return f"mlx-lm cannot batch its {type(leaf).__name__}"
    if any("DynamicNTK" in type(module).__name__ for module in model.modules()):
        return "its RoPE depends on each sequence's length"
    return None


def can_merge(caches: Sequence[Cache]) -> bool:
    """Not until each knows its shapes, and any recurrent state has grown to its full size."""

    def shapes(cache: Cache) -> list[tuple[int, ...]]:
        return [array.shape for array in arrays_of([n for n in leaves(cache.layers) if isinstance(n, ArraysCache)])]

    return all(len(cache) and shapes(cache) == shapes(caches[0]) for cache in caches)


class CacheGroup:
    """The members are empty until it is dissolved. It moves a layer at a time, so that no second copy is held."""

    def __init__(self, members: Sequence[Cache]) -> None:
        self.members = list(members)
        self._merged = list(map(_merge, self._by_leaf()))
        self.layers = _shaped_like(members[0].layers, iter(self._merged))

    def _by_leaf(self) -> Iterator[Sequence[Any]]:
        return zip(*(leaves(member.layers) for member in self.members), strict=True)

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in self._merged)

    def arrays(self) -> list[mx.array]:
        return arrays_of(self._merged)

    def dissolve(self) -> None:
        for merged, originals in zip(self._merged, self._by_leaf(), strict=True):
            for row, original in enumerate(originals):
                vars(original).update(vars(_extract(merged, row, original)))
            mx.eval(arrays_of(originals))
            vars(merged).clear()
        for member in self.members:
            member.nbytes = member.measure()


def _merge(originals: Sequence[Any]) -> Any:
    first = originals[0]
    if isinstance(first, ArraysCache):  # mlx-lm's own merging fails on a place that a family leaves unused
        merged: Any = copy.copy(first)
        by_place = zip(*(each.cache for each in originals), strict=True)
        merged.cache = [None if rows[0] is None else mx.concatenate(list(rows)) for rows in by_place]
    else:
        merged = first.merge(originals)
    mx.eval(arrays_of([merged]))
    for original in originals:
        vars(original).update(dict.fromkeys(vars(original).keys() & {"keys", "values", "cache"}))
    return merged


def _extract(merged: Any, row: int, original: Any) -> Any:
    if not isinstance(merged, ArraysCache):
        return merged.extract(row)
    # Copies, because a slice would keep every sequence's state alive.
    original.cache = [None if rows is None else rows[mx.array([row])] for rows in merged.cache]
    return original


def _shaped_like(layers: Sequence[Any], merged: Iterator[Any]) -> list[Any]:
    def replaced(layer: Any) -> Any:
        if isinstance(layer, CacheList):
            return CacheList(*_shaped_like(layer.caches, merged))
        return None if layer is None else next(merged)

    return list(map(replaced, layers))
