"""Divides a long prefill's attention into slices of heads and queries, which the device runs one after another.

macOS ends a process whose work holds the GPU for some seconds, and attention that is not fused keeps a score for every
head, query and key. Slices bound both, so a chunk can stay long at any depth. They follow from the arrays' shapes and
the model alone, never from free memory, so a reply that must repeat gets the same ones in every run.
"""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache, ChunkedKVCache, KVCache, RotatingKVCache

from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.kernels.mlx_backend import MOST_FLOPS
from mlxmoe.kv.cache import leaves
from mlxmoe.patches import calls_attention, wrap_attention

LIVE_SCORES = 4  # arrays of attention scores: two in each of the two submissions that a prefill has under way
# Heads are divided before a slice gets fewer queries. That keeps products square, and M5 fuses wide heads from here on.
WANTED_QUERIES = 1024
QUERY_TILE = 64


@dataclass(frozen=True)
class _Operands:
    """The arrays of one call of attention, each [batch, heads, tokens, channels]."""

    queries: mx.array
    keys: mx.array
    values: mx.array
    mask: mx.array | str | None
    sinks: mx.array | None

    @property
    def rows(self) -> int:
        """The number of pairs of a head and a query."""
        return self.queries.shape[1] * self.queries.shape[2]

    @property
    def group(self) -> int:
        """The number of query heads that share a head of keys."""
        return self.queries.shape[1] // self.keys.shape[1]

    def of_queries(self, start: int, end: int) -> "_Operands":
        part = replace(self, queries=self.queries[:, :, start:end])
        if isinstance(self.mask, str):  # a causal mask lines up the last query with the last key
            seen = self.keys.shape[2] - self.queries.shape[2] + end
            return replace(part, keys=self.keys[:, :, :seen], values=self.values[:, :, :seen])
        if self.mask is not None and self.mask.ndim >= 2 and self.mask.shape[-2] > 1:
            return replace(part, mask=self.mask[..., start:end, :])
        return part

    def of_heads(self, start: int, end: int) -> "_Operands":
        """The heads must be whole groups, or lie within one."""
        shared = slice(start // self.group, (end - 1) // self.group + 1)
        mask = self.mask
        if isinstance(mask, mx.array) and mask.ndim >= 3 and mask.shape[-3] > 1:
            mask = mask[..., start:end, :, :]
        sinks = None if self.sinks is None else self.sinks[start:end]
        return _Operands(self.queries[:, start:end], self.keys[:, shared], self.values[:, shared], mask, sinks)


def can_slice_all(model: nn.Module, caches: list[Any]) -> bool:
    """Whether every cache of keys has a layer that calls the library's attention, and so makes no scores by hand."""
    keyed = [cache for cache in leaves(caches) if type(cache) is not ArraysCache]
    if any(type(cache) not in (KVCache, RotatingKVCache, ChunkedKVCache) for cache in keyed):
        return False
    return sum(map(calls_attention, model.modules())) >= len(keyed)


def slice_attention(model: nn.Module, context: ForwardContext, score_budget: int | None) -> None:
    """Make the model's attention layers work in slices.

    `score_budget` is the bytes that scores may take in all, or None if the memory plan allows for them otherwise.
    """

    def wrap(attention: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def attend(q: mx.array, k: Any, v: Any, cache: Any, scale: float, mask: Any, *more: Any, **named: Any) -> Any:
            if context.is_decoding or q.shape[2] == 1 or type(k) is not mx.array:
                return attention(q, k, v, cache, scale, mask, *more, **named)
            whole = _Operands(q, k, v, mask, more[0] if more else named.get("sinks"))
            if whole.rows <= _most_rows(whole, score_budget):
                return attention(q, k, v, cache, scale, mask, *more, **named)

            def run(part: _Operands) -> mx.array:
                options = named if part.sinks is None else named | {"sinks": part.sinks}
                result = attention(part.queries, part.keys, part.values, cache, scale, part.mask, **options)
                # MLX would otherwise put many slices in one command buffer, and hold all their scores.
                context.submit(max(q.shape[2], QUERY_TILE), [result])
                return result

            return _in_slices(whole, run, score_budget)

        return attend

    for layer in filter(calls_attention, model.modules()):
        wrap_attention(layer, wrap)


def _in_slices(whole: _Operands, run: Callable[[_Operands], mx.array], score_budget: int | None) -> mx.array:
    most_rows = _most_rows(whole, score_budget)
    if whole.rows <= most_rows:
        return run(whole)
    _, all_heads, all_queries, _ = whole.queries.shape
    heads, queries = _slice_shape(whole, most_rows)
    results = []
    for start in range(0, all_queries, queries):
        part = whole.of_queries(start, min(start + queries, all_queries))
        parts = [part.of_heads(head, min(head + heads, all_heads)) for head in range(0, all_heads, heads)]
        # A slice that is short enough in time may still hold too many scores.
        results.append(mx.concatenate([_in_slices(each, run, score_budget) for each in parts], axis=1))
    return mx.concatenate(results, axis=2)


def _most_rows(operands: _Operands, score_budget: int | None) -> int:
    """The most pairs of a head and a query that one slice of these operands may have."""
    scores_per_row = operands.queries.shape[0] * operands.keys.shape[2]
    channels = operands.queries.shape[3] + operands.values.shape[3]
    in_time = max(1, MOST_FLOPS // (2 * channels * scores_per_row))
    if score_budget is None or operands.rows > in_time:
        return in_time
    in_memory = max(1, score_budget // (LIVE_SCORES * operands.queries.itemsize * scores_per_row))
    return in_time if operands.rows <= in_memory or _is_fused(operands) else in_memory


def _slice_shape(whole: _Operands, most_rows: int) -> tuple[int, int]:
    """The number of heads, and of queries, in each slice."""
    _, all_heads, all_queries, _ = whole.queries.shape
    queries = max(min(most_rows, WANTED_QUERIES), most_rows // all_heads)
    if queries > QUERY_TILE:
        queries -= queries % QUERY_TILE
    queries = min(queries, all_queries)
    fitting = range(1, min(all_heads, most_rows // queries) + 1)
    heads = max(count for count in fitting if count % whole.group == 0 or whole.group % count == 0)
    return heads, queries


def _is_fused(operands: _Operands) -> bool:
    """Whether MLX has one kernel for these operands. That depends on the chip, so its graph is asked."""

    def blank(array: Any) -> Any:
        return mx.zeros(array.shape, array.dtype) if isinstance(array, mx.array) else array

    queries, keys, values, mask, sinks = map(blank, vars(operands).values())
    graph = io.StringIO()
    mx.export_to_dot(
        graph, mx.fast.scaled_dot_product_attention(queries, keys, values, scale=1, mask=mask, sinks=sinks)
    )
    return "ScaledDotProductAttention" in graph.getvalue()
