"""Turns generated tokens into text that is safe to show at once."""

import codecs
import re
from collections.abc import Sequence

from mlx_lm.tokenizer_utils import TokenizerWrapper
from transformers.convert_slow_tokenizer import bytes_to_unicode

INCOMPLETE = "\ufffd"
CONTEXT = 16  # of a prompt's last tokens, that are looked at
_BYTES = {character: byte for byte, character in bytes_to_unicode().items()}  # type: ignore[no-untyped-call]


def decode(tokenizer: TokenizerWrapper, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


def spell(token: int, tokenizer: TokenizerWrapper, after: int | None = None) -> bytes:
    """What the token adds to a text, which may be part of a character. Its spacing can depend on the token before."""
    before = [token if after is None else after]
    text = decode(tokenizer, [*before, token])[len(decode(tokenizer, before)) :]
    if INCOMPLETE not in (text if after is not None and text else decode(tokenizer, [token])):
        return text.encode()
    piece = tokenizer.convert_ids_to_tokens(token) or ""
    if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
        return bytes.fromhex(byte[1])
    return bytes(map(_BYTES.__getitem__, piece)) if _BYTES.keys() >= set(piece) else text.encode()


def spell_all(tokenizer: TokenizerWrapper, count: int) -> list[bytes]:
    """`spell` for each of the first `count` tokens, in mid-text. Those that only the model has are empty."""
    before = tokenizer.encode("a", add_special_tokens=False)[-1]
    size, known = len(decode(tokenizer, [before])), min(count, len(tokenizer))
    pairs = [[before, token] for token in range(known)]
    if hasattr(tokenizer, "backend_tokenizer"):
        texts = tokenizer.backend_tokenizer.decode_batch(pairs, skip_special_tokens=False)
    else:
        texts = [decode(tokenizer, pair) for pair in pairs]
    spelled = [
        spell(n, tokenizer, before) if INCOMPLETE in text else text[size:].encode() for n, text in enumerate(texts)
    ]
    return spelled + [b""] * (count - known)


class Detokenizer:
    """Yields whole characters only, which add up to what the tokens spell after the prompt.

    mlx-lm's own drops a reply's leading space, which a plain completion needs.
    """

    def __init__(self, tokenizer: TokenizerWrapper, prompt: Sequence[int]) -> None:
        self._tokenizer, self._characters = tokenizer, codecs.getincrementaldecoder("utf-8")("replace")
        self._last: int | None = None  # the last token that spelled whole characters
        self._opens_text = False
        for token in prompt[-CONTEXT:]:  # it may end in mid-character
            self.add(token)
        self._opens_text = list(prompt) == [tokenizer.bos_token_id]

    def add(self, token: int) -> str:
        spelling = spell(token, self._tokenizer, self._last)
        if self._opens_text and INCOMPLETE not in (alone := decode(self._tokenizer, [token])):
            spelling = alone.encode()  # without the space that some vocabularies put before every text
        self._opens_text = False
        if spelling and spelling.decode(errors="ignore").encode() == spelling:
            self._last = token
        return self._characters.decode(spelling)

    def flush(self) -> str:
        """Bytes that never became a character are shown as one replacement."""
        return self._characters.decode(b"", final=True)


class StopStrings:
    """Holds back whatever may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None

    def add(self, text: str) -> tuple[str, bool]:
        """The text that can be shown, and whether a stop string has ended the reply."""
        text = self.held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, (cut, self.found) = "", min(found)
            return text[:cut], True
        cut = len(text) - unfinished_length(text, self._stops)
        self.held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held


def unfinished_length(text: str, markers: Sequence[str]) -> int:
    """The length of the longest ending of `text` that is the beginning of a marker."""
    sizes = range(min(len(text), max(map(len, markers), default=0)), 0, -1)
    return next((size for size in sizes if any(marker.startswith(text[-size:]) for marker in markers)), 0)
