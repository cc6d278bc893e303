"""Puts any text into Markdown so that it shows as it is, and still reads well in a terminal."""

import re

# An underscore within a word, as in Q4_K_M, means nothing.
_MARKUP = re.compile(r"[\\`*\[\]<>|~&$]|(?<![^\W_])_|_(?![^\W_])")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def inline(text: str) -> str:
    """The text on one line, for a table's cell or a list's item."""
    return _MARKUP.sub(r"\\\g<0>", _visible(" ".join(text.split())))


def block(text: str) -> str:
    """The text in a code fence that nothing within it can close."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}text\n{_visible(text)}\n{fence}"


def _visible(text: str) -> str:
    """Spells out the control characters, on which a terminal would act."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
