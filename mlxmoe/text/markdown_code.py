"""Follows a text's Markdown code spans and fenced blocks, by CommonMark's rules, as far as they matter to a reply."""

import re
from dataclasses import dataclass

_LIST_ITEM = r"(?:[-*+]|\d{1,9}[.)]) "
_OPENING_FENCE = re.compile(rf"((?:[\s>]|{_LIST_ITEM})*+)(`{{3,}}+(?![^`]*`)|~{{3,}}+).*\n")
_CLOSING_FENCE = re.compile(r"([\s>]*+)(`{3,}|~{3,})\s*")
# After a fence in mid-line, as in "Like this: ```xml". It is not CommonMark, but models write it.
_LANGUAGE = re.compile(r"\w[\w+-]*\s*\n")
_NEW_PARAGRAPH = re.compile(rf"(?:[ \t\r>])*+(?:\n|{_LIST_ITEM}|#{{1,6}} |\|)")
_BACKTICKS = re.compile(r"`+")
_BACKTICKS_OR_ESCAPE = re.compile(r"`+|\\.")


@dataclass
class Code:
    """A code span, or a fenced block."""

    delimiter: str
    is_block: bool
    indent: int = 0
    is_empty: bool = True  # so far
    is_closed: bool = False  # a span also ends with its paragraph, and then it was never code


class CodeTracker:
    def __init__(self) -> None:
        self.open: Code | None = None
        self._is_at_line_start = True

    def read(self, text: str) -> None:
        """Takes the next part of the text. A part must not end inside a run of backticks, or inside a fence's line."""
        for line in re.findall(r"[^\n]*\n|[^\n]+", text):
            if self.open and self.open.is_block:
                self._read_in_block(self.open, line)
            else:
                self._read_in_paragraph(line)
            self._is_at_line_start = line.endswith("\n")

    def skip(self) -> None:
        """Passes a part of the text whose backticks do not count."""
        self._is_at_line_start = False
        if self.open:
            self.open.is_empty = False

    def _read_in_block(self, block: Code, line: str) -> None:
        fence = _CLOSING_FENCE.fullmatch(line)
        if fence and fence[2].startswith(block.delimiter) and len(fence[1]) <= block.indent + 3:
            self._close(block)
        elif line.strip(" \t\r\n>"):
            block.is_empty = False

    def _read_in_paragraph(self, line: str) -> None:
        if self._is_at_line_start:
            fence = _OPENING_FENCE.fullmatch(line)
            if fence and self.open and line.strip() == self.open.delimiter:  # "Like this: ```" had opened it
                self._close(self.open)
                return
            if fence:
                self.open = Code(fence[2], is_block=True, indent=len(fence[1]))
                return
            if _NEW_PARAGRAPH.match(line) and not (self.open and len(self.open.delimiter) >= 3):
                self.open = None
        at = 0
        while True:
            span = self.open
            found = (_BACKTICKS if span else _BACKTICKS_OR_ESCAPE).search(line, at)
            if span and at < len(line):
                span.is_empty = False
            if not found:
                return
            at = found.end()
            if span and found[0] == span.delimiter:
                self._close(span)
            elif not span and found[0].startswith("```") and _LANGUAGE.fullmatch(line, at):
                self.open = Code(found[0], is_block=True)
                return
            elif not span and found[0].startswith("`"):
                self.open = Code(found[0], is_block=False)

    def _close(self, code: Code) -> None:
        code.is_closed = True
        self.open = None
