"""Runs a model with LongRoPE, whose short and long sequences have different frequencies."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import mlx.core as mx

from mlxmoe.architectures.rope import LengthSwitch
from mlxmoe.decoders.interface import Decoder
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
        for is_long, decoder in self._decoders.items():
            group = [number for number, cache in enumerate(caches) if cache.tree.is_long == is_long]
            if not group:
                continue
            self._switch.is_long = is_long
            rows = decoder([tokens[number] for number in group], [caches[number] for number in group])
            if self._context.wants_logits:
                ends = list(accumulate(len(tokens[number]) for number in group))
                logits.update(zip(group, mx.split(rows, ends[:-1]), strict=True))
        return mx.concatenate([logits[number] for number in sorted(logits)]) if logits else mx.array([])
