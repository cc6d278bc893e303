"""What the engine asks of a decoder."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from mlxmoe.kv.cache import Cache


class Positions(NamedTuple):
    """The positions by which RoPE rotates some tokens. A token still attends to those before it in its cache."""

    values: mx.array  # integers, [axes, tokens]; an image has the axes time, row and column
    axis_of_pair: tuple[int, ...] = ()  # the axis that each rotated pair of channels follows; by default, the first


class Inputs(NamedTuple):
    """What one sequence brings to a pass besides its tokens, which some families still read."""

    embeddings: mx.array | None = None  # [tokens, width], for the token table's rows, before any scaling
    positions: Positions | None = None  # by default, the tokens' places in their cache

    def between(self, start: int, end: int) -> "Inputs":
        """The inputs of some of the tokens."""
        embeddings = None if self.embeddings is None else self.embeddings[start:end]
        if self.positions is None:
            return Inputs(embeddings)
        return Inputs(embeddings, self.positions._replace(values=self.positions.values[:, start:end]))


class Outputs(NamedTuple):
    """The results of a pass, with a row for each token of each sequence in turn."""

    logits: mx.array  # only if the pass wants them
    hidden: mx.array  # what the output matrix is applied to, after the final norm


class Decoder(Protocol):
    def make_cache(self) -> list[Any]:
        """The empty caches of one sequence."""

    def can_drop_draft(self, cache: Cache) -> bool:
        """Whether a draft's wrong guesses can be cut off the cache."""

    def __call__(self, tokens: Sequence[Any], caches: Sequence[Cache]) -> mx.array:
        """Add each sequence's tokens to its cache. Returns the logits of all the tokens, if the pass wants them."""

    def forward(self, tokens: Sequence[Any], caches: Sequence[Cache], inputs: Sequence[Inputs]) -> Outputs:
        """The same pass, with each sequence's embeddings and positions, and with hidden states among its results."""
