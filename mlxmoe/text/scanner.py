"""Reads text that is still arriving.

A parser is a generator, which yields whenever it cannot go on without more text. So it reads from top to bottom like
one that has the whole, and where the text is cut into pieces makes no difference to it.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import TypeVar

T = TypeVar("T")
Waits = Generator[None, None, T]
Give = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Malformed(Exception):
    """The text is not what the parser looks for."""


class Scanner:
    def __init__(self) -> None:
        self.text, self.at = "", 0
        self.is_over = False
        self.was_cut = False  # it is over, though not because the model ended it

    def skip_space(self) -> Waits[None]:
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or self.is_over:
                return
            yield

    def ends(self) -> Waits[bool]:
        """Whether only spaces are left."""
        start = self.at
        yield from self.skip_space()
        ended, self.at = self.at == len(self.text), start
        return ended

    def take(self, *markers: str, after_space: bool = True) -> Waits[str]:
        """Passes the longest of the markers that comes next, and returns it. If none does, nothing is passed."""
        if not markers:
            return ""
        start = self.at
        if after_space:
            yield from self.skip_space()
        while (found := _finder(markers, self.is_over).match(self.text, self.at)) and found.lastgroup:
            yield
        self.at = found.end() if found else start
        return found[0] if found else ""

    def peek(self, *markers: str, after_space: bool = True) -> Waits[str]:
        start = self.at
        marker = yield from self.take(*markers, after_space=after_space)
        self.at = start
        return marker

    def until(self, markers: tuple[str, ...], give: Give, most: int | None = None) -> Waits[str]:
        """Gives the text before the next marker as it comes, and returns that marker without passing it.

        It returns nothing at the end, or if the marker does not begin within `most` characters.
        """
        limit = None if most is None else self.at + most
        while True:
            found = _finder(markers, self.is_over).search(self.text, self.at)
            start, self.at = self.at, found.start() if found else len(self.text)
            if self.at > start:
                give(self.text[start : self.at])
            if limit is not None and self.at > limit:
                return ""
            if self.is_over or (found and not found.lastgroup):
                return found[0] if found else ""
            yield

    def run(self, characters: str, most: int) -> Waits[str]:
        """Passes and returns as many as `most` characters of a regular expression's class."""
        pattern = re.compile(f"{characters}{{0,{most}}}")
        while (found := pattern.match(self.text, self.at)) and found.end() == len(self.text) and not self.is_over:
            yield
        assert found
        self.at = found.end()
        return found[0]


def ignore(_: str) -> None:
    pass


@lru_cache(maxsize=512)
def _finder(markers: tuple[str, ...], is_over: bool) -> re.Pattern[str]:
    """Finds a marker; or, in the group `begun`, an ending that may yet become one."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    begun = "|".join({re.escape(marker[:size]) for marker in markers for size in range(1, len(marker))})
    first = "".join({re.escape(marker[0]) for marker in markers})
    if is_over:
        return re.compile(whole)
    return re.compile(rf"(?=[{first}]|\Z)(?:(?P<begun>{begun}|)\Z|{whole})" if markers else r"(?P<begun>)\Z")
