"""Finds the code in what a user has typed or pasted. It decides only how text is drawn, never what is sent."""

import re
from collections.abc import Iterator
from itertools import groupby, pairwise
from typing import NamedTuple

_FENCE = re.compile(r" {0,3}(`{3,}|~{3,})[ \t]*([\w+#.-]*)\s*")
_FILE_NAME = re.compile(r".*\.(\w+):")  # as /read writes it
_PYTHON = re.compile(r"\s*((async )?def \w+\(|class \w+.*:$|import [\w.]+( as \w+)?$|from [\w.]+ import )")
_CODE = re.compile(
    r"( {2}|\t)\s*(?![-*•] |\d+[.)] )\S"  # indented, and not an item of a list
    r"|.*[{};]\s*$"
    r"|(if|elif|else|for|while|with|try|except|finally)\b.*:$"
    r"|[\w.\[\]]+( [-+*/]?= |\()"
    r"|#include|#!|@\w+|//"
)


class Part(NamedTuple):
    text: str
    language: str | None  # None for prose


def split_code(text: str) -> Iterator[Part]:
    """Every line is in one part, apart from the fences."""
    lines, start, at = text.split("\n"), 0, 0
    while at < len(lines):
        if not (opening := _FENCE.fullmatch(lines[at])):
            at += 1
            continue
        fence = opening[1]
        closings = (n for n in range(at + 1, len(lines)) if lines[n].strip().startswith(fence))
        end = next((n for n in closings if not lines[n].strip().strip(fence[0])), len(lines))
        name = _FILE_NAME.fullmatch(lines[at - 1]) if at else None
        yield from _unfenced(lines[start:at])
        yield Part("\n".join(lines[at + 1 : end]), opening[2] or (name[1] if name else "text"))
        start = at = end + 1
    yield from _unfenced(lines[start:])


def _unfenced(lines: list[str]) -> Iterator[Part]:
    """Code is two or more lines that look like it, with no more than blank lines or one other line between them."""
    is_code = [False] * len(lines)
    filled = [n for n, line in enumerate(lines) if line.strip()]
    likely = [place for place, n in enumerate(filled) if _PYTHON.match(lines[n]) or _CODE.match(lines[n])]
    for first, second in pairwise(likely):
        top, bottom = filled[first], filled[second]
        if second - first == 1 or bottom - top == 2:
            is_code[top : bottom + 1] = [True] * (bottom + 1 - top)
    for code, run in groupby(zip(is_code, lines, strict=True), lambda pair: pair[0]):
        part = [line for _, line in run]
        guess = "python" if any(_PYTHON.match(line) or line.endswith(":") for line in part) else "c"
        yield Part("\n".join(part), guess if code else None)
