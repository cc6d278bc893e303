"""The limits on a Jinja template's time and on the size of what it makes. Jinja's sandbox bounds neither."""

import re
import sys
import time
from collections.abc import Callable, MappingView, Sequence
from functools import cached_property
from typing import Any

from jinja2.utils import Namespace

from mlxmoe.sizes import format_size

MOST_SECONDS = 5.0  # of this thread's own time on the processor
# Some templates walk the whole history for each message, so a long history gets more time.
SECONDS_PER_MESSAGE = 0.01
MOST_EXTRA_SECONDS = 55.0
MOST_ADDED = 8_000_000  # characters, beyond twice those of the messages and the other variables
MOST_HELD = 48_000_000  # bytes of all its values at one time, beyond a few copies of what it is given
LEAST_COUNTED = 2048  # bytes of a value that counts as held

_SECONDS_BETWEEN_LOOKS = 0.02
_LINE_ENDS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_ITEM_SIZE = 16  # an item of a list takes about as much memory as this many wide characters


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
        self._held: dict[int, object] = {}  # the large values that it has made, by their ids
        self._held_bytes = 0
        self._next_sweep = 0

    @cached_property
    def _given_size(self) -> int:
        """The characters of what the template is given. Few renderings come near enough to a limit to need it."""
        return len(repr(self._given))

    @property
    def _most_size(self) -> int:
        return MOST_ADDED + 2 * self._given_size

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

    def check_printable(self, value: object) -> None:
        """Checks the size of a value as text. A small list can hold one long text, or another list, many times."""
        size = 0
        waiting = [value]
        while waiting:
            item = waiting.pop()
            members = _members(item)
            size += len(item) if isinstance(item, str | bytes) else _ITEM_SIZE * len(members)
            self.check_size(size)
            waiting += members

    def hold(self, value: object) -> None:
        """Counts a large value that has just been made, for as long as the template keeps it."""
        if id(value) in self._held:
            return
        self._held[id(value)] = value
        self._held_bytes += _bytes_of(value)
        if self._held_bytes < self._next_sweep:
            return
        # Texts and lists cannot be weakly referred to. Two references are this dictionary's and the call's own.
        self._held = {key: self._held[key] for key in self._held if sys.getrefcount(self._held[key]) > 2}
        self._held_bytes = sum(map(_bytes_of, self._held.values()))
        self._next_sweep = self._held_bytes + MOST_HELD // 16
        if self._held_bytes > MOST_HELD and self._held_bytes > MOST_HELD + 16 * self._given_size:
            raise LimitReached(f"it holds over {format_size(MOST_HELD)} of its own")


def _members(value: object) -> Sequence[object]:
    if isinstance(value, Namespace):
        value = object.__getattribute__(value, "_Namespace__attrs")
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, MappingView):
        return list(value)  # type: ignore[call-overload, no-any-return]
    return value if isinstance(value, list | tuple) else ()


def _bytes_of(value: object) -> int:
    """The memory that a value takes, if any items that it has are small."""
    return sys.getsizeof(value) + (4 * _ITEM_SIZE * len(value) if isinstance(value, list | tuple) else 0)


# One step of a template cannot be interrupted, so the size of its result is estimated beforehand.


def size_of_operation(operator: str, left: Any, right: Any) -> int:
    """About the size of the result of `*`, `**` or `%`."""
    if isinstance(left, int) and isinstance(right, int):
        if operator == "**":
            return (left.bit_length() - 1) * right
        return left.bit_length() + right.bit_length()
    if operator == "*":
        count, repeated = (left, right) if isinstance(left, int) else (right, left)
        size = _size(repeated) + (_ITEM_SIZE * len(repeated) if isinstance(repeated, list | tuple) else 0)
        return count * size if isinstance(count, int) else 0
    if operator == "%":
        values = right.values() if isinstance(right, dict) else right if isinstance(right, tuple) else [right]
        return _formatted(left, list(values))
    return 0


def _length(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes | list | tuple) else 0


def _size(value: Any) -> int:
    """The length of a text, or of a list together with the texts in it."""
    return _length(value) + (sum(map(_length, value)) if isinstance(value, list | tuple) else 0)


def _itemized(subject: Any, _: Sequence[Any]) -> int:
    """The size of a text that is taken apart, at worst into its characters."""
    return _ITEM_SIZE * len(subject) if isinstance(subject, str | bytes) else 0


def _split(text: Any, arguments: Sequence[Any]) -> int:
    separator = next((each for each in arguments if isinstance(each, str)), None)
    return _ITEM_SIZE * (text.count(separator) if separator else len(text) // 2)


def _width(arguments: Sequence[Any]) -> int:
    """The largest number or the longest text among them."""
    return max((each if isinstance(each, int) else _length(each) for each in arguments), default=0)


def _padded(_: Any, arguments: Sequence[Any]) -> int:
    return _width(arguments)


def _grouped(subject: Any, arguments: Sequence[Any]) -> int:
    return _itemized(subject, arguments) + _ITEM_SIZE * _width(arguments)


def _indented(value: Any, arguments: Sequence[Any]) -> int:
    """Each line or tab of a text, and each member of anything else, is padded."""
    width = _width(arguments)
    if not width:
        return 0
    marks = "\n\t" if isinstance(value, str) else ",[{"
    return max(width, _ITEM_SIZE // 2) * (1 + sum(map(str(value).count, marks)))


def _wrapped(text: Any, arguments: Sequence[Any]) -> int:
    return _length(text) * max([_ITEM_SIZE, *map(_length, arguments)])


def _replaced(subject: Any, arguments: Sequence[Any]) -> int:
    if len(arguments) < 2:
        return 0
    text = str(subject)
    return len(text) + text.count(str(arguments[0])) * len(str(arguments[1]))


def _joined(subject: Any, arguments: Sequence[Any]) -> int:
    """The filter takes the items first, and the method the separator."""
    argument = arguments[0] if arguments else ""
    items, separator = (argument, subject) if isinstance(argument, list | tuple) else (subject, argument)
    return _size(items) + _itemized(items, ()) + _length(items) * _length(separator)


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
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _padded),
    **dict.fromkeys(("batch", "slice"), _grouped),
    **dict.fromkeys(("list", "sort", "unique", "groupby", "map", "select", "reject"), _itemized),
    **dict.fromkeys(
        (
            "selectattr",
            "rejectattr",
        ),
        _itemized,
    ),
    "splitlines": lambda text, _: _ITEM_SIZE * sum(map(text.count, _LINE_ENDS)),
    **dict.fromkeys(("title", "wordcount", "striptags", "urlize", "urlencode", "pprint"), _itemized),
    **dict.fromkeys(("split", "rsplit"), _split),
    **dict.fromkeys(("indent", "expandtabs", "tojson"), _indented),
    "wordwrap": _wrapped,
    "replace": _replaced,
    "join": _joined,
    "format": _formatted,
    "format_map": lambda pattern, arguments: _formatted(pattern, list(arguments[0].values())),
}
