"""Reads a file of prompts, for `generate` and `bench` alike. Its extension says what kind of file it is."""

import argparse
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxmoe.cli import flags, prompt_tables
from mlxmoe.errors import OptionError

MAX_BYTES = 1_000_000_000
KINDS = ("txt", "csv", "tsv", "json", "jsonl")

_OTHER_EXTENSIONS = {"tab": "tsv", "ndjson": "jsonl"}
_DOCUMENTS = ("xlsx", "xls", "ods", "numbers", "docx", "doc", "odt", "pages", "rtfd")
# The start of a JSON object or list, or a table's header.
_NOT_PLAIN = re.compile(r'(\[\s*)?[\[{]\s*(".*)?|([\w" ]*[,;\t])*"?prompts?"?([,;\t][\w" ]*)*', re.IGNORECASE)
_FENCE = re.compile(r"```\w*")
_BAD_BYTE = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Entry:
    line: int  # in a JSON list or object, its place
    value: Any = None  # as `batch_generate` takes it
    problem: str | None = None  # instead of a value
    id: Any = None  # the user's own name for it


def add_format_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--prompts-format", choices=KINDS, help="the kind of --prompts (default: its extension)")


def read_prompts(path: str, kind: str | None = None, most: int = MAX_BYTES) -> list[Entry]:
    """A bad line becomes an entry with a problem. Blank lines are counted, but are no entries."""
    extension = Path(path).suffix.lower().removeprefix(".")
    if extension in _DOCUMENTS:
        raise _refusal(path, f"it is a .{extension} document; export it as CSV or plain text")
    text = flags.read_text(None if path == "-" else path, "the prompts", most, keeps_bad_bytes=True)
    # Not splitlines, which also breaks at characters that a JSON string may hold. Joined files have marks within.
    lines = [line.lstrip("\ufeff") for line in text.split("\n")]
    try:
        entries = _entries(lines, kind or _OTHER_EXTENSIONS.get(extension, extension))
    except ValueError as error:
        raise _refusal(path, str(error)) from None
    if not entries:
        raise OptionError(f"There are no prompts in {path}. Put one on each line.")
    return [_checked_for_bad_bytes(entry) for entry in entries]


def named_texts(path: str, kind: str | None = None) -> dict[str, str]:
    """The prompts for a benchmark, which takes only text, and for which one bad line refuses the file."""
    texts = []
    names = []
    for place, entry in enumerate(read_prompts(path, kind, flags.MAX_BYTES), 1):
        given = entry.value if isinstance(entry.value, dict) else {"prompt": entry.value}
        text = given.get("prompt")
        if entry.problem or not isinstance(text, str) or not text.strip() or len(given) > 1:
            problem = entry.problem or f"A benchmark takes only a prompt's text, not {entry.value!r:.60}."
            raise OptionError(f"Cannot read the prompts from {path}: line {entry.line}: {problem}")
        texts.append(text)
        names.append(f"prompt {place}" if entry.id is None else str(entry.id))
    if len(set(names)) < len(names):
        names = [f"prompt {place}" for place in range(1, len(texts) + 1)]
    return dict(zip(names, texts, strict=True))


def _refusal(path: str, cause: str) -> OptionError:
    return OptionError(f"Cannot read the prompts from {'standard input' if path == '-' else path}: {cause}.")


def _checked_for_bad_bytes(entry: Entry) -> Entry:
    if not any(isinstance(text, str) and _BAD_BYTE.search(text) for text in (entry.value, entry.id)):
        return entry
    problem = "It is not UTF-8 text. Save the file as UTF-8; Excel calls that CSV UTF-8."
    return Entry(entry.line, problem=problem, id=entry.id)


def _entries(lines: list[str], kind: str) -> list[Entry]:
    first = next((line.strip() for line in lines if line.strip()), "")
    if first.startswith("{\\rtf"):
        raise ValueError("it is rich text; in TextEdit, choose Format > Make Plain Text, and save it again")
    if kind in ("csv", "tsv"):
        rows = prompt_tables.read_table(_without_fence(lines), is_tsv=kind == "tsv")
        return [Entry(row.line, row.prompt, row.problem, row.id) for row in rows]
    if kind == "json":
        return _json_document(_without_fence(lines))
    if kind == "jsonl":
        if first in ("[", "{"):
            raise ValueError("it is one JSON document, not JSON Lines; name it .json")
        return _json_lines(_without_fence(lines))
    if kind != "txt" and _NOT_PLAIN.fullmatch(first[:1000]):
        raise ValueError(f"it starts with {first!r:.40}, so it may not be plain lines; give --prompts-format")
    return [Entry(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]


def _without_fence(lines: list[str]) -> list[str]:
    """The lines, with those of a code fence around them blank. A table or JSON from a chat often has one."""
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if len(filled) < 3 or not _FENCE.fullmatch(lines[filled[0]].strip()) or lines[filled[-1]].strip() != "```":
        return lines
    return ["" if index in (filled[0], filled[-1]) else line for index, line in enumerate(lines)]


def _json_lines(lines: list[str]) -> list[Entry]:
    entries = []
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        try:
            entries.append(_json_entry(number, json.loads(line)))
        except (ValueError, RecursionError) as error:
            entries.append(Entry(number, problem=_json_problem(error)))
    return entries


def _json_document(lines: list[str]) -> list[Entry]:
    """A list, {"prompts": [...]}, or an object of texts by name."""
    text = "\n".join(lines)
    if not text.strip():
        return []
    try:
        whole = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and "\n" not in text[: error.pos].strip():
            return _json_lines(lines)  # which Hugging Face's datasets writes under this extension
        raise ValueError(f"line {error.lineno}: {_json_problem(error)}".rstrip(".")) from None
    except (ValueError, RecursionError) as error:
        raise ValueError(_json_problem(error).rstrip(".")) from None
    if isinstance(whole, dict) and whole.keys() == {"prompts"} and isinstance(whole["prompts"], list):
        whole = whole["prompts"]
    has_texts = isinstance(whole, dict) and all(isinstance(value, str) for value in whole.values())
    if has_texts and "prompt" not in whole:
        whole = [{"id": name, "prompt": prompt} for name, prompt in whole.items()]
    members = whole if isinstance(whole, list) else [whole]
    return [_json_entry(place, member) for place, member in enumerate(members, 1)]


def _json_entry(line: int, value: Any) -> Entry:
    if not isinstance(value, dict):
        return Entry(line, value)
    return Entry(line, {key: item for key, item in value.items() if key != "id"}, id=value.get("id"))


def _json_problem(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        cause = "it is nested too deeply, or has too long a number"
    elif error.doc[error.pos : error.pos + 1] in ("“", "”"):  # TextEdit curls the quotes that are typed
        cause = "it has curly quotes; turn off the editor's smart quotes"
    else:
        cause = error.msg
    return f"It is not valid JSON ({cause})."
