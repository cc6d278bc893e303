"""Times a loaded model's decoding under two sets of options, in turn, so that the machine's drift falls on both."""

import math
import statistics
import time
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from itertools import count

from mlxmoe import api
from mlxmoe.bench.texts import PASSAGE
from mlxmoe.generation.model import Model
from mlxmoe.models.tuning import Choices

STRETCH = 0.2  # seconds of decoding that make one sample, or one token if that is longer
PROMPT_TOKENS = 2  # a streamed model would take long over more
REPLY_TOKENS = 512
# Student's t for 95%, on both sides, by the least degrees of freedom that it holds for.
T_95 = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 7: 2.37, 10: 2.23, 15: 2.14, 30: 2.05}


@dataclass
class Comparison:
    """Of decoding speed, with some changes to the options over that without."""

    log_ratios: list[float] = field(default_factory=list)  # of pairs of stretches

    @property
    def ratio(self) -> float:
        return math.exp(statistics.fmean(self.log_ratios))

    @property
    def noise(self) -> float:
        """The true ratio is within a factor of 1 + this, with 95% confidence."""
        pairs = len(self.log_ratios)
        t = min(value for freedom, value in T_95.items() if freedom < pairs)
        return math.expm1(t * statistics.stdev(self.log_ratios) / math.sqrt(pairs))


def rebuilds_pool(changes: Choices) -> bool:
    return "cache" in changes or "direct_io" in changes


class Timer:
    def __init__(self, model: Model, on_stretch: Callable[[], object]) -> None:
        self._model, self._on_stretch = model, on_stretch
        self._text: list[int] = model.tokenizer.encode(PASSAGE)
        self._seeds = count()
        self._changes: Choices = {}

    def _switch(self, changes: Choices) -> bool:
        """Returns whether the pool has been made anew."""
        before, self._changes = self._changes, changes
        if changes != before:
            self._model._reconfigure(changes)
        return changes != before and (rebuilds_pool(changes) or rebuilds_pool(before))

    def greedy(self, changes: Choices, tokens: int) -> list[int]:
        self._switch(changes)
        chunks = api.stream_generate(self._model, self._text[:PROMPT_TOKENS], max_tokens=tokens, min_tokens=tokens)
        return [chunk.token for chunk in chunks]

    def warm_up(self, seconds: float) -> float:
        """Returns the last tokens a second."""
        with closing(self._steps()) as steps:
            until = time.monotonic() + seconds
            while True:
                speed = self._stretch(steps, min(STRETCH, seconds))
                if time.monotonic() > until:
                    return speed

    def compare(self, changes: Choices, seconds: float, result: Comparison) -> None:
        """Adds to `result`. It makes at least two rounds, one in each order."""
        started, stretch = time.monotonic(), min(STRETCH, seconds / 16)
        turn = seconds / 6 if rebuilds_pool(changes) else 0  # a pool takes too long to fill for one stretch each
        with closing(self._steps()) as steps:
            for rounds in count(1):
                changed_first = self._changes == changes
                first = self._turn(steps, changes if changed_first else {}, stretch, turn)
                second = self._turn(steps, {} if changed_first else changes, stretch, turn)
                changed, usual = (first, second) if changed_first else (second, first)
                result.log_ratios += [math.log(a / b) for a, b in zip(changed, usual, strict=False)]
                if rounds % 2 == 0 and (time.monotonic() - started) * (rounds + 1) / rounds > seconds:
                    return

    def _turn(
        self, steps: Generator[float, None, None], changes: Choices, stretch: float, seconds: float
    ) -> list[float]:
        if self._switch(changes):
            self._stretch(steps, 2 * stretch)  # for the pool to settle
        elif self._model.stats().placement == "mapped":
            next(steps)  # which a GPU was given before the switch
        until, speeds = time.monotonic() + seconds, [self._stretch(steps, stretch)]
        while time.monotonic() < until:
            speeds.append(self._stretch(steps, stretch))
        return speeds

    def _stretch(self, steps: Generator[float, None, None], seconds: float) -> float:
        times = [next(steps)]
        while sum(times) < seconds:
            times.append(next(steps))
        self._on_stretch()
        return len(times) / sum(times)

    def _steps(self) -> Generator[float, None, None]:
        """The seconds that each token takes. They are sampled, since a greedy reply that repeats flatters a cache."""
        tokens = min(REPLY_TOKENS, self._model.stats().context_limit - PROMPT_TOKENS)
        for seed in self._seeds:
            start = seed * 37 % (len(self._text) - PROMPT_TOKENS)
            prompt = self._text[start : start + PROMPT_TOKENS]
            chunks = api.stream_generate(
                self._model, prompt, max_tokens=tokens, min_tokens=tokens, temperature=1, seed=seed
            )
            next(chunks)  # the first is prefill's, and the last starts no further step
            for _ in range(tokens - 2):
                started = time.perf_counter()
                next(chunks)
                yield time.perf_counter() - started
            next(chunks)
