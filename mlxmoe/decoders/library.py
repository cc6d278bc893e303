"""A pass through mlx-lm's model for any sequences, each with its own cache and any number of tokens.

Sequences with one token are the rows of one call of the model. Any other has a call for each of its pieces. The calls
run in lockstep, and meet at each expert layer.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from itertools import pairwise
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlxmoe.decoders.expert_layer import Call, in_lockstep
from mlxmoe.decoders.pieces import Piece
from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.kv.batched import batched, state_shapes
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.chunked import with_late_trimming
from mlxmoe.memory.footprint import Footprint
from mlxmoe.progress import Progress, Report


class LibraryDecoder:
    def __init__(
        self,
        model: Any,
        context: ForwardContext,
        needs: Footprint,
        by_token: bool,
        unbatchable_reason: str | None,
        report: Report,
    ) -> None:
        """With `by_token`, every token is computed as in decoding, so that no kind of pass changes a bit."""
        self._model = model
        self._context = context
        self._needs = needs
        self._by_token = by_token
        self._unbatchable_reason = unbatchable_reason
        self._report = report
        self._has_warned = False

    def make_cache(self) -> list[Any]:
        return with_late_trimming(make_prompt_cache(self._model))

    def can_drop_draft(self, cache: Cache) -> bool:
        """Whether a draft's wrong guesses can be cut off the cache. A single token overwrites a window's oldest."""
        by_token = self._by_token or cache.must_repeat
        return not cache.stateful if by_token else cache.can_drop_last

    def __call__(self, tokens: Sequence[Any], caches: Sequence[Cache]) -> mx.array:
        if len(tokens) == 1 and len(self._cuts(caches[0], len(tokens[0]))) == 2:
            return self._model(mx.array(tokens[0])[None], cache=caches[0].layers)[0]  # type: ignore[no-any-return]
        groups = self._groups(tokens, caches)
        if len(groups) == 1 and len(tokens) > 1:
            rows = mx.concatenate([mx.array(own, mx.uint32) for own in tokens])[:, None]
            with batched([cache.layers for cache in caches]) as layers:
                return self._model(rows, cache=layers)[:, 0]  # type: ignore[no-any-return]
        calls: list[Call] = []
        owners: list[list[int]] = []  # the sequences that each call's rows are of
        for group in groups:
            own_calls = self._calls([tokens[number] for number in group], [caches[number] for number in group])
            calls += own_calls
            owners += [group] * len(own_calls)
        logits: list[list[mx.array]] = [[] for _ in tokens]
        for group, result in zip(owners, in_lockstep(calls, self._context), strict=True):
            for number, rows in zip(group, mx.split(result, len(group)), strict=True):
                logits[number].append(rows)
        return mx.concatenate([rows for own in logits for rows in own])

    def _calls(self, tokens: Sequence[Any], caches: Sequence[Cache]) -> list[Call]:
        if len(caches) > 1:
            return [_Rows(self, tokens, caches)]
        cache = caches[0]
        spans = pairwise(self._cuts(cache, len(tokens[0])))
        return [
            Piece(self._model, self._context, cache, len(cache) + start, tokens[0][start:end]) for start, end in spans
        ]

    def _cuts(self, cache: Cache, count: int) -> Sequence[int]:
        """The bounds of the pieces for a cache's next tokens, from 0 to `count`."""
        context = self._context
        if count == 1 or self._by_token or (context.is_decoding and context.must_repeat):
            return range(count + 1)
        cuts = {0, count}
        if cache.must_repeat:
            cut = 0
            while cut < count:
                cuts.add(cut)
                cut += self._needs.piece_size(len(cache) + cut)
        if cache.recording:
            cuts.update(position - len(cache) for position in cache.recording.positions)
        return sorted(cuts)

    def _groups(self, tokens: Sequence[Any], caches: Sequence[Cache]) -> list[list[int]]:
        if self._unbatchable_reason and len(tokens) > 1 and not self._has_warned:
            self._has_warned = True
            reason = self._unbatchable_reason
            message = f"Replies share this model's experts, but take turns in its other layers, as {reason}."
            self._report(Progress("warning", message))
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for number, (own, cache) in enumerate(zip(tokens, caches, strict=True)):
            is_piece = len(own) > 1 or (cache.must_repeat and not self._context.is_decoding)
            groups[number if self._unbatchable_reason or is_piece else state_shapes(cache.layers)].append(number)
        return list(groups.values())


class _Rows(partial[mx.array]):
    """A call for several sequences that have one token each."""

    def turn(self) -> AbstractContextManager[None]:
        return nullcontext()
