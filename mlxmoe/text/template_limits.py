"""The limits on a Jinja template's time and on the size of what it makes. Jinja's sandbox bounds neither."""

import re
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

MOST_SECONDS = 5.0  # of this thread's own time on the processor
# Some templates walk the whole history for each message, so a long history gets more time.
SECONDS_PER_MESSAGE = 0.01
MOST_EXTRA_SECONDS = 55.0
MOST_ADDED = 8_000_000  # characters, beyond twice those of the messages and the other variables

_SECONDS_BETWEEN_LOOKS = 0.02


class LimitReached(RuntimeError):
    pass


def seconds_for(message_count: int) -> float:
    """The processor time that a template may take over this many messages."""
    return MOST_SECONDS + min(SECONDS_PER_MESSAGE * message_count, MOST_EXTRA_SECONDS)


class Limits:
    """The limits of one rendering, which starts now."""

    def __init__(self, seconds: float, given: object) -> None:
        """`given` is all that the template is given."""
        self._seconds = seconds
        self._deadline = time.thread_time() + seconds
        self._next_look = 0.0
        self._given = given

    @cached_property
    def _most_size(self) -> int:
        """Worked out only for a size past `MOST_ADDED`, which few renderings reach."""
        return MOST_ADDED + 2 * len(repr(self._given))

    def check_time(self) -> None:
        now = time.monotonic()  # much cheaper to read than the thread's own clock
        if now < self._next_look:
            return
        self._next_look = now + _SECONDS_BETWEEN_LOOKS
        if time.thread_time() > self._deadline:
            raise LimitReached(f"it has run for over {self._seconds:.2g} s")

    def check_written(self, characters: int) -> None:
        if characters > self._most_size:
            raise LimitReached(f"it has written over {MOST_ADDED:,} characters of its own")

    def check_size(self, size: int) -> None:
        """`size` is that of a text, a list or a number that is about to be made."""
        if size > MOST_ADDED and size > self._most_size:
            raise LimitReached(f"it would write over {MOST_ADDED:,} characters of its own")


# One step of a template cannot be interrupted, so the size of its result is estimated beforehand.


def size_of_operation(operator: str, left: Any, right: Any) -> int:
    """About the size of the result of `*`, `**` or `%`."""
    if isinstance(left, int) and isinstance(right, int):
        if operator == "**":
            return (left.bit_length() - 1) * right
        return left.bit_length() + right.bit_length()
    if operator == "*":
        count, repeated = (left, right) if isinstance(left, int) else (right, left)
        return count * _size(repeated) if isinstance(count, int) else 0
    if operator == "%":
        values = right.values() if isinstance(right, dict) else right if isinstance(right, tuple) else [right]
        return _formatted(left, list(values))
    return 0


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes | list | tuple) else 0


def _size(value: Any) -> int:
    """The length of a text, or of a list together with the texts in it."""
    return _length(value) + (sum(map(_length, value)) if isinstance(value, list | tuple) else 0)


def _width(arguments: Sequence[Any]) -> int:
    """The largest number or the longest text among them."""
    return max((each if isinstance(each, int) else _length(each) for each in arguments), default=0)


def _padded(_: Any, arguments: Sequence[Any]) -> int:
    return _width(arguments)


def _indented(value: Any, arguments: Sequence[Any]) -> int:
    """Each line or tab of a text, and each member of anything else, is padded."""
    width = _width(arguments)
    return width and width * (1 + sum(map(str(value).count, "\n\t" if isinstance(value, str) else ",[{")))


def _wrapped(text: Any, arguments: Sequence[Any]) -> int:
    return _length(text) * max(map(_length, arguments), default=1)


def _replaced(text: Any, arguments: Sequence[Any]) -> int:
    if len(arguments) < 2 or not isinstance(text, str):
        return 0
    return len(text) + text.count(str(arguments[0])) * _length(arguments[1])


def _joined(subject: Any, arguments: Sequence[Any]) -> int:
    """The filter takes the items first, and the method the separator."""
    argument = arguments[0] if arguments else ""
    items, separator = (argument, subject) if isinstance(argument, list | tuple) else (subject, argument)
    return _size(items) + _length(items) * _length(separator)


def _formatted(pattern: Any, arguments: Sequence[Any]) -> int:
    """For both of Python's kinds of format. A field's width is a number in it, or else one of the arguments."""
    if not isinstance(pattern, str):
        return 0
    fields = re.findall(r"%(?:\([^)]*\))?[-+#0-9 .*]*|\{[^}]*", pattern)
    widths = sum(int(number[:20]) for field in fields for number in re.findall("[1-9][0-9]*", field))
    takes_width = any("*" in field or "{" in field[1:] for field in fields)
    widest = _width(arguments) if takes_width else max(map(_size, arguments), default=0)
    return widths + len(fields) * widest


# The filters and the methods of text whose result can be far larger than their arguments.
SIZE_ESTIMATES: dict[str, Callable[[Any, Sequence[Any]], int]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill", "batch", "slice"), _padded),
    **dict.fromkeys(("indent", "expandtabs", "tojson"), _indented),
    "wordwrap": _wrapped,
    "replace": _replaced,
    "join": _joined,
    "format": _formatted,
    "format_map": lambda pattern, arguments: _formatted(pattern, list(arguments[0].values())),
}
