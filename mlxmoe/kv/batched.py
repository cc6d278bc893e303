"""Shows several sequences' caches to mlx-lm's layers as one, for a pass in which each sequence has a row of one token.

Nothing is padded or merged. Each sequence's keys and values stay in its own cache, and attention runs once for each.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import repeat
from operator import is_, matmul
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache

from mlxmoe.kv.cache import leaves
from mlxmoe.kv.quantized import QuantizedCache
from mlxmoe.patches import calls_attention, wrap_attention

AttentionArguments = tuple[mx.array, Any, Any, Any, float, Any]


class PerSequence(mx.array):
    """An array for each sequence, with as much of an array's interface as latent attention uses.

    It is an array only so that `@` reaches it. As one it is empty, so any other use fails.
    """

    def __init__(self, parts: Sequence[Any]) -> None:
        super().__init__([])
        self.parts = parts

    @property
    def shape(self) -> Any:
        raise TypeError("the sequences' keys have no one shape")

    def swapaxes(self, axis1: int, axis2: int, **stream: Any) -> mx.array:
        return PerSequence([part.swapaxes(axis1, axis2) for part in self.parts])

    def __rmatmul__(self, rows: mx.array) -> mx.array:
        return PerSequence(list(map(matmul, mx.split(rows, len(self.parts)), self.parts)))


class BatchedCache:
    """One attention layer's."""

    __slots__ = ("members",)

    def __init__(self, members: Sequence[Any]) -> None:
        self.members = members

    @property
    def offset(self) -> mx.array:
        return mx.array([member.offset for member in self.members])

    def make_mask(self, tokens: int, **options: Any) -> PerSequence | None:
        masks = [member.make_mask(tokens, **options) for member in self.members]
        return None if all(mask is None for mask in masks) else PerSequence(masks)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[PerSequence, PerSequence]:
        rows = zip(self.members, mx.split(keys, len(keys)), mx.split(values, len(keys)), strict=True)
        all_keys, all_values = zip(*[member.update_and_fetch(k, v) for member, k, v in rows], strict=True)
        return PerSequence(all_keys), PerSequence(all_values)


def by_sequence(q: mx.array, k: Any, v: Any, cache: Any, scale: float, mask: Any) -> list[AttentionArguments]:
    """These arguments of attention, for each sequence that has keys of its own."""
    if type(k) is not PerSequence:
        return [(q, k, v, cache, scale, mask)]
    caches = cache.members if cache else repeat(None)  # a layer may use an earlier one's keys
    masks = repeat(None) if mask is None else mask.parts
    return list(zip(mx.split(q, len(q)), k.parts, v.parts, caches, repeat(scale), masks, strict=False))


def attend_by_sequence(model: nn.Module) -> None:
    """Let the model's attention layers take what a `BatchedCache` gives."""

    def wrap(attention: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def attend(q: mx.array, k: Any, v: Any, cache: Any, scale: float, mask: Any, *more: Any, **named: Any) -> Any:
            if type(k) is not PerSequence:
                return attention(q, k, v, cache, scale, mask, *more, **named)
            calls = by_sequence(q, k, v, cache, scale, mask)
            return mx.concatenate([attention(*call, *more, **named) for call in calls])

        return attend

    for layer in filter(calls_attention, model.modules()):
        wrap_attention(layer, wrap)


def unsupported_reason(model: nn.Module, caches: list[Any]) -> str | None:
    """Why sequences cannot be rows of one pass, if they cannot. It takes a skeleton, and caches that it has used."""
    for leaf in leaves(caches):
        if type(leaf) not in (KVCache, RotatingKVCache, QuantizedCache, ArraysCache):
            return f"its {type(leaf).__name__} holds only one sequence"
    attend_by_sequence(model)
    try:
        with batched([caches, copy.deepcopy(caches)]) as both:
            model(mx.zeros((2, 1), mx.uint32), cache=both)
    except Exception:  # each family fails in its own way
        return "its attention reads the keys in a way of its own"
    return None


def state_shapes(layers: list[Any]) -> tuple[tuple[int, ...], ...]:
    """Sequences can be rows of one pass if these are equal. A recurrent state may grow over its first tokens."""
    states: list[Any] = [state for leaf in leaves(layers) if type(leaf) is ArraysCache for state in leaf.cache]
    return tuple([state.shape for state in states if state is not None])


@contextmanager
def batched(sequences: Sequence[list[Any]]) -> Iterator[list[Any]]:
    """A cache for each layer, from each sequence's list of them."""
    layers = list(map(_joined, zip(*sequences, strict=True)))
    yield layers
    for joined, *members in zip(leaves(layers), *map(leaves, sequences), strict=True):
        if isinstance(joined, ArraysCache):
            for member, *state in zip(members, *[_rows(whole, len(members)) for whole in joined.cache], strict=True):
                member.cache = state


def _joined(members: Sequence[Any]) -> Any:
    first = members[0]
    if isinstance(first, CacheList):
        return CacheList(*map(_joined, zip(*[member.caches for member in members], strict=True)))
    if not isinstance(first, ArraysCache):
        return None if first is None else BatchedCache(members)
    joined: Any = copy.copy(first)
    joined.cache = list(map(_stacked, zip(*[member.cache for member in members], strict=True)))
    return joined


class _FirstRow(mx.array):
    """Of a recurrent state that the last pass wrote for several sequences. If they go on together, it is used whole."""

    whole: mx.array
    others: list[mx.array]


def _rows(whole: mx.array | None, count: int) -> Sequence[mx.array | None]:
    if whole is None:
        return [None] * count
    row, *others = mx.split(whole, count)
    first = _FirstRow(row)
    first.whole, first.others = whole, others
    return [first, *others]


def _stacked(rows: Sequence[Any]) -> mx.array | None:
    first, *others = rows
    if type(first) is _FirstRow and len(others) == len(first.others) and all(map(is_, others, first.others)):
        return first.whole
    return None if first is None else mx.concatenate(list(rows))
