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

    @property
    def text(self) -> str:
        return self.spelling.decode(errors="backslashreplace")

    def entry(self) -> dict[str, Any]:
        return {"token": self.text, "logprob": self.logprob, "bytes": list(self.spelling)}

    def entry_with_others(self) -> dict[str, Any]:
        return self.entry() | {"top_logprobs": [other.entry() for other in self.likeliest]}


def score(chunk: Chunk, tokenizer: TokenizerWrapper) -> tuple[Scored, ...]:
    """Nothing, if it was not asked for or the token only ends the reply."""
    if chunk.logprob is None or chunk.token in tokenizer.eos_token_ids:
        return ()
    likeliest = tuple(Scored(spell(token, tokenizer), max(value, IMPOSSIBLE)) for token, value in chunk.top_logprobs)
    return (Scored(spell(chunk.token, tokenizer), max(chunk.logprob, IMPOSSIBLE), likeliest),)
