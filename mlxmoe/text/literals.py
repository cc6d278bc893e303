"""Reads a value in JSON, or in Python's or Gemma's notation, and gives it as JSON while it arrives."""

import re

from mlxmoe.text.call_syntax import GEMMA_QUOTE, as_json
from mlxmoe.text.scanner import Give, Malformed, Scanner, Waits

MOST_DEPTH = 128
QUOTES = ('"', "'", GEMMA_QUOTE)
_WORDS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")


def escaped(text: str) -> str:
    return as_json(text)[1:-1]


class LiteralReader:
    def __init__(self, scanner: Scanner, is_python: bool = False, closers: tuple[str, ...] = ()) -> None:
        """`closers` are markers at which brackets that are still open may close, as they may at the reply's end."""
        self._scanner, self._is_python, self._closers = scanner, is_python, closers

    def value(self, give: Give, depth: int = 0) -> Waits[None]:
        if depth > MOST_DEPTH:
            raise Malformed
        start = yield from self._scanner.take("{", "[", "(", *QUOTES)
        if start in QUOTES:
            yield from self._string(start, give, may_hold_quotes=self._is_python)
        elif start == "{":
            yield from self.members("}", give, depth)
        elif start:
            yield from self._items("]" if start == "[" else ")", give, depth)
        else:
            yield from self._word(give)

    def members(self, closing: str, give: Give, depth: int = 0) -> Waits[None]:
        """An object, after its opening bracket."""
        yield from self.unclosed_members(closing, give, depth)
        give("}")

    def unclosed_members(self, closing: str, give: Give, depth: int = 0) -> Waits[None]:
        """Passes a whole object after its opening bracket, but leaves it to the caller to give the last brace."""
        give("{")
        is_first = True
        while (yield from self.has_more(closing, is_first)):
            key = yield from self.key()
            give(f"{'' if is_first else ', '}{key}: ")
            yield from self.value(give, depth + 1)
            is_first = False

    def key(self) -> Waits[str]:
        """As JSON. It passes the colon too."""
        scanner, pieces, start = self._scanner, list[str](), self._scanner.at
        if quote := (yield from scanner.take(*QUOTES)):
            yield from self._string(quote, pieces.append)
        else:
            yield from scanner.skip_space()
            word = yield from scanner.run(r"[^:=,<>(){}\[\]\n]", 256)
            pieces += [as_json(word.strip())] if word else []
        if not pieces or not (yield from scanner.take(":", "=")):
            scanner.at = scanner.at if (yield from scanner.ends()) else start
            raise Malformed
        return "".join(pieces)

    def has_more(self, closing: str, is_first: bool) -> Waits[bool]:
        """Passes a comma, or the closing bracket, or both."""
        scanner = self._scanner
        has_comma = not is_first and (yield from scanner.take(","))
        if (yield from scanner.take(closing)):
            return False
        if not (is_first or has_comma):
            if (yield from scanner.peek(*self._closers)) or ((yield from scanner.ends()) and not scanner.was_cut):
                return False
            raise Malformed
        return True

    def _items(self, closing: str, give: Give, depth: int) -> Waits[None]:
        give("[")
        is_first = True
        while (yield from self.has_more(closing, is_first)):
            give("" if is_first else ", ")
            yield from self.value(give, depth + 1)
            is_first = False
        give("]")

    def _word(self, give: Give) -> Waits[None]:
        yield from self._scanner.skip_space()
        word = yield from self._scanner.run(r"[\w.+\-]", 4096)
        if word not in _WORDS and not _NUMBER.fullmatch(word):
            self._scanner.at -= len(word)
            raise Malformed
        give(_WORDS.get(word, word))

    def _string(self, quote: str, give: Give, may_hold_quotes: bool = False) -> Waits[None]:
        scanner, stops = self._scanner, (quote,) if quote == GEMMA_QUOTE else (quote, "\\")
        give('"')
        while marker := (yield from scanner.until(stops, lambda text: give(escaped(text)))):
            scanner.at += len(marker)
            if marker == "\\":
                give((yield from self._escape()))
            elif may_hold_quotes and not ((yield from scanner.peek(*",)]}")) or (yield from scanner.ends())):
                give(escaped(quote))  # LFM2's template does not escape one, and so neither may the model
            else:
                give('"')
                return
        raise Malformed

    def _escape(self) -> Waits[str]:
        letter = yield from self._scanner.take(*"\"'\\/bfnrtux", after_space=False)
        if letter in ("u", "x"):
            digits = yield from self._scanner.run("[0-9a-fA-F]", size := 4 if letter == "u" else 2)
            return f"\\u{digits:0>4}" if len(digits) == size else f"\\\\{letter}{digits}"
        # What is no escape keeps its backslash, as a regular expression's \d should.
        return "'" if letter == "'" else "\\" + (letter or "\\")


def whole_literal(text: str) -> str | None:
    """As JSON, if the text is one value and no more."""
    scanner, pieces = Scanner(), list[str]()
    scanner.text, scanner.is_over, scanner.was_cut = text, True, True
    try:
        list(LiteralReader(scanner).value(pieces.append))
    except Malformed:
        return None
    return None if text[scanner.at :].strip() else "".join(pieces)
