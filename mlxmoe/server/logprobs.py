"""Tokens with their log-probabilities, as OpenAI reports them."""

import re
from dataclasses import dataclass
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers.convert_slow_tokenizer import bytes_to_unicode

from mlxmoe.stats import Chunk
from mlxmoe.text.detokenizer import INCOMPLETE, decode

IMPOSSIBLE = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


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


def spell(token: int, tokenizer: TokenizerWrapper) -> bytes:
    # Some tokenizers drop the space that begins a text, but not that of a second token.
    alone = decode(tokenizer, [token])
    text = decode(tokenizer, [token, token])[len(alone) :]
    if INCOMPLETE not in alone:
        return text.encode()
    delta = tokenizer.convert_ids_to_tokens(token) or ""  # a model's vocabulary may be padded
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", delta):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTES.__getitem__, delta)) if _BYTES.keys() >= set(delta) else text.encode()
