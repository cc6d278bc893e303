"""Times a loaded model's decoding under two sets of options, in turn, so that the machine's drift falls on both."""

import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from mlxmoe import api
from mlxmoe.bench.texts import PASSAGE
from mlxmoe.loader.tuning import Choices
from mlxmoe.model import Model, engine_of
from mlxmoe.stats import Chunk

STRETCH = 0.2  # seconds of decoding that make one sample, or one token if that is longer
PROMPT_TOKENS = 2  # a streamed model would take long over more
REPLY_TOKENS = 512
CHECKED_TOKENS = (4, 32)  # the least and most, of the greedy reply that every choice must give
LEAST_STRETCHES = 4  # after a pool has been made anew
# Student's t for 95%, on both sides, by the least degrees of freedom that it holds for.
T_95 = {1: 12.71, 2: 4.31, 3: 3.19, 4: 2.78, 5: 2.58, 7: 2.37, 10: 2.23, 15: 2.14, 30: 2.05}


@dataclass
class Comparison:
    """Of decoding speed, with some changes to the options over that without."""

    log_ratios: list[float] = field(default_factory=list)  # of pairs of stretches
    same_tokens: bool = True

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
        self._steps = self._timed_steps()
        self._expected: list[int] = []
        self._usual_speeds: list[float] = []

    @property
    def usual_speed(self) -> float:
        return statistics.median(self._usual_speeds)

    def warm_up(self, least: float, most: float) -> None:
        """For so many seconds, until the pool has filled. Then it makes the reply that every choice must give."""
        started, is_full = time.monotonic(), False
        while not self._usual_speeds or time.monotonic() - started < (least if is_full else most):
            self._stretch(min(STRETCH, least))
            stats = self._model.stats()
            is_full = stats.placement == "mapped" or stats.bytes_read >= 0.9 * stats.expert_bytes
        fewest, longest = CHECKED_TOKENS
        self._expected = self._greedy(min(max(fewest, int(self.usual_speed * least / 20)), longest))

    def compare(self, changes: Choices, seconds: float, result: Comparison) -> None:
        """Adds to `result`. It makes at least one round, in the order ABBA."""
        started, stretch = time.monotonic(), min(STRETCH, seconds / 16)
        turn = seconds / 8 if rebuilds_pool(changes) else None
        for rounds in count(1):
            usual = self._turn({}, stretch, turn)
            changed = self._turn(changes, stretch, turn)
            if not result.log_ratios:
                result.same_tokens = self._greedy(len(self._expected)) == self._expected
            changed += self._turn(changes, stretch, turn)
            usual += self._turn({}, stretch, turn)
            result.log_ratios += [math.log(a / b) for a, b in zip(changed, usual, strict=False)]
            if (time.monotonic() - started) * (rounds + 0.5) / rounds > seconds:
                return

    def _turn(self, changes: Choices, stretch: float, seconds: float | None) -> list[float]:
        """The speeds of one stretch; or of several, for `seconds`, as a pool takes too long to fill for just one."""
        if changes != self._changes:
            self._changes = changes
            engine = engine_of(self._model)
            engine.thread.call(engine.runner.reconfigure, changes)
            if seconds is not None or self._model.stats().placement == "mapped":
                next(self._steps)  # which settles the pool, or was given to the GPU before the switch
        until, speeds = time.monotonic() + (seconds or 0), [self._stretch(stretch)]
        while seconds is not None and (time.monotonic() < until or len(speeds) < LEAST_STRETCHES):
            speeds.append(self._stretch(stretch))
        return speeds

    def _stretch(self, seconds: float) -> float:
        times = [next(self._steps)]
        while sum(times) < seconds:
            times.append(next(self._steps))
        self._on_stretch()
        if not self._changes:
            self._usual_speeds.append(len(times) / sum(times))
        return len(times) / sum(times)

    def _greedy(self, tokens: int) -> list[int]:
        self._steps = self._timed_steps()  # which ends the open reply; it would decode along with this one
        return [chunk.token for chunk in self._reply(self._text[:PROMPT_TOKENS], tokens)]

    def _reply(self, prompt: list[int], tokens: int, **options: Any) -> Iterator[Chunk]:
        return api.stream_generate(
            self._model, prompt, max_tokens=tokens, min_tokens=tokens, speculate=False, **options
        )

    def _timed_steps(self) -> Iterator[float]:
        """The seconds that each token takes. They are sampled, since a greedy reply that repeats flatters a cache."""
        tokens = min(REPLY_TOKENS, self._model.stats().context_limit - PROMPT_TOKENS)
        for seed in self._seeds:
            start = seed * 37 % (len(self._text) - PROMPT_TOKENS)
            prompt = self._text[start : start + PROMPT_TOKENS]
            chunks = self._reply(prompt, tokens, temperature=1)  # with a seed, less would be compiled
            next(chunks)  # the first is prefill's, and the last starts no further step
            for _ in range(tokens - 2):
                started = time.perf_counter()
                next(chunks)
                yield time.perf_counter() - started
            next(chunks)
