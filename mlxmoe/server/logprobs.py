"""Tokens with their log-probabilities, as OpenAI reports them."""

from dataclasses import dataclass
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.stats import Chunk
from mlxmoe.text.detokenizer import spell

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


@dataclass(frozen=True)
class Scored:
    spelling: bytes  # which may be part of a character
    logprob: float
    likeliest: tuple["Scored", ...] = ()
    offset: int = 0  # characters of the choice's text before it

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="backslashreplace")

    def entry(self) -> dict[str, Any]:
        return {"token": self.text, "logprob": self.logprob, "bytes": list(self.spelling)}


def score(chunk: Chunk, offset: int, tokenizer: TokenizerWrapper) -> tuple[Scored, ...]:
    """Nothing, if it was not asked for or the token only ends the reply."""
    if chunk.logprob is None or chunk.token in tokenizer.eos_token_ids:
        return ()
    likeliest = tuple(Scored(spell(token, tokenizer), max(value, IMPOSSIBLE)) for token, value in chunk.top_logprobs)
    return (Scored(spell(chunk.token, tokenizer), max(chunk.logprob, IMPOSSIBLE), likeliest, offset),)
