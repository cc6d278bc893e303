"""Has mlxmoe or mlx-lm do one kind of work, and returns the counts of its steps."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

import mlx.core as mx
import mlx_lm
import numpy as np
from mlx_lm.generate import BatchGenerator, generate_step
from mlx_lm.models.cache import can_trim_prompt_cache, make_prompt_cache, trim_prompt_cache
from mlx_lm.sample_utils import make_sampler

import mlxmoe
from benchmarks.metal_counts.models import Family
from benchmarks.metal_counts.stand_ins import TOKEN, Routing, StandIns
from benchmarks.metal_counts.tally import Tally, summary
from mlxmoe.engine.runner import ModelRunner
from mlxmoe.engine.speculative.costs import DraftCosts
from mlxmoe.engine.speculative.prompt_lookup import PromptLookup
from mlxmoe.kernels.metal import check

TEMPERATURE, TOP_K, TOP_P = 0.7, 20, 0.95
GUESSES = [TOKEN, TOKEN, TOKEN + 1, TOKEN + 1]  # half are wrong, so that a draft has to be taken back in part
WARM_UP = 3  # steps, in which graphs are compiled
CACHED_TOKENS = 2  # whose experts fit in a streamed model's cache: the usual ones stay, and others seldom do


@dataclass(frozen=True)
class Work:
    is_sampled: bool = False
    replies: int = 1
    drafts: bool = False
    streams: bool = False

    @property
    def rows(self) -> int:
        """The tokens in each of its passes."""
        return 1 + len(GUESSES) if self.drafts else self.replies

    @property
    def prompts(self) -> list[list[int]]:
        """Each has its own length, and none shares a prefix."""
        return [[20 + number] * (3 + number) for number in range(self.replies)]


WORKS = {
    "single": Work(),
    "sampled": Work(is_sampled=True),
    "batch16": Work(is_sampled=True, replies=16),
    "draft4": Work(drafts=True),
    "streamed": Work(streams=True),
}


@dataclass
class Counter:
    tally: Tally
    stand_ins: StandIns
    steps: int  # that are averaged
    hit_rate: float
    load_options: dict[str, Any]

    def ours(self, path: Path, family: Family, work: Work) -> dict[str, Any]:
        options = {"backend": "mlx", "experts": "mapped", "keep_awake": False, "on_progress": lambda _: None}
        options["fused_step"] = "on"  # stand-in kernels would fail the trial
        usual_share = 1.0
        if work.streams:
            expert_bytes = mlxmoe.describe(path, backend="mlx").expert_bytes
            cache = CACHED_TOKENS * family.per_token * expert_bytes // family.experts
            options |= {"experts": "streamed", "cache": cache, "warm_start": False}
            usual_share = self.hit_rate
        self.stand_ins.routing = Routing(family.experts, family.per_token, usual_share)
        with (
            mock.patch.object(check, "kernel_error", return_value=0.0),  # no stand-in would pass
            mlxmoe.load(path, **options | self.load_options) as model,
        ):
            return self._generate(model, work)

    def _generate(self, model: mlxmoe.Model, work: Work) -> dict[str, Any]:
        forward = ModelRunner.forward

        def counted_forward(runner: ModelRunner, batch: Any) -> Any:
            if batch.wants_logits:
                self.tally.start_step(sum(map(len, batch.tokens)))
            return forward(runner, batch)

        tokens = (self.steps + WARM_UP + 4) * (work.rows if work.drafts else 1)
        options = {"max_tokens": tokens, "speculate": work.drafts}
        if work.is_sampled:
            options |= {"temperature": TEMPERATURE, "top_k": TOP_K, "top_p": TOP_P}
        if work.streams:
            mlxmoe.generate(model, [TOKEN], max_tokens=WARM_UP, speculate=False)  # which reads the usual experts
        before = model.stats()
        with (
            mock.patch.object(ModelRunner, "forward", counted_forward),
            mock.patch.object(PromptLookup, "guess", lambda _, __, most: (GUESSES[:most], np.ones(4)[:most])),
            mock.patch.object(DraftCosts, "best_length", lambda _, chances, *__, **___: len(chances)),
            mock.patch.object(DraftCosts, "note", lambda *_, **__: None),
            self.tally.counting(),
        ):
            mlxmoe.batch_generate(model, work.prompts, **options)
        figures = self._summary(work)
        if work.streams:
            figures["hit_rate"] = _hit_rate(before, model.stats())
        return figures

    def theirs(self, path: Path, family: Family, work: Work) -> dict[str, Any] | None:
        """None for work that mlx-lm cannot do: streaming, a GGUF file, or a draft with a recurrent state."""
        if work.streams or path.is_file():
            return None
        model, _ = mlx_lm.load(str(path))
        if work.drafts and not can_trim_prompt_cache(make_prompt_cache(model)):
            return None
        sampler = make_sampler(TEMPERATURE, TOP_P, top_k=TOP_K) if work.is_sampled else make_sampler()
        forward = type(model).__call__

        def counted_forward(model: Any, tokens: mx.array, **options: Any) -> mx.array:
            self.tally.start_step(tokens.size)
            return forward(model, tokens, **options)

        steps = self.steps + WARM_UP + 2
        with mock.patch.object(type(model), "__call__", counted_forward), self.tally.counting():
            if work.drafts:
                _verify_drafts(model, work.prompts[0], sampler, steps)
            elif work.replies > 1:
                _decode_batch(model, work.prompts, sampler, steps)
            else:
                list(generate_step(mx.array(work.prompts[0]), model, max_tokens=steps, sampler=sampler))
        return self._summary(work)

    def _summary(self, work: Work) -> dict[str, Any]:
        steps = [step for step in self.tally.steps if step.rows == work.rows][WARM_UP:][: self.steps]
        if len(steps) < self.steps:
            raise RuntimeError(f"Too few passes had {work.rows} tokens: {[step.rows for step in self.tally.steps]}.")
        return summary(steps)


def _hit_rate(before: mlxmoe.Stats, after: mlxmoe.Stats) -> float:
    hits = after.resident_hits - before.resident_hits
    uses = after.expert_hits + after.expert_misses - before.expert_hits - before.expert_misses
    return round(hits / uses, 3)


def _decode_batch(model: Any, prompts: list[list[int]], sampler: Any, steps: int) -> None:
    """With one sampler for all the replies, which mlx-lm then calls once for each step."""
    generator = BatchGenerator(model, max_tokens=steps, sampler=sampler, prefill_batch_size=len(prompts))
    generator.insert(prompts)
    while generator.next_generated():
        pass
    generator.close()


def _verify_drafts(model: Any, prompt: list[int], sampler: Any, steps: int) -> None:
    """What mlx-lm's speculative decoding asks of the large model. Its draft model is not counted."""
    cache = make_prompt_cache(model)
    mx.eval(model(mx.array([prompt]), cache=cache))
    for _ in range(steps):
        logits = model(mx.array([[TOKEN, *GUESSES]]), cache=cache)[0]
        sampler(logits - mx.logsumexp(logits, axis=-1, keepdims=True)).tolist()
        trim_prompt_cache(cache, GUESSES.count(TOKEN + 1))
