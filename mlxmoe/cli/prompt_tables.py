"""Finds the column of prompts in what a spreadsheet saves. Where that is ambiguous, a `ValueError` names the line."""

import csv
import re
import warnings
from collections.abc import Iterator
from itertools import islice

DELIMITERS = ",;\t|"
HEADINGS = ("prompt", "prompts")
TITLE_LINES = 20  # the most that may stand above the header

Cell = tuple[int, str | None, str | None]  # its line, and its prompt or else its problem
Row = tuple[int, list[str] | None]  # its first line, and its cells unless its quotes are wrong

_STRAY_QUOTE = 'It has a stray quote. Put the whole cell in double quotes, and write each quote within it as "".'


def read_column(lines: list[str], is_table: bool) -> list[Cell] | None:
    """The column headed "prompt", or the only one. Unless it `is_table` by its name, None if it has no header."""
    csv.field_size_limit(2**31 - 1)
    filled = ((index, line) for index, line in enumerate(lines) if line.strip(f'{DELIMITERS}" '))
    top = list(islice(filled, TITLE_LINES + 2))
    for place, (index, line) in enumerate(top[: TITLE_LINES + 1]):
        for delimiter in DELIMITERS:
            header = [cell.strip().lower() for cell in _cells(line, delimiter)]
            if not set(header) & set(HEADINGS):
                continue
            # Plain text may have the word in it too, so there the next line must fit the header.
            if is_table or (_next_width(lines, index + 1, delimiter) == len(header) if header[1:] else place == 0):
                if place:
                    warnings.warn(f"What is above the header, on line {index + 1}, is skipped.", stacklevel=1)
                return _under(header, lines, index + 1, delimiter)
    return _only_column(lines) if is_table else None


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


def _next_width(lines: list[str], start: int, delimiter: str) -> int:
    reader = csv.reader(islice(lines, start, None), delimiter=delimiter, skipinitialspace=True)
    return next((len(cells) for cells in reader if any(cell.strip() for cell in cells)), 0)


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[Row]:
    """Those that are not blank, after the first `start` lines."""
    rest = (f"{line}\n" for line in islice(lines, start, None))
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    while (number := start + reader.line_num + 1) <= len(lines):
        try:
            cells = next(reader)
        except csv.Error:
            line = lines[number - 1]
            if start + reader.line_num > number or line.count('"') % 2:  # so there is no telling where its row ends
                raise ValueError(f"line {number}: {_STRAY_QUOTE}".rstrip(".")) from None
            # Some programs never quote between tabs, so there a quote is only a quote.
            yield number, line.split("\t") if delimiter == "\t" else None
        else:
            if any(cell.strip() for cell in cells):
                yield number, cells


def _under(header: list[str], lines: list[str], start: int, delimiter: str) -> list[Cell]:
    columns = [column for column, heading in enumerate(header) if heading in HEADINGS]
    if len(columns) > 1:
        raise ValueError(f"line {start} heads {len(columns)} columns with the word prompt; rename the others")
    found: list[Cell] = []
    for number, cells in _rows(lines, start, delimiter if len(header) > 1 else "\t"):  # one column needs no commas
        if cells is None:
            found.append((number, None, _STRAY_QUOTE))
        elif any(cell.strip() for cell in cells[len(header) :]):
            found.append((number, None, "It has more cells than the header. Put the prompt in double quotes."))
        elif [cell.strip().lower() for cell in cells] != header:  # which joined files repeat
            prompt = "".join(cells[columns[0] : columns[0] + 1]).strip()
            found.append((number, prompt, None) if prompt else (number, None, "Its prompt is empty."))
    return found


def _only_column(lines: list[str]) -> list[Cell]:
    """With no header, no two columns may have anything in them. A comma that a space follows may be prose."""
    bare = re.sub(r'"[^"]*"', "x", "\n".join(lines)).split("\n")  # a delimiter within quotes parts nothing
    for delimiter in DELIMITERS:
        rows = [line for line in bare if line.strip(f"{delimiter} ")]
        parted = sum(row.count(delimiter) > row.count(f"{delimiter} ") for row in rows)
        is_even = len(rows) > 1 and {row.count(delimiter) for row in rows} == {rows[0].count(delimiter) or None}
        if is_even or 2 * parted >= len(rows) > 0:
            return _filled_column(list(_rows(lines, 0, delimiter)))
    return _filled_column(list(_rows(lines, 0, "\t")))


def _filled_column(rows: list[Row]) -> list[Cell]:
    columns = set()
    for number, cells in rows:
        columns |= {column for column, cell in enumerate(cells or ()) if cell.strip()}
        if len(columns) > 1:
            raise ValueError(
                f"line {number} has several columns, and none is known to hold the prompts. "
                "Head their column with the word prompt"
            )
    return [(number, "".join(cells).strip(), None) if cells else (number, None, _STRAY_QUOTE) for number, cells in rows]
