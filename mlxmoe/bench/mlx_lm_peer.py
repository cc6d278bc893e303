"""Runs a job on mlx-lm, with the folder that mlxmoe runs."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx_lm.generate import stream_generate, wired_limit
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.sample_utils import make_sampler
from mlx_lm.utils import load_model

from mlxmoe import api
from mlxmoe.bench.timing import SAMPLING, time_job, time_sampling
from mlxmoe.bench.workload import Job, Run
from mlxmoe.errors import CheckpointError

PREFILL_STEP = 2048  # its own default


class MlxLm:
    def __init__(self, folder: Path, needs_text: bool) -> None:
        try:
            self.model: Any = load_model(folder)[0]
        except Exception as error:  # it raises all kinds
            raise CheckpointError(f"mlx-lm cannot open {folder}: {error!s:.200}. Leave out --mlx-lm.") from None
        if needs_text:
            self._tokenizer = api.load_tokenizer(folder)
            self._tokenizer.eos_token_ids.clear()  # so that every reply has its full length

    def greedy(self, ids: list[int], count: int) -> Iterator[str]:
        return (piece.text for piece in stream_generate(self.model, self._tokenizer, ids, max_tokens=count))

    def sampled(self, ids: list[int], count: int) -> Iterator[str]:
        sampler = make_sampler(SAMPLING["temperature"], SAMPLING["top_p"], top_k=int(SAMPLING["top_k"]))
        pieces = stream_generate(self.model, self._tokenizer, ids, max_tokens=count, sampler=sampler)
        return (piece.text for piece in pieces)

    def forget(self, prompts: Sequence[list[int]]) -> None:
        """It keeps nothing between replies."""

    def new_cache(self) -> Any:
        return make_prompt_cache(self.model)

    def prefill(self, ids: Sequence[int], cache: Any) -> None:
        for start in range(0, len(ids), PREFILL_STEP):
            self.model(mx.array([list(ids[start : start + PREFILL_STEP])]), cache=cache)
            mx.eval([layer.state for layer in cache])

    def fan_out(self, cache: Any, count: int) -> Callable[[list[int]], object]:
        if not all(hasattr(layer, "merge") for layer in cache):
            raise CheckpointError("mlx-lm cannot decode this model in batches. Leave out --mlx-lm.")
        merged = [layer.merge([layer] * count) for layer in cache]
        mx.eval([layer.state for layer in merged])
        return lambda ids: mx.eval(self.model(mx.array(ids)[:, None], cache=merged))

    def step(self, token: int, cache: Any) -> None:
        mx.eval(self.model(mx.array([[token]]), cache=cache))

    def stats(self) -> None:
        return None


def run(folder: Path, job: Job) -> Run:
    subject = MlxLm(folder, needs_text=bool(job.prompts))
    with wired_limit(subject.model):  # as its own generation has
        samples = time_job(subject, job)
        time_sampling(subject, job, samples)
    return {"samples": samples}
