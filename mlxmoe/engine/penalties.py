"""Adjusts a reply's logits by `logit_bias`, the penalties and `min_tokens`, on the host or on the device."""

from collections import deque
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.options import GenerationOptions

PENALTY_WINDOW = 64  # tokens that the repetition penalty looks back over


def adjusts_logits(options: GenerationOptions) -> bool:
    return bool(options.logit_bias or options.min_tokens or options.repetition_penalty != 1 or _counts_tokens(options))


class HostPenalties:
    """For NumPy's logits, [1, vocabulary]."""

    def __init__(self, options: GenerationOptions, prompt: list[int], ends: Collection[int], vocabulary: int) -> None:
        self._options = options
        self._ends = list(ends)
        self._bias = _row(options.logit_bias, vocabulary) if options.logit_bias else None
        self._counts = _row({}, vocabulary) if _counts_tokens(options) else None
        self._recent = deque(prompt[-PENALTY_WINDOW:], PENALTY_WINDOW)

    def __call__(self, given: HostArray, last: Any, sampled: int) -> HostArray:
        """`last` is the latest of the `sampled` tokens that the reply has, if it has any."""
        options = self._options
        if last is not None:
            self._recent.append(last.item())
        logits = given.astype(np.float32) if self._bias is None else given + self._bias
        if options.repetition_penalty != 1:
            recent = list(self._recent)
            seen = logits[0, recent]
            penalty = options.repetition_penalty
            logits[0, recent] = np.where(seen < 0, seen * penalty, seen / penalty)
        if self._counts is not None and last is not None:
            self._counts[0, last] += 1
            logits -= options.frequency_penalty * self._counts
            logits -= options.presence_penalty * np.minimum(self._counts, 1)
        if sampled < options.min_tokens:
            logits[0, self._ends] = -np.inf
        return logits


class History(NamedTuple):
    """What the penalties know of each token, [1, vocabulary]. A part is None if no penalty needs it."""

    counts: mx.array | None  # in the reply
    positions: mx.array | None  # where it last stood, counted from the reply's start


class DevicePenalties:
    """For MLX's logits, [1, vocabulary]. All is elementwise, so that MLX fuses it, and nothing is read back."""

    def __init__(self, options: GenerationOptions, prompt: list[int], ends: Collection[int], vocabulary: int) -> None:
        self._min_tokens = options.min_tokens
        self._tokens = mx.array(np.arange(vocabulary, dtype=np.uint32))
        self._bias = mx.array(_row(options.logit_bias, vocabulary)) if options.logit_bias else None
        self._early_bias = None
        if options.min_tokens:
            self._early_bias = mx.array(_row({**options.logit_bias, **dict.fromkeys(ends, -np.inf)}, vocabulary))
        # As arrays, new values need no kernel of their own.
        strengths = options.repetition_penalty, options.frequency_penalty, options.presence_penalty
        self._strengths = [mx.array(strength, mx.float32) for strength in strengths]
        counts = mx.array(_row({}, vocabulary)) if _counts_tokens(options) else None
        positions = mx.array(_positions(prompt, vocabulary)) if options.repetition_penalty != 1 else None
        self.history = History(counts, positions)  # never changed in place, so an earlier one can be put back

    def __call__(self, given: mx.array, last: mx.array | None, sampled: int) -> mx.array:
        """`last` is the latest of the `sampled` tokens that the reply has, if it has any."""
        bias = self._early_bias if sampled < self._min_tokens else self._bias
        if last is None:
            last = mx.array([self._tokens.size], mx.uint32)  # which is no token
        logits: mx.array
        logits, counts, positions = _penalized(
            given, bias, *self.history, self._tokens, last, mx.array(sampled - 1), *self._strengths
        )
        self.history = History(counts, positions)
        return logits


@mx.compile
def _penalized(
    logits: mx.array,
    bias: mx.array | None,
    counts: mx.array | None,
    positions: mx.array | None,
    tokens: mx.array,
    last: mx.array,
    last_position: mx.array,
    repetition: mx.array,
    frequency: mx.array,
    presence: mx.array,
) -> tuple[mx.array, mx.array | None, mx.array | None]:
    """The adjusted logits, and the history with the last token in it."""
    is_last = tokens == last
    logits = logits.astype(mx.float32)
    if bias is not None:
        logits = logits + bias
    if positions is not None:
        positions = mx.where(is_last, last_position, positions)
        weakened = mx.where(logits < 0, logits * repetition, logits / repetition)
        logits = mx.where(last_position - positions < PENALTY_WINDOW, weakened, logits)
    if counts is not None:
        counts = counts + is_last
        logits = logits - frequency * counts - presence * mx.minimum(counts, 1)
    return logits, counts, positions


def _counts_tokens(options: GenerationOptions) -> bool:
    return bool(options.presence_penalty or options.frequency_penalty)


def _row(values: Mapping[int, float], vocabulary: int) -> HostArray:
    row = np.zeros((1, vocabulary), np.float32)
    row[0, list(values)] = list(values.values())
    return row


def _positions(prompt: list[int], vocabulary: int) -> HostArray:
    positions = np.full((1, vocabulary), -PENALTY_WINDOW - 1, np.int32)
    recent = prompt[-PENALTY_WINDOW:]
    for position, token in enumerate(recent, -len(recent)):
        positions[0, token] = position
    return positions
