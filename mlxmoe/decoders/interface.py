"""What the engine asks of a decoder."""

from collections.abc import Sequence
from typing import Any, Protocol

import mlx.core as mx

from mlxmoe.kv.cache import Cache


class Decoder(Protocol):
    def make_cache(self) -> list[Any]:
        """The empty caches of one sequence."""

    def can_drop_draft(self, cache: Cache) -> bool:
        """Whether a draft's wrong guesses can be cut off the cache."""

    def __call__(self, tokens: Sequence[Any], caches: Sequence[Cache]) -> mx.array:
        """Add each sequence's tokens to its cache. Returns the logits of all the tokens, if the pass wants them."""
