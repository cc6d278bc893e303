"""Draws Markdown as lines, at a cost for each new token that does not grow with the text.

Textual's own Markdown widget lays out every block again on each update, and a long code block is one block.
No text may vanish: each block is checked once it is drawn, and one that has lost any is shown as it was written.
"""

import re
from collections import Counter
from collections.abc import Iterator
from functools import cache, lru_cache
from itertools import dropwhile, pairwise
from typing import ClassVar

from markdown_it.token import Token
from rich import markdown
from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text
from rich.theme import Theme
from textual.strip import Strip

from mlxmoe_chat.visible import visible
from mlxmoe_chat.widgets.code import highlighted, is_language
from mlxmoe_chat.widgets.dialect import MAX_NESTING, PARSER
from mlxmoe_chat.widgets.palette import Palette

MAX_TAIL = 600  # characters that are drawn again as a reply grows
LEAST_COLUMN = 10  # cells; a table that cannot give each column this much is drawn as a list
MARKUP = re.compile(r"\\\||[\s*~`#>|:\-\[\]]")  # what drawing may use up
CODE_SPAN, PIPE = re.compile(r"(`+)[^`\n]+\1"), re.compile(r"(?<!\\)\|")
COMPARISON = re.compile(r"\s*(?:(?:[-+*]|\d+[.)]) +)?>(?:\S| +\d(?!\d*[.)] ))")  # >= 3, > 5 or >>>, also in a list


def code_blocks(text: str) -> list[str]:
    return [token.content for token in PARSER.parse(text) if token.type in ("fence", "code_block")]


class _Code(markdown.CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        background = console.get_style("markdown.code_block")
        yield from highlighted(str(self.text), self.lexer_name, self.theme, background, options.max_width)


class _Heading(markdown.Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text  # Rich would centre it


class _Item(markdown.ListItem):
    """Keeps its own number, where Rich would count; or its own bullet, which may be a plus, a minus or a times sign."""

    marker = ""

    @classmethod
    def create(cls, markdown: markdown.Markdown, token: Token) -> "_Item":
        item = cls()
        item.marker = token.info + token.markup
        return item

    def render_bullet(self, console: Console, options: ConsoleOptions) -> RenderResult:
        return self._render(console, options, f" {self.marker} ")

    def render_number(self, console: Console, options: ConsoleOptions, number: int, last_number: int) -> RenderResult:
        return self._render(console, options, f" {self.marker.rjust(len(str(last_number - 1)) + 1)} ")

    def _render(self, console: Console, options: ConsoleOptions, label: str) -> RenderResult:
        for line in console.render_lines(self.elements, options.update(width=options.max_width - len(label))):
            yield from (Segment(label, console.get_style("markdown.item.number")), *line, Segment.line())
            label = " " * len(label)


class _Table(markdown.TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        names = [cell.content for cell in self.header.row.cells] if self.header and self.header.row else []
        rows = [[cell.content for cell in row.cells] for row in self.body.rows] if self.body else []
        widths = (max(cell_len(cell.plain) for cell in column) for column in zip(names, *rows, strict=True))
        if sum(min(width, LEAST_COLUMN) + 3 for width in widths) > options.max_width:
            for number, row in enumerate(rows or [[Text()] * len(names)]):
                yield from [Text()] * bool(number)
                for name, cell in zip(names, row, strict=True):
                    yield Text.assemble((name.plain, "markdown.table.header"), ": ", cell)
            return
        for table in super().__rich_console__(console, options):
            if isinstance(table, Table):
                table.show_edge = False
                for column in table.columns:
                    column.overflow = "fold"  # rather than cut a long word short
            yield table


class _Markdown(markdown.Markdown):
    elements: ClassVar[dict[str, type[markdown.MarkdownElement]]] = markdown.Markdown.elements | {
        "fence": _Code,
        "code_block": _Code,
        "heading_open": _Heading,
        "list_item_open": _Item,
        "table_open": _Table,
    }


@cache
def _renderer(is_dark: bool) -> _Markdown:
    """Reused, because making one builds a parser, which takes longer than drawing."""
    return _Markdown("", code_theme="github-dark" if is_dark else "default", hyperlinks=False)


@lru_cache(maxsize=4)
def _console(width: int, palette: Palette) -> Console:
    styles = {f"markdown.h{level}": palette.primary + Style(bold=True) for level in range(1, 7)}
    styles |= {f"markdown.{name}": palette.primary for name in ("item.number", "link", "link_url")}
    styles |= {f"markdown.{name}": palette.muted for name in ("block_quote", "hr", "table.border")}
    styles |= {
        "markdown.code": palette.accent + Style(bgcolor=palette.code_background),
        "markdown.code_block": Style(bgcolor=palette.code_background),
    }
    styles["markdown.table.header"] = Style(bold=True)
    return Console(width=width, theme=Theme(styles), color_system="truecolor", markup=False, emoji=False, tab_size=4)


def draw(renderable: RenderableType, width: int, palette: Palette, style: Style | None = None) -> list[Strip]:
    return Strip.from_lines(_console(width, palette).render_lines(renderable, style=style, pad=False))


def draw_code(code: str, language: str, width: int, palette: Palette) -> list[Strip]:
    block = _Code(language, _renderer(palette.is_dark).code_theme)
    block.text = Text(visible(code))
    return draw(block, width, palette)


def draw_markdown(text: str, width: int, palette: Palette, style: Style | None = None) -> list[Strip]:
    lines: list[Strip] = []
    for written, tokens in _blocks(text):
        source = written
        if tokens[0].type == "table_open":  # models seldom escape a pipe that is in code
            source = CODE_SPAN.sub(lambda code: PIPE.sub(r"\\|", code[0]), source)
            tokens = PARSER.parse(source)
        is_too_deep = max(token.level for token in tokens) >= min(MAX_NESTING, width // 3)
        is_misread = _has_extra_cells(source, tokens) or _has_false_quotation(source, tokens)
        drawn = None if is_too_deep or is_misread else _draw_block(tokens, width, palette, style)
        if drawn is None or _has_lost_text(source, tokens, drawn):
            drawn = draw(Text(written.rstrip()), width, palette, style)
        lines += [Strip([]), *drawn] if lines else drawn
    return lines


def _blocks(text: str) -> Iterator[tuple[str, list[Token]]]:
    """Each outermost block's text and tokens. Their lines count from the block's first."""
    tokens, lines = PARSER.parse(text), text.split("\n")
    starts = [(place, token.map[0]) for place, token in enumerate(tokens) if token.level == 0 and token.map]
    for (first, top), (end, bottom) in pairwise([*starts, (len(tokens), len(lines))]):
        for token in tokens[first:end]:
            token.map = token.map and [line - top for line in token.map]
        yield "\n".join(lines[top:bottom]), tokens[first:end]


def _draw_block(tokens: list[Token], width: int, palette: Palette, style: Style | None) -> list[Strip]:
    for token in tokens:
        if token.type == "fence" and not is_language(token.info):  # such as a file's name, or the first line of code
            token.content = f"{token.info.strip()}\n{token.content}"
        for child in token.children or ():
            child.type = "hardbreak" if child.type == "softbreak" else child.type  # models mean their line ends
    renderer = _renderer(palette.is_dark)
    renderer.parsed = tokens
    return list(dropwhile(lambda line: not line.cell_length, draw(renderer, width, palette, style)))


def _has_extra_cells(source: str, tokens: list[Token]) -> bool:
    """The parser drops those that a row has beyond the header's."""
    lines, columns = source.split("\n"), 0
    for before, token in pairwise(tokens):
        columns = 0 if token.type == "thead_open" else columns + (token.type == "th_open")
        is_in_body = token.type == "td_open" and before.type == "tr_open"
        if is_in_body and before.map and len(PIPE.findall(lines[before.map[0]].lstrip("> ").strip(" |"))) >= columns:
            return True
    return False


def _has_false_quotation(source: str, tokens: list[Token]) -> bool:
    """True if what the parser has taken for a quotation's mark is a sign, or a prompt."""
    lines = source.split("\n")
    spans = (token.map for token in tokens if token.type == "blockquote_open" and token.map)
    return any(COMPARISON.match(line) for top, bottom in spans for line in lines[top:bottom])


def _has_lost_text(source: str, tokens: list[Token], drawn: list[Strip]) -> bool:
    languages = (token.info for token in tokens if token.type == "fence")
    return bool(Counter(MARKUP.sub("", source)) - Counter("".join([*languages, *(line.text for line in drawn)])))


class GrowingMarkdown:
    """Blocks that are complete are drawn once; only the tail after them is drawn again."""

    def __init__(self, width: int, palette: Palette, style: Style | None = None) -> None:
        self._look = (width, palette, style)
        self.lines: list[Strip] = []
        self._settled = 0  # lines
        self._tail = ""

    def set(self, text: str) -> None:
        """Draw a whole text, which also mends the seams that `append` leaves in very long blocks."""
        self.lines[:] = draw_markdown(visible(text), *self._look)

    def append(self, text: str) -> None:
        self._tail += visible(text)
        del self.lines[self._settled :]
        for piece, is_whole_block in self._take_settled():
            self.lines += draw_markdown(piece, *self._look)
            self.lines += [Strip([])] if is_whole_block else []
        self._settled = len(self.lines)
        self.lines += draw_markdown(self._tail, *self._look)

    def _take_settled(self) -> Iterator[tuple[str, bool]]:
        lines = self._tail.split("\n")
        # The unfinished last line may still turn out to belong to the block before it.
        blocks = [token for token in PARSER.parse("\n".join(lines[:-1])) if token.level == 0 and token.map]
        if len(blocks) > 1 and blocks[-1].map:
            yield "\n".join(lines[: blocks[-1].map[0]]), True
            lines = lines[blocks[-1].map[0] :]
            self._tail = "\n".join(lines)
        if len(self._tail) <= MAX_TAIL:
            return
        # One long block: cut it, and repeat what opened it.
        opening = {"fence": lines[:1], "table_open": lines[:2]}.get(blocks[-1].type, []) if blocks else []
        has_closed = len(opening) == 1 and any(line.strip() == blocks[-1].markup for line in lines[1:])
        if len(lines) > len(opening) + 1:
            piece, rest = "\n".join(lines[:-1]), lines[-1]
        else:
            piece, _, rest = self._tail.rpartition(" ") if " " in lines[-1][-80:] else (self._tail, "", "")
        self._tail = "\n".join([*([] if has_closed else opening), rest])
        yield piece, has_closed
