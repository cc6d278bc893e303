"""Highlights a code block. Rich's `Syntax` takes several times as long, which a growing block would pay repeatedly."""

from collections.abc import Iterator
from functools import cache

from pygments.lexer import Lexer
from pygments.lexers import get_all_lexers, get_lexer_by_name
from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from rich.syntax import Syntax, TokenType

MOST_HIGHLIGHTED = 50_000  # characters; the window would stand still for more


@cache
def _languages() -> frozenset[str]:
    return frozenset(alias for _, aliases, *_ in get_all_lexers(plugins=False) for alias in aliases)


def is_language(name: str) -> bool:
    return name.strip().lower() in _languages() or name.strip() in ("", "plaintext", "txt")


@cache
def _lexer(language: str) -> Lexer:
    return get_lexer_by_name(language if language in _languages() else "text", stripnl=False)


@cache
def _style(theme: str, kind: TokenType, background: Style) -> Style:
    return Syntax.get_theme(theme).get_style_for_token(kind) + background


def highlighted(code: str, language: str, theme: str, background: Style, width: int) -> Iterator[Segment]:
    tokens = _lexer(language.lower() if len(code) <= MOST_HIGHLIGHTED else "text").get_tokens(code.expandtabs(4))
    segments = (Segment(text, _style(theme, kind, background)) for kind, text in tokens)
    for line in Segment.split_lines(Segment.simplify(segments)):
        for row in _wrapped(line, max(2, width - 2)):
            yield from Segment.adjust_line_length([Segment(" ", background), *row], width, background)
            yield Segment.line()


def _wrapped(line: list[Segment], room: int) -> list[list[Segment]]:
    if Segment.get_line_length(line) <= room:
        return [line]
    rows: list[list[Segment]] = [[]]
    used = 0
    for text, style, _ in line:
        for character in text:  # one at a time, so that no wide character is cut in two
            if used + cell_len(character) > room:
                rows.append([])
                used = 0
            rows[-1].append(Segment(character, style))
            used += cell_len(character)
    return [list(Segment.simplify(row)) for row in rows]
