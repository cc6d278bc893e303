"""Runs a job on mlxmoe, through its public interface."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from itertools import islice
from typing import Any

from mlxmoe import api
from mlxmoe.bench.timing import time_job
from mlxmoe.bench.workload import Job, Run
from mlxmoe.model import Model


class Mlxmoe:
    def __init__(self, model: Model) -> None:
        self._model = model
        self.new_cache, self.prefill, self.stats = model.new_cache, model.prefill, model.stats

    def greedy(self, ids: list[int], count: int) -> Iterator[str]:
        # One more is asked for than is taken: a reply's last token starts no further step, and so would seem quick.
        chunks = api.stream_generate(self._model, ids, max_tokens=count + 1, min_tokens=count + 1)
        return (chunk.text for chunk in islice(chunks, count))

    def forget(self, prompts: Sequence[list[int]]) -> None:
        # A model keeps its last reply's cache, and chat prompts all begin alike.
        starts = {ids[0] for ids in prompts}
        api.generate(self._model, [min(set(range(len(starts) + 1)) - starts)], max_tokens=1)

    def fan_out(self, cache: Any, count: int) -> Callable[[list[int]], object]:
        caches = [cache, *(self._model._copy(cache) for _ in range(count - 1))]
        return lambda ids: self._model._step(ids, caches)

    def step(self, token: int, cache: Any) -> None:
        self._model.forward([token], cache)


def run(source: str, options: dict[str, Any], job: Job) -> Run:
    with api.load(source, on_progress=lambda _: None, **options) as model:
        samples = time_job(Mlxmoe(model), job)
        stats, tuned = model.stats(), model._engine.network.tuned
    facts = {"backend": stats.backend, "placement": stats.placement, "expert_bytes": stats.expert_bytes}
    facts |= {"direct_io": stats.direct_io, "tuned": tuned}
    return facts | {"ranks": list(map(asdict, stats.ranks)), "samples": samples}
