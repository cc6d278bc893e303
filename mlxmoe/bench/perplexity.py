"""Scores a text twice: in chunks, as a prompt is read, and a token at a time, as a reply is written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from mlxmoe.bench.ours import decode_together
from mlxmoe.errors import ComputeError, ContextError, OptionError
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.memory.chunks import CHUNK
from mlxmoe.model import Model

TOKENS = 512

Sequences = Sequence[Sequence[int]]  # of one length; each token but the first is scored


@dataclass(frozen=True)
class Perplexity:
    tokens: int  # that were scored
    prefill: float  # which routers leave dense
    decode: float
    batch_size: int = 1

    def __str__(self) -> str:
        return (
            f"{self.prefill:.3f} by prefill, {self.decode:.3f} by decode "
            f"({self.decode / self.prefill - 1:+.2%}), over {self.tokens:,} tokens"
        ) + f" in {self.batch_size} sequences" * (self.batch_size > 1)


def perplexity(model: Model, text: str, max_tokens: int = TOKENS, batch_size: int = 1) -> Perplexity:
    """The sequences are consecutive pieces of the text, of up to `max_tokens` each."""
    sequences = pieces(model, text, max_tokens + 1, batch_size)[:batch_size]
    if not sequences:
        each = f" for each of the {batch_size} sequences" * (batch_size > 1)
        raise OptionError(f"The text is too short to score. Give at least two tokens of it{each}.")
    length = len(sequences[0]) - 1
    if length > (limit := model.stats().context_limit):
        raise ContextError(f"{length:,} tokens do not fit in the context of {limit:,}. Lower --max-tokens.")
    by_prefill, by_decode = prefill_perplexity(model, sequences), decode_perplexity(model, sequences)
    return Perplexity(length * batch_size, by_prefill, by_decode, batch_size)


def pieces(model: Model, text: str, longest: int, fewest: int) -> list[list[int]]:
    """The text in equal pieces, each opened as the model expects a text to be. None if there would be too few."""
    ids = list(model.tokenizer.encode(text, verbose=False))
    opening = ids[:1] if ids[:1] == [model.tokenizer.bos_token_id] else []
    body = ids[len(opening) :]
    length = min(longest - len(opening), len(body) // fewest)
    if len(opening) + length < 2:
        return []
    return [opening + body[at : at + length] for at in range(0, len(body) - length + 1, length)]


def prefill_perplexity(model: Model, sequences: Sequences) -> float:
    losses = []
    for ids in sequences:
        cache, inputs = model.new_cache(), ids[:-1]
        # A last token on its own would take the decode path.
        starts = [at - (0 < at == len(inputs) - 1) for at in range(0, len(inputs), CHUNK)]
        for start, end in zip(starts, [*starts[1:], len(inputs)], strict=True):
            losses += _losses(np.asarray(model.forward(inputs[start:end], cache)), ids[start + 1 : end + 1])
    return _perplexity(losses)


def decode_perplexity(model: Model, sequences: Sequences, on_step: Callable[[], object] = lambda: None) -> float:
    """The sequences decode together."""
    caches, columns, losses = [model.new_cache() for _ in sequences], list(zip(*sequences, strict=True)), []
    for tokens, following in pairwise(columns):
        losses += _losses(np.asarray(decode_together(model, tokens, caches)), following)
        on_step()
    return _perplexity(losses)


def _losses(logits: HostArray, following: Sequence[int]) -> list[float]:
    losses = []
    for row, token in zip(logits, following, strict=True):
        top = row.max()
        losses.append(np.log(np.exp(row - top).sum(dtype=np.float64)) + top - row[token])
    return losses


def _perplexity(losses: Sequence[float]) -> float:
    result = float(np.exp(np.mean(losses)))
    if not np.isfinite(result):
        raise ComputeError(
            "The perplexity is not a number. The weights may be damaged, or float16 may have overflowed: "
            "try the dtype bfloat16 or float32."
        )
    return result
