"""Tells the markers that a reply means from those that it only quotes, in backticks or in a fenced block."""

from mlxmoe.text.call_reader import CallReader
from mlxmoe.text.markdown_code import Code, CodeTracker
from mlxmoe.text.scanner import Give, Scanner, Waits, ignore


class MarkerFinder:
    """Finds the markers that count, in one answer or one stretch of reasoning.

    A marker inside open code waits until the code closes, and is then text. If the code never closes, the model may
    have forgotten to close it, or may have stopped in the middle of an example, as models do after writing a call:

    - Code that begins with the marker is an example, and so is any code in which the reply is cut short.
    - Otherwise a lone backtick opened nothing.
    - Otherwise a block lasts up to the calls with which it ends.
    """

    def __init__(self, scanner: Scanner, calls: CallReader | None, begun: str, message_end: str) -> None:
        """`calls` is a reader whose calls are thrown away, and `begun` the text that the reply continues.

        `message_end` is the marker that ends reasoning. No example begins with it.
        """
        self._scanner = scanner
        self._message_end = message_end
        self._calls = calls
        self._triggers = calls.triggers if calls else ()
        self._code = CodeTracker()
        self._unread = begun  # text that the tracker has yet to get

    def until(self, markers: tuple[str, ...], give: Give, end: str = "") -> Waits[str]:
        """Like `Scanner.until`, but quoted markers are given as text. The marker `end` counts even in code."""
        scanner = self._scanner
        while True:
            start = scanner.at
            marker = yield from scanner.until(markers, give)
            self._code.read(self._unread + scanner.text[start : scanner.at])
            self._unread = ""
            code = self._code.open
            if not marker or marker == end or not code:
                self._code.skip()
                return marker
            start = scanner.at
            is_example = code.is_empty and marker != self._message_end
            scanner.at = yield from self._end_of_quotation(code, is_example, markers, end)
            if scanner.at > start:
                give(scanner.text[start : scanner.at])

    def _end_of_quotation(self, code: Code, is_example: bool, markers: tuple[str, ...], end: str) -> Waits[int]:
        """Reads ahead from a marker in `code`, and returns the place from which markers count again."""
        scanner, start = self._scanner, self._scanner.at
        has_call = False
        last_calls_at: int | None = None  # where the calls begin that no text has followed
        first_break_at: int | None = None  # of a marker that would end this part of the reply
        while self._code.open is code:
            line_start = scanner.at
            marker = yield from scanner.until((*markers, "\n"), ignore)
            if marker == "\n":
                scanner.at += 1
            text = scanner.text[line_start : scanner.at]
            self._code.read(text)
            if text.strip() and first_break_at is None:
                last_calls_at = None
            if marker in ("", end) or self._code.open is not code:
                break
            if marker == "\n":
                continue
            place = scanner.at
            self._code.skip()
            if marker not in self._triggers:
                scanner.at += len(marker)
                first_break_at = place if first_break_at is None else first_break_at
                continue
            assert self._calls
            skipped = yield from self._calls.skip()  # so that backticks in its arguments close nothing
            has_call = has_call or skipped is not None
            if skipped is None:
                scanner.at += len(marker)
            if first_break_at is None and skipped != "whole":
                last_calls_at = None
            elif first_break_at is None and last_calls_at is None:
                last_calls_at = place

        was_cut = scanner.was_cut and not marker
        if code.is_closed or was_cut or (is_example and has_call):
            return scanner.at
        self._code = CodeTracker()
        if not code.is_block:
            return start
        return next(place for place in (last_calls_at, first_break_at, scanner.at) if place is not None)
