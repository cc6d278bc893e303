"""Reads a file of prompts, for `generate` and `bench` alike: plain lines, JSON, JSON Lines, or a spreadsheet."""

import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mlxmoe.cli import flags, prompt_tables
from mlxmoe.errors import OptionError

MAX_BYTES = 1_000_000_000

_DOCUMENTS = (".xlsx", ".xls", ".ods", ".numbers", ".docx", ".doc", ".odt", ".pages", ".rtfd", ".pdf")
_JSON_LINES = (".jsonl", ".ndjson")
_JSON_START = re.compile(r'\s*(\[\s*)?[\[{]\s*["“”]')  # TextEdit curls the quotes that are typed
_FENCE = re.compile(r"```\w*")
_BAD_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Entry:
    line: int  # in a JSON list or object, its place
    value: Any = None  # as `batch_generate` takes it, with any "id"
    problem: str | None = None  # instead of a value


def read_prompts(path: str, most: int = MAX_BYTES) -> list[Entry]:
    """A bad line becomes an entry with a problem. Blank lines are counted, but are no entries."""
    if (suffix := Path(path).suffix.lower()) in _DOCUMENTS:
        raise _refusal(path, f"it is a {suffix} document; export it as CSV or plain text")
    text = flags.read_text(None if path == "-" else path, "the prompts", most, keeps_bad_bytes=True)
    try:
        entries = _entries(text, suffix)
    except ValueError as error:
        raise _refusal(path, str(error)) from None
    if not entries:
        raise OptionError(f"There are no prompts in {path}. Put one on each line.")
    not_text = "It is not UTF-8 text. Save the file as UTF-8; Excel calls that CSV UTF-8."
    return [
        Entry(entry.line, problem=not_text) if isinstance(entry.value, str) and _BAD_BYTE.search(entry.value) else entry
        for entry in entries
    ]


def named_texts(path: str) -> dict[str, str]:
    """For a benchmark, which takes only text, and for which one bad line refuses the file."""
    texts, names = [], []
    for place, entry in enumerate(read_prompts(path, flags.MAX_BYTES), 1):
        given = entry.value if isinstance(entry.value, dict) else {"prompt": entry.value}
        text = given.get("prompt")
        if entry.problem or not isinstance(text, str) or not text.strip() or given.keys() - {"id", "prompt"}:
            problem = entry.problem or f"A benchmark takes only a prompt's text, not {entry.value!r:.60}."
            raise OptionError(f"Cannot read the prompts from {path}: line {entry.line}: {problem}")
        texts.append(text)
        names.append(str(given.get("id", f"prompt {place}")))
    if len(set(names)) < len(names):
        names = [f"prompt {place}" for place in range(1, len(texts) + 1)]
    return dict(zip(names, texts, strict=True))


def _refusal(path: str, cause: str) -> OptionError:
    return OptionError(f"Cannot read the prompts from {'standard input' if path == '-' else path}: {cause}.")


def _entries(text: str, suffix: str) -> list[Entry]:
    if text.startswith("{\\rtf"):
        raise ValueError("it is rich text; in TextEdit, choose Format > Make Plain Text, and save it again")
    # Not splitlines, which also breaks at characters that a JSON string may hold. Joined files have marks within.
    every = [line.lstrip("\ufeff") for line in text.split("\n")]
    lines = [(number, line.strip()) for number, line in enumerate(every, 1) if line.strip()]
    if len(lines) > 2 and _FENCE.fullmatch(lines[0][1]) and lines[-1][1] == "```":  # as copied from a chat
        every[lines[0][0] - 1] = every[lines[-1][0] - 1] = ""
        text, lines = "\n".join(every), lines[1:-1]
    is_table = suffix in (".csv", ".tsv")
    if lines and not is_table and (found := _as_json(text, lines, suffix)) is not None:
        return found
    if (cells := prompt_tables.read_column(every, is_table)) is not None:
        return [Entry(*cell) for cell in cells]
    return [Entry(number, line) for number, line in lines]


def _as_json(text: str, lines: list[tuple[int, str]], suffix: str) -> list[Entry] | None:
    """None if it is not meant as JSON."""
    first = lines[0][1]
    is_named = suffix == ".json" or suffix in _JSON_LINES
    is_json = is_named or (_JSON_START.match(text) and first.endswith((*"[]{},", '"', "”")))
    if first.startswith(("[", "{")) and not (suffix in _JSON_LINES and _json(first).problem is None):
        whole = _json(text)
        if whole.problem is None and (is_json or whole.value in ([], {})):
            return _members(whole.value)
        # A document that spans lines is damaged as a whole, and its lines must not pass for prompts.
        if is_json and _json(first).problem and (first.startswith("[") or first.endswith(("{", "[", ","))):
            raise ValueError(f"line {whole.line}: {whole.problem}".rstrip("."))
    if is_json or any(_is_json_entry(line) for _, line in lines):
        return [replace(_json(line), line=number) for number, line in lines]
    return None


def _members(whole: Any) -> list[Entry]:
    """Of a list, of {"prompts": [...]}, or of an object of texts by name."""
    if isinstance(whole, dict) and isinstance(whole.get("prompts"), list) and len(whole) == 1:
        whole = whole["prompts"]
    if isinstance(whole, dict):
        is_one = whole.keys() & {"prompt", "messages"} or not all(isinstance(each, str) for each in whole.values())
        whole = [whole] if is_one else [{"id": name, "prompt": each} for name, each in whole.items()]
    return [Entry(place, value) for place, value in enumerate(whole, 1)]


def _json(text: str) -> Entry:
    """Its `line` is that of any problem, within the text."""
    try:
        return Entry(1, json.loads(text))
    except json.JSONDecodeError as error:
        is_curly = text[error.pos : error.pos + 1] in ("“", "”")
        cause = "it has curly quotes; turn off the editor's smart quotes" if is_curly else error.msg
        return Entry(error.lineno, problem=f"It is not valid JSON ({cause}).")
    except (ValueError, RecursionError):
        return Entry(1, problem="It is not valid JSON (it is nested too deeply, or has too long a number).")


def _is_json_entry(line: str) -> bool:
    value = _json(line).value if line.startswith("{") else None
    return isinstance(value, dict) and ("prompt" in value or "messages" in value)
