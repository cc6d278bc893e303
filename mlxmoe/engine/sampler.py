"""Picks the next token from the logits, without reading anything back."""

import secrets
from collections.abc import Collection
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p, make_repetition_penalty

from mlxmoe.options import GenerationOptions

PENALTY_WINDOW = 64  # tokens


class SamplerOutput(NamedTuple):
    """Arrays of MLX or of NumPy, as the logits were."""

    token: Any  # [1]; within the vocabulary whatever the logits, so it can be fed back unread
    top_logit: Any  # unless this is finite, the token means nothing
    scores: tuple[Any, Any, Any] | None  # the token's log-probability, [1]; the likeliest tokens, and theirs


class Sampler:
    def __init__(self, options: GenerationOptions, prompt: list[int], ends: Collection[int], vocabulary: int) -> None:
        self._options = options
        no_ending = np.zeros((1, vocabulary), np.float32)
        no_ending[0, list(ends)] = -np.inf
        self._no_ending = mx.array(no_ending)
        self._recent = mx.array(prompt[-PENALTY_WINDOW:], mx.uint32)
        self._penalize = make_repetition_penalty(options.repetition_penalty, PENALTY_WINDOW)
        # A key of its own: MLX's global one would let other work change a seeded reply.
        self._key = mx.random.key(secrets.randbits(64) if options.seed is None else options.seed)
        self._temperature = mx.array(options.temperature, mx.float32)
        self._counts = mx.zeros((1, vocabulary))  # of the tokens picked
        self._picked = 0

    def __call__(self, given: mx.array) -> SamplerOutput:
        """Logits are [1, vocabulary]."""
        options, logits = self._options, given
        counts_tokens = options.presence_penalty or options.frequency_penalty
        if options.repetition_penalty != 1:
            logits = self._penalize(self._recent, mx.array(logits.astype(mx.float32)))
        if counts_tokens:
            logits = logits - options.frequency_penalty * self._counts - options.presence_penalty * (self._counts > 0)
        if self._picked < options.min_tokens:
            logits = logits + self._no_ending
        token = mx.argmax(logits, axis=-1) if options.is_greedy else self._draw(logits.astype(mx.float32))
        if options.repetition_penalty != 1:
            self._recent = mx.concatenate([self._recent, token])[-PENALTY_WINDOW:]
        if counts_tokens:
            self._counts = self._counts.at[0, token].add(1)
        self._picked += 1
        return SamplerOutput(
            token, given.max(), None if options.logprobs is None else _scores(given, token, options.logprobs)
        )

    def _draw(self, logits: mx.array) -> mx.array:
        options = self._options
        logprobs = logits - mx.logsumexp(logits, axis=-1, keepdims=True)
        if options.top_p < 1:
            logprobs = apply_top_p(logprobs, options.top_p)
        if options.min_p > 0:
            logprobs = apply_min_p(logprobs, options.min_p)
        if 0 < options.top_k < logits.shape[-1]:
            logprobs = apply_top_k(logprobs, options.top_k)
        self._key, token = _categorical(self._key, logprobs, self._temperature)
        return token


@mx.compile
def _categorical(key: mx.array, logprobs: mx.array, temperature: mx.array) -> tuple[mx.array, mx.array]:
    """The next key, and a token. As an array, each new temperature needs no kernel of its own."""
    following, own = mx.random.split(key)
    return following, mx.random.categorical(logprobs / temperature, key=own)


def _scores(given: mx.array, token: mx.array, count: int) -> tuple[mx.array, mx.array, mx.array]:
    logits = given[0].astype(mx.float32)
    logprobs = logits - mx.logsumexp(logits)
    likeliest = mx.argpartition(-logits, min(count, len(logits) - 1))[:count] if count else token[:0]
    return logprobs[token], likeliest, logprobs[likeliest]
