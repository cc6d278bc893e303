"""Tokens with their log-probabilities, as OpenAI reports them."""

from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.stats import Chunk
from mlxmoe.text.detokenizer import spell

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
KEPT_SPELLINGS = 16_384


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


class Scorer:
    """Spells out the tokens of chunks' logprobs. It remembers spellings, since it runs on the event loop."""

    def __init__(self, tokenizer: TokenizerWrapper) -> None:
        self._end_tokens = tokenizer.eos_token_ids
        self._spell = lru_cache(KEPT_SPELLINGS)(partial(spell, tokenizer=tokenizer))

    def score(self, chunk: Chunk) -> list[Scored]:
        """A chunk's token with its logprobs. Empty if they were not asked for, or the token only ends the reply."""
        if chunk.logprob is None or chunk.token in self._end_tokens:
            return []
        likeliest = tuple(Scored(self._spell(token), max(value, IMPOSSIBLE)) for token, value in chunk.top_logprobs)
        return [Scored(self._spell(chunk.token), max(chunk.logprob, IMPOSSIBLE), likeliest)]
