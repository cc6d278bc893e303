"""A pass through mlx-lm's model for any sequences, each with its own cache and any number of tokens.

Sequences with one token are the rows of one call of the model. Any other has a call to itself. The calls run in
lockstep, and meet at each expert layer.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import make_prompt_cache

from mlxmoe.kv.batched import batched, state_shapes
from mlxmoe.models.expert_layer import in_lockstep
from mlxmoe.progress import Progress, Report


class LibraryDecoder:
    def __init__(self, model: Any, batch_obstacle: str | None, report: Report) -> None:
        self._model, self._obstacle, self._report, self._has_warned = model, batch_obstacle, report, False

    def make_cache(self) -> list[Any]:
        return make_prompt_cache(self._model)

    def __call__(self, tokens: Sequence[Any], caches: Sequence[list[Any]]) -> mx.array:
        if len(tokens) == 1:
            return self._model(mx.array(tokens[0])[None], cache=caches[0])[0]  # type: ignore[no-any-return]
        groups = self._groups(tokens, caches)
        if len(groups) == 1:
            rows = mx.concatenate([mx.array(own, mx.uint32) for own in tokens])[:, None]
            with batched(caches) as cache:
                return self._model(rows, cache=cache)[:, 0]  # type: ignore[no-any-return]
        calls = [partial(self, [tokens[n] for n in group], [caches[n] for n in group]) for group in groups]
        logits: dict[int, mx.array] = {}
        for group, result in zip(groups, in_lockstep(calls), strict=True):
            logits |= zip(group, mx.split(result, len(group)), strict=True)
        return mx.concatenate([logits[number] for number in range(len(tokens))])

    def _groups(self, tokens: Sequence[Any], caches: Sequence[list[Any]]) -> list[list[int]]:
        if self._obstacle and not self._has_warned:
            self._has_warned = True
            message = f"Replies share this model's experts, but take turns in its other layers, as {self._obstacle}."
            self._report(Progress("warning", message))
        groups: defaultdict[Hashable, list[int]] = defaultdict(list)
        for number, (own, layers) in enumerate(zip(tokens, caches, strict=True)):
            groups[number if self._obstacle or len(own) > 1 else state_shapes(layers)].append(number)
        return list(groups.values())
