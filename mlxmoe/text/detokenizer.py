"""Turns generated tokens into text that is safe to show at once."""

from collections.abc import Sequence

from mlx_lm.tokenizer_utils import TokenizerWrapper

INCOMPLETE = "\ufffd"
MAX_HELD = 16  # tokens; bytes that are still no character after this many never will be


def decode(tokenizer: TokenizerWrapper, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, clean_up_tokenization_spaces=False))


class Detokenizer:
    """Yields whole characters only, which add up to what decoding all the tokens gives.

    mlx-lm's own drops a reply's leading space, which a plain completion needs.
    """

    def __init__(self, tokenizer: TokenizerWrapper) -> None:
        self._tokenizer = tokenizer
        self._before: list[int] = []  # the tokens last shown, since a token's spacing depends on what precedes it
        self._held: list[int] = []
        self._shown = 0  # characters of the two together

    def add(self, token: int) -> str:
        self._held.append(token)
        text = decode(self._tokenizer, self._before + self._held)
        whole = text.rstrip(INCOMPLETE) if len(self._held) < MAX_HELD else text
        new = whole[self._shown :]
        self._shown += len(new)
        if whole == text:
            self._before = self._held if new or not self._before else (self._before + self._held)[-MAX_HELD:]
            self._held = []
            self._shown = len(decode(self._tokenizer, self._before))
        return new


class StopStrings:
    """Holds back whatever may turn out to be the start of a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._held = ""

    def add(self, text: str) -> tuple[str, bool]:
        """The text that can be shown, and whether a stop string has ended the reply."""
        text = self._held + text
        found = [at for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self._held = ""
            return text[: min(found)], True
        cut = len(text) - unfinished_length(text, self._stops)
        self._held = text[cut:]
        return text[:cut], False

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


def unfinished_length(text: str, markers: Sequence[str]) -> int:
    """The length of the longest ending of `text` that is the beginning of a marker."""
    sizes = range(min(len(text), max(map(len, markers), default=0)), 0, -1)
    return next((size for size in sizes if any(marker.startswith(text[-size:]) for marker in markers)), 0)
