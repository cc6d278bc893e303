"""Reads a file of prompts: plain lines, JSON Lines, a JSON list, or a spreadsheet's column."""

import csv
import io
import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxmoe.cli import flags
from mlxmoe.errors import OptionError

MAX_BYTES = 1_000_000_000


@dataclass(frozen=True)
class Entry:
    line: int
    value: Any = None  # as `batch_generate` takes it
    problem: str | None = None  # instead of a value


def read_prompts(path: str) -> list[Entry]:
    """A bad line becomes an entry with a problem. Blank lines are counted, but are no entries."""
    text = flags.read_text(None if path == "-" else path, "the prompts", MAX_BYTES, keeps_bad_bytes=True)
    suffix = Path(path).suffix.lower()
    # Not splitlines, which also breaks at characters that a JSON string may hold.
    lines = [
        (number, bare) for number, line in enumerate(text.split("\n"), 1) if (bare := line.lstrip("\ufeff").strip())
    ]
    if suffix in (".csv", ".tsv"):
        entries = _column(text, path)
    elif suffix == ".json" and isinstance(whole := _json(0, text).value, list):
        entries = [Entry(number, value) for number, value in enumerate(whole, 1)]
    elif suffix in (".json", ".jsonl", ".ndjson") or any(_is_json_entry(line) for _, line in lines):
        entries = [_json(number, line) for number, line in lines]
    else:
        entries = [Entry(number, line) for number, line in lines]
    if not entries:
        raise OptionError(f"There are no prompts in {path}. Put one on each line.")
    return entries


def _json(number: int, line: str) -> Entry:
    try:
        return Entry(number, json.loads(line))
    except (ValueError, RecursionError) as error:
        return Entry(number, problem=f"It is not valid JSON ({getattr(error, 'msg', 'it is nested too deeply')}).")


def _is_json_entry(line: str) -> bool:
    value = _json(0, line).value if line.startswith("{") else None
    return isinstance(value, dict) and ("prompt" in value or "messages" in value)


def _column(text: str, path: str) -> list[Entry]:
    """The column headed "prompt", or the only one."""
    tables = []
    for delimiter in ",;\t":
        with suppress(csv.Error):
            reader = csv.reader(io.StringIO(text), delimiter=delimiter, strict=True)
            tables.append([(reader.line_num, row) for row in reader if any(cell.strip() for cell in row)])
    for rows in tables:
        if rows and "prompt" in (header := [cell.strip().lower() for cell in rows[0][1]]):
            return [_cell(number, row, header) for number, row in rows[1:]]
    for rows in tables:
        if all(len(row) == 1 for _, row in rows):
            return [Entry(number, row[0].strip()) for number, row in rows]
    raise OptionError(f"Cannot tell which cells of {path} are the prompts. Head their column with the word prompt.")


def _cell(number: int, row: list[str], header: list[str]) -> Entry:
    column = header.index("prompt")
    if any(cell.strip() for cell in row[len(header) :]):
        return Entry(number, problem="It has more cells than the header. Put the prompt in double quotes.")
    prompt = row[column].strip() if column < len(row) else ""
    return Entry(number, prompt) if prompt else Entry(number, problem="Its prompt is empty.")
