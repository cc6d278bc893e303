"""Runs a model with LongRoPE, whose short and long sequences have different frequencies."""

from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlxmoe.architectures.rope import LengthSwitch
from mlxmoe.decoders.interface import Decoder, Inputs, Outputs
from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.kv.cache import Cache


class LongRopeDecoder:
    """A recording has its frequencies built in, so each length has a decoder. They may be the same one."""

    def __init__(self, short: Decoder, long: Decoder, switch: LengthSwitch, context: ForwardContext) -> None:
        self._decoders = {False: short, True: long}
        self._switch = switch
        self._context = context

    def make_cache(self) -> list[Any]:
        return self._decoders[False].make_cache()

    def can_drop_draft(self, cache: Cache) -> bool:
        return self._decoders[cache.tree.is_long].can_drop_draft(cache)

    def __call__(self, tokens: Sequence[Any], caches: Sequence[Cache]) -> mx.array:
        logits: dict[int, mx.array] = {}  # by sequence
        for decoder, group in self._groups(caches):
            rows = decoder(_picked(tokens, group), _picked(caches, group))
            if self._context.wants_logits:
                logits |= _by_sequence(rows, tokens, group)
        return _joined(logits)

    def forward(self, tokens: Sequence[Any], caches: Sequence[Cache], inputs: Sequence[Inputs]) -> Outputs:
        logits: dict[int, mx.array] = {}
        hidden: dict[int, mx.array] = {}
        for decoder, group in self._groups(caches):
            outputs = decoder.forward(_picked(tokens, group), _picked(caches, group), _picked(inputs, group))
            hidden |= _by_sequence(outputs.hidden, tokens, group)
            if self._context.wants_logits:
                logits |= _by_sequence(outputs.logits, tokens, group)
        return Outputs(_joined(logits), _joined(hidden))

    def _groups(self, caches: Sequence[Cache]) -> Iterator[tuple[Decoder, list[int]]]:
        """Each decoder that is needed, with the numbers of its sequences. The frequencies are set for its turn."""
        for is_long, decoder in self._decoders.items():
            group = [number for number, cache in enumerate(caches) if cache.tree.is_long == is_long]
            if group:
                self._switch.is_long = is_long
                yield decoder, group


def _picked(values: Sequence[Any], group: list[int]) -> list[Any]:
    return [values[number] for number in group]


def _by_sequence(rows: mx.array, tokens: Sequence[Any], group: list[int]) -> dict[int, mx.array]:
    ends = list(accumulate(len(tokens[number]) for number in group))
    return dict(zip(group, mx.split(rows, ends[:-1]), strict=True))


def _joined(rows: dict[int, mx.array]) -> mx.array:
    return mx.concatenate([rows[number] for number in sorted(rows)]) if rows else mx.array([])
