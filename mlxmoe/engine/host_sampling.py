"""`Sampler` in NumPy, for logits that a processor has made. MLX would sort the whole vocabulary there."""

from collections import Counter, deque
from collections.abc import Collection

import numpy as np

from mlxmoe.engine.sampler import PENALTY_WINDOW, SamplerOutput
from mlxmoe.kernels.dtypes import Host
from mlxmoe.options import GenerationOptions


class HostSampler:
    def __init__(self, options: GenerationOptions, prompt: list[int], ends: Collection[int]) -> None:
        self._options, self._ends = options, list(ends)
        self._recent = deque(prompt, PENALTY_WINDOW)
        self._random = np.random.default_rng(options.seed)
        self._counts: Counter[int] = Counter()  # of the tokens picked
        self._picked = 0

    def __call__(self, given: Host) -> SamplerOutput:
        """Logits are [1, vocabulary]."""
        options = self._options
        logits = given[0].copy()
        if options.repetition_penalty != 1:
            recent = logits[list(self._recent)]
            penalized = np.where(recent < 0, recent * options.repetition_penalty, recent / options.repetition_penalty)
            logits[list(self._recent)] = penalized
        if self._counts and (options.presence_penalty or options.frequency_penalty):
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= options.frequency_penalty * counts + options.presence_penalty
        if self._picked < options.min_tokens:
            logits[self._ends] = -np.inf
        token = int(logits.argmax())
        if not options.is_greedy and np.isfinite(logits[token]):
            token = self._draw(logits - logits[token])
        self._recent.append(token)
        self._picked += 1
        self._counts[token] += 1
        scores = None if options.logprobs is None else _scores(given[0], token, options.logprobs)
        return SamplerOutput(np.array([token]), given.max(), scores)

    def _draw(self, logits: Host) -> int:
        """The largest logit is 0."""
        tokens = self._allowed(logits)
        # In float64, or a sum of many small weights would lose the last of them.
        totals = np.exp((logits if tokens is None else logits[tokens]) / self._options.temperature).cumsum(dtype=float)
        place = int(totals.searchsorted(self._random.random() * totals[-1], side="right"))
        return place if tokens is None else int(tokens[place])

    def _allowed(self, logits: Host) -> Host | None:
        """The tokens that pass mlx-lm's filters, or None for all. Each filter keeps some of the likeliest."""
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


def _scores(logits: Host, token: int, count: int) -> tuple[Host, Host, Host]:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum(dtype=float))
    likeliest = np.argpartition(-logits, min(count, len(logits) - 1))[:count] if count else np.zeros(0, int)
    return logprobs[[token]], likeliest, logprobs[likeliest]
