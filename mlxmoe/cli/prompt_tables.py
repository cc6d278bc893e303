"""Finds the column of prompts in what a spreadsheet saves. Where that is ambiguous, a `ValueError` names the line."""

import csv
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

DELIMITERS = ",;\t|"  # a spreadsheet's choice follows its locale
HEADINGS = ("prompt", "prompts")
TITLE_LINES = 20  # the most that may stand above the header

Row = tuple[int, list[str] | None]  # its first line, and its cells unless its quotes are wrong

_STRAY_QUOTE = 'It has a stray quote. Put the whole cell in double quotes, and write each quote within it as "".'


@dataclass(frozen=True)
class PromptRow:
    line: int
    prompt: str | None = None
    problem: str | None = None  # instead of a prompt
    id: str | None = None


def read_table(lines: list[str], is_tsv: bool) -> list[PromptRow]:
    """The column headed "prompt", with any headed "id"; or the only column."""
    csv.field_size_limit(2**31 - 1)
    delimiters = "\t" if is_tsv else DELIMITERS
    filled = ((index, line) for index, line in enumerate(lines) if line.strip(f'{delimiters}" '))
    for place, (index, line) in enumerate(islice(filled, TITLE_LINES + 1)):
        for delimiter in delimiters:
            header = [cell.strip().lower() for cell in _cells(line, delimiter)]
            if not set(header) & set(HEADINGS):
                continue
            # A spreadsheet puts no space after a delimiter, and a sentence may have the word in it too.
            if f"{delimiter} prompt" in line.lower() and any(len(heading.split()) > 2 for heading in header):
                raise ValueError(
                    f"line {index + 1} may be a header or a prompt. "
                    "Head the prompts' column with the word prompt, with no spaces around it, or name the file .txt"
                )
            if place:
                warnings.warn(f"What is above the header, on line {index + 1}, is skipped.", stacklevel=1)
            return _under(header, lines, index + 1, delimiter)
    return _only_column(lines, delimiters)


def _cells(line: str, delimiter: str) -> list[str]:
    return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])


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


def _under(header: list[str], lines: list[str], start: int, delimiter: str) -> list[PromptRow]:
    prompt_column = _column(header, HEADINGS, start)
    id_column = _column(header, ("id",), start)
    unused = [heading for heading in header if heading not in (*HEADINGS, "id", "")]
    if unused:
        warnings.warn(f"Only the columns prompt and id are read, and not {', '.join(unused):.200}.", stacklevel=1)
    found = []
    for number, cells in _rows(lines, start, delimiter if len(header) > 1 else "\t"):  # one column needs no commas
        if cells is None:
            found.append(PromptRow(number, problem=_STRAY_QUOTE))
            continue
        if [cell.strip().lower() for cell in cells] == header:  # which joined files repeat
            continue
        prompt = _cell(cells, prompt_column)
        problem = None if prompt else "Its prompt is empty."
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = "It has more cells than the header. Put the prompt in double quotes."
        found.append(PromptRow(number, None if problem else prompt, problem, _cell(cells, id_column)))
    return found


def _column(header: list[str], headings: tuple[str, ...], line: int) -> int | None:
    columns = [column for column, heading in enumerate(header) if heading in headings]
    if len(columns) > 1:
        raise ValueError(f"line {line} heads {len(columns)} columns with the word {headings[0]}; rename the others")
    return columns[0] if columns else None


def _cell(cells: list[str], column: int | None) -> str | None:
    """None if it is absent or blank."""
    if column is None or column >= len(cells):
        return None
    return cells[column].strip() or None


def _only_column(lines: list[str], delimiters: str) -> list[PromptRow]:
    """With no header, no two columns may have anything in them. A comma that a space follows may be prose."""
    bare = re.sub(r'"[^"]*"', "x", "\n".join(lines)).split("\n")  # a delimiter within quotes parts nothing
    for delimiter in delimiters:
        rows = [line for line in bare if line.strip(f"{delimiter} ")]
        parted = sum(row.count(delimiter) > row.count(f"{delimiter} ") for row in rows)
        is_even = len(rows) > 1 and {row.count(delimiter) for row in rows} == {rows[0].count(delimiter) or None}
        if is_even or 2 * parted >= len(rows) > 0:
            return _filled_column(list(_rows(lines, 0, delimiter)))
    return _filled_column(list(_rows(lines, 0, "\t")))


def _filled_column(rows: list[Row]) -> list[PromptRow]:
    columns = set()
    for number, cells in rows:
        columns |= {column for column, cell in enumerate(cells or ()) if cell.strip()}
        if len(columns) > 1:
            raise ValueError(
                f"line {number} has several columns, and none is known to hold the prompts. "
                "Head their column with the word prompt"
            )
    return [
        PromptRow(number, "".join(cells).strip()) if cells else PromptRow(number, problem=_STRAY_QUOTE)
        for number, cells in rows
    ]
