"""The key/value cache of Llama 4's chunked attention."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ChunkedKVCache


class ChunkedCache(ChunkedKVCache):
    """mlx-lm's, except that old keys are dropped at the layer's next write.

    The model trims every layer as a call begins, when earlier pieces of the same pass may still need those keys.
    """

    def __init__(self, chunk_size: int) -> None:
        super().__init__(chunk_size)  # type: ignore[no-untyped-call]
        self.first_held = 0  # the position of the first key in the arrays

    def maybe_trim_front(self) -> None:
        self.start_position = max(0, self.offset - self.chunk_size)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        self.start_position = self.first_held
        super().maybe_trim_front()  # type: ignore[no-untyped-call]
        self.first_held = self.start_position
        return super().update_and_fetch(keys, values)  # type: ignore[no-untyped-call]


def with_late_trimming(caches: list[Any]) -> list[Any]:
    """Empty caches, with the chunked ones replaced."""
    return [ChunkedCache(cache.chunk_size) if type(cache) is ChunkedKVCache else cache for cache in caches]
