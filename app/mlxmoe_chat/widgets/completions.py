"""The list above the editor of what Tab could complete: a command, a setting or a path."""

from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len, set_cell_size

from mlxmoe_chat.visible import visible
from mlxmoe_chat.widgets.lines import Line, LinesWidget

MOST_ROWS = 5
GAP = 2  # cells between two columns


class Completion(NamedTuple):
    line: str  # all that the editor would hold
    name: str  # the part of it that is listed
    help: str = ""


class Completions(LinesWidget):
    _completions: Sequence[Completion] = ()

    def show(self, completions: Sequence[Completion]) -> None:
        self._completions = completions
        self.display = bool(completions)
        lines = self._lines_within(self.size.width) if completions else []
        self.styles.height = max(1, len(lines))
        self.set_lines(lines)

    def on_resize(self) -> None:
        self.show(self._completions)

    def _lines_within(self, width: int) -> list[Line]:
        """A few get a row each, with their help. More are set in columns."""
        names = [visible(each.name).replace("\n", " ") for each in self._completions]
        column = max(map(cell_len, names)) + GAP
        cells = [(set_cell_size(name, column), self.palette.primary) for name in names]
        if len(cells) <= MOST_ROWS and any(each.help for each in self._completions):
            return [[cell, each.help] for cell, each in zip(cells, self._completions, strict=True)]
        per_row = max(1, (width + GAP) // column)
        shown = cells[: per_row * MOST_ROWS]
        rows: list[Line] = [shown[start : start + per_row] for start in range(0, len(shown), per_row)]
        more = f"{len(cells) - len(shown):,} more. " if len(cells) > len(shown) else ""
        return [*rows, [f"{more}Keep typing to narrow these down; Tab completes."]]
