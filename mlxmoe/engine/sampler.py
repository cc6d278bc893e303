"""From one sequence's logits to its next token: logits processors, then sampling.

Logits are [1, vocabulary]. On the mlx back end they are MLX's arrays, and nothing is read back. Otherwise they are
NumPy's, as MLX would sort the whole vocabulary on a CPU.
"""

import secrets
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from mlx_lm.sample_utils import apply_min_p, apply_top_k, apply_top_p

from mlxmoe.engine.processors import apply_processors
from mlxmoe.errors import OptionError
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.options import GenerationOptions
from mlxmoe.text.constraints import Constraint, Stage

PENALTY_WINDOW = 64  # tokens


class SamplerOutput(NamedTuple):
    token: Any  # [1]; within the vocabulary whatever the logits, so it can be fed back unread
    top_logit: Any  # unless this is finite, the token means nothing
    scores: tuple[Any, Any, Any] | None  # the token's log-probability, [1]; the likeliest tokens, and theirs
    error: Exception | None = None  # of a user's processor or constraint, which must not cost the others in the batch


class Sampler:
    def __init__(
        self,
        options: GenerationOptions,
        prompt: list[int],
        ends: Collection[int],
        vocabulary: int,
        is_lazy: bool,
        stages: Sequence[Stage] = (),
    ) -> None:
        self._options, self._sampled = options, 0
        self._xp: Any = mx if is_lazy else np
        self._draw = _DeviceDraw(options) if is_lazy else _HostDraw(options)
        self.reads_back = bool(options.logits_processors)
        self._constraint = Constraint(stages, ends, vocabulary) if stages else None
        self._banned = [token for token, bias in options.logit_bias.items() if bias == -np.inf]
        self._last: Any = None  # the token sampled before, which a constraint has yet to see

        def row(values: dict[int, float]) -> Any:
            whole = np.zeros((1, vocabulary), np.float32)
            whole[0, list(values)] = list(values.values())
            return self._xp.array(whole)

        self._bias = row(dict(options.logit_bias)) if options.logit_bias else None
        self._no_ending = row(dict.fromkeys(ends, -np.inf)) if options.min_tokens else None
        self._counts = row({}) if options.presence_penalty or options.frequency_penalty else None
        needs_history = options.logits_processors or options.repetition_penalty != 1
        self._history = self._xp.array(prompt, self._xp.uint32) if needs_history else None

    def __call__(self, given: Any) -> SamplerOutput:
        options, xp, error = self._options, self._xp, None
        logits = self._process(given)
        try:
            if self._constraint:
                logits = self._constrain(logits, self._constraint)
            if options.logits_processors:
                logits = xp.array(apply_processors(options.logits_processors, self._history, logits))
        except Exception as failure:
            error = failure
        self._last = token = logits.argmax(axis=-1) if options.is_greedy else self._draw(logits.astype(xp.float32))
        if self._history is not None:
            self._history = xp.concatenate([self._history, token.astype(xp.uint32)])
        if self._counts is not None:
            self._counts[0, token] += 1
        self._sampled += 1
        scores = None if options.logprobs is None else self._scores(given[0].astype(xp.float32), token)
        return SamplerOutput(token, given.max(), scores, error)

    def _constrain(self, logits: Any, constraint: Constraint) -> Any:
        if self._last is not None:
            constraint.advance(int(self._last.item()))
        if self._xp is mx:
            mx.async_eval(logits)  # the GPU computes them while the mask is made
        allowed = constraint.allowed()
        allowed[self._banned] = False
        if not allowed.any():
            raise OptionError("No token can continue the reply within its constraint. Loosen it, or the logit_bias.")
        return self._xp.where(self._xp.array(allowed), logits, -np.inf)

    def _process(self, logits: Any) -> Any:
        options, xp, penalty = self._options, self._xp, self._options.repetition_penalty
        if self._bias is not None:
            logits = logits + self._bias
        if penalty != 1:
            logits, recent = xp.array(logits.astype(xp.float32)), self._history[-PENALTY_WINDOW:]  # type: ignore[index]
            seen = logits[:, recent]
            logits[:, recent] = xp.where(seen < 0, seen * penalty, seen / penalty)
        if self._counts is not None:
            seen = xp.minimum(self._counts, 1)
            logits = logits - options.frequency_penalty * self._counts - options.presence_penalty * seen
        return logits + self._no_ending if self._sampled < options.min_tokens else logits

    def _scores(self, logits: Any, token: Any) -> tuple[Any, Any, Any]:
        xp, count = self._xp, self._options.logprobs or 0
        logprobs = logits - logits.max()
        logprobs = logprobs - xp.log(xp.exp(logprobs).sum())
        likeliest = xp.argpartition(-logits, min(count, len(logits) - 1))[:count] if count else token[:0]
        return logprobs[token], likeliest, logprobs[likeliest]


class _DeviceDraw:
    def __init__(self, options: GenerationOptions) -> None:
        self._options, self._temperature = options, mx.array(options.temperature, mx.float32)
        # A key of its own: MLX's global one would let other work change a seeded reply.
        self._key = mx.random.key(secrets.randbits(64) if options.seed is None else options.seed)

    def __call__(self, logits: Any) -> mx.array:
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


class _HostDraw:
    def __init__(self, options: GenerationOptions) -> None:
        self._options, self._random = options, np.random.default_rng(options.seed)

    def __call__(self, logits: Any) -> Any:
        if not np.isfinite(top := logits.max()):
            return logits.argmax(axis=-1)
        tokens = self.allowed(logits := logits[0] - top)
        # In float64, or a sum of many small weights would lose the last of them.
        totals = np.exp((logits if tokens is None else logits[tokens]) / self._options.temperature).cumsum(dtype=float)
        place = totals.searchsorted([self._random.random() * totals[-1]], side="right")
        return place if tokens is None else tokens[place]

    def allowed(self, logits: HostArray) -> HostArray | None:
        """The tokens that pass mlx-lm's filters, or None for all. The largest logit is 0."""
        top_p, top_k, min_p = self._options.top_p, self._options.top_k, self._options.min_p
        if top_p == 1 and min_p == 0 and not 0 < top_k < len(logits):
            return None
        weights = np.exp(logits)
        total = weights.sum(dtype=float)
        # Tokens below the second bound cannot together reach what top_p leaves out.
        tokens = np.flatnonzero(weights >= max(min_p, (1 - top_p) * total / len(logits)))
        if 0 < top_k < len(tokens):
            tokens = tokens[np.argpartition(logits[tokens], -top_k)[-top_k:]]
        if top_p < 1:
            tokens = tokens[np.argsort(-logits[tokens])]
            tokens = tokens[: weights[tokens].cumsum(dtype=float).searchsorted(top_p * total) + 1]
        return tokens
