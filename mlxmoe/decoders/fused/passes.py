"""What the instructions of a fused step are told about the pass that they are in."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import mlx.core as mx

from mlxmoe.kernels.interface import ExpertKernel


class PassShape(NamedTuple):
    """All that a pass's graph depends on, apart from its arrays. Several sequences have one token each."""

    sequences: int
    tokens: int  # of each sequence
    must_repeat: bool

    @property
    def rows(self) -> int:
        return self.sequences * self.tokens

    @property
    def is_by_row(self) -> bool:
        """True for a draft whose tokens must get the very bits that single steps would give them."""
        return self.must_repeat and self.tokens > 1


class AttentionLayer(NamedTuple):
    leaf: int  # the cache that it reads, among a sequence's `leaves`
    window: int  # tokens that it looks back, or 0 for all
    sinks: mx.array | None
    latent_size: int  # of latent attention, whose cache has these channels as its keys, and the rotated ones as values


class Attention(Protocol):
    """The keys and values of a pass's sequences. Arrays are [tokens, head, 1, channel]."""

    def append(self, leaf: int, keys: mx.array, values: mx.array, windows: Sequence[int]) -> None:
        """`windows` are those of all the layers that will read this cache."""

    def attend(self, layer: AttentionLayer, queries: mx.array) -> mx.array:
        """The queries are already scaled."""


class RunExperts(Protocol):
    def __call__(self, layer: int, x: mx.array, experts: mx.array, /) -> mx.array: ...


class Row(NamedTuple):
    """What the modules that fall back to the library's code need for one token."""

    leaves: Sequence[Any]  # of its sequence
    carried: dict[Any, Any]  # what one of those modules leaves for a later one


class Pass(NamedTuple):
    shape: PassShape
    attention: Attention
    run_experts: RunExperts
    rows: Sequence[Row]


def run_mapped(kernels: Sequence[ExpertKernel], layer: int, x: mx.array, experts: mx.array) -> mx.array:
    return kernels[layer](x, experts)
