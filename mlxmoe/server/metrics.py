"""What /metrics tells Prometheus."""

from collections.abc import Generator, Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

import mlxmoe

# Name: the field of `Stats`, and help.
GAUGES = {
    "context_limit_tokens": ("context_limit", "The most tokens in a prompt and its reply"),
    "prefill_tokens_per_second": ("prefill_tok_s", "Of the latest reply"),
    "decode_tokens_per_second": ("decode_tok_s", "Of the latest reply"),
    "memory_bytes": ("memory_bytes", "Of the whole process"),
    "peak_memory_bytes": ("peak_memory_bytes", "Of the whole process"),
    "shared_bytes": ("shared_bytes", "Weights other than the experts"),
    "expert_bytes": ("expert_bytes", "Mapped experts, or the pool that streamed ones are read into"),
    "kv_bytes": ("kv_bytes", "Key/value caches"),
}
COUNTERS = {
    "expert_hits": ("expert_hits", "Experts that were in memory when wanted, or being read ahead"),
    "expert_resident_hits": ("resident_hits", "Those of the hits that were already in memory, and cost no read"),
    "expert_misses": ("expert_misses", "Experts that had to be read on demand"),
    "read_bytes": ("bytes_read", "Of streamed experts"),
    "read_seconds": ("read_s", "Time with at least one read under way"),
}
FIRST_TOKEN_SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, model: mlxmoe.Model) -> None:
        self._model = model
        self.registry = ours = CollectorRegistry()
        ours.register(self)
        self.requests = Counter("mlxmoe_requests", "Completion requests that have ended", ["status"], registry=ours)
        self.in_progress = Gauge("mlxmoe_requests_in_progress", "Running or waiting", registry=ours)
        self._replies = Gauge("mlxmoe_replies_in_progress", "Choices that the engine has in hand", registry=ours)
        self._prompt = Counter("mlxmoe_prompt_tokens", "Of replies that have begun", registry=ours)
        self._cached = Counter("mlxmoe_cached_tokens", "Prompt tokens that were not computed again", registry=ours)
        self._generated = Counter("mlxmoe_generated_tokens", "Of all replies", registry=ours)
        self._first_token = Histogram(
            "mlxmoe_first_token_seconds", "Time to a reply's first token", buckets=FIRST_TOKEN_SECONDS, registry=ours
        )

    def count(self, chunks: Iterator[mlxmoe.Chunk]) -> Generator[mlxmoe.Chunk, None, None]:
        with self._replies.track_inprogress():
            for chunk in chunks:
                if chunk.stats.generated_tokens == 1:
                    self._prompt.inc(chunk.stats.prompt_tokens)
                    self._cached.inc(chunk.stats.cached_tokens)
                    self._first_token.observe(chunk.stats.first_token_s)
                self._generated.inc()
                yield chunk

    def collect(self) -> Iterator[Metric]:
        stats = self._model.stats()
        for family, rows in ((GaugeMetricFamily, GAUGES), (CounterMetricFamily, COUNTERS)):
            for name, (field, text) in rows.items():
                yield family(f"mlxmoe_{name}", text, getattr(stats, field))
