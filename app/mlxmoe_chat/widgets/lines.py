"""A base for the small widgets that change all the time."""

from collections.abc import Sequence

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Region
from textual.strip import Strip
from textual.widget import Widget

from mlxmoe_chat.widgets.palette import Palette, palette_of

Piece = str | tuple[str, Style]
Line = Sequence[Piece]


class LinesWidget(Widget):
    """Repaints only the lines that have changed, and never causes a layout. Text here is never markup.

    A line that is too long ends with an ellipsis.
    """

    ALLOW_SELECT = False
    _lines: Sequence[Line] = ()

    @property
    def palette(self) -> Palette:
        return palette_of(self.app.current_theme)

    def set_lines(self, lines: Sequence[Line]) -> None:
        old, self._lines = self._lines, lines
        for y in range(max(len(old), len(lines))):
            if old[y : y + 1] != lines[y : y + 1]:
                self.refresh(Region(0, y, self.size.width, 1))

    @property
    def text(self) -> str:
        return "\n".join(
            "".join(piece if isinstance(piece, str) else piece[0] for piece in line) for line in self._lines
        )

    def render_line(self, y: int) -> Strip:
        base, pieces = self.rich_style, self._lines[y] if y < len(self._lines) else ()
        segments = [
            Segment(piece, base) if isinstance(piece, str) else Segment(piece[0], base + piece[1]) for piece in pieces
        ]
        line, width = Strip(segments), self.size.width
        if cell_len(line.text.rstrip()) > width:
            line = Strip([*line.crop(0, width - 1), Segment("…", base)])
        return line.adjust_cell_length(width, base)


def bar(shares: Sequence[tuple[float, Style]], width: int, rest: Style) -> Line:
    """Each share of the whole, side by side. One that is not nothing gets at least a cell."""
    pieces, left = [], width
    for place, (share, style) in enumerate(shares):
        for_later = sum(later > 0 for later, _ in shares[place + 1 :])
        cells = max(0, min(left - for_later, max(round(share * width), share > 0)))
        pieces.append(("━" * cells, style))
        left -= cells
    return [*pieces, ("─" * left, rest)]
