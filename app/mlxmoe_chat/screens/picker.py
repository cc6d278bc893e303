"""A list to search and choose from."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Generic, TypeVar

from textual import on
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.content import Content
from textual.screen import ModalScreen
from textual.style import Style
from textual.widgets import Input, OptionList

from mlxmoe_chat.visible import visible

T = TypeVar("T")
BEFORE_MATCH, EXCERPT = 24, 200  # characters


@dataclass
class Choice(Generic[T]):
    value: T
    title: str
    detail: str
    texts: Sequence[str] = ()  # searched too, and the line that matches is shown

    @cached_property
    def _folded(self) -> list[str]:
        return [text.casefold() for text in self.texts]

    def matches(self, search: str) -> bool:
        texts = [f"{self.title} {self.detail}".casefold(), *self._folded]
        return all(any(word in text for text in texts) for word in search.casefold().split())

    def best_line(self, search: str) -> tuple[int, str] | None:
        """The first line that has the most of these words, and which of the texts it is in."""
        words, best, most = search.casefold().split(), None, 0
        for place, text in enumerate(self._folded):
            for line in self.texts[place].splitlines() if sum(word in text for word in words) > most else ():
                if (count := sum(word in line.casefold() for word in words)) > most:
                    best, most = (place, line), count
        return best

    def shown(self, search: str) -> Content:
        lines = [Content.styled(visible(self.title), "bold"), Content.styled(visible(self.detail), "dim")]
        if found := self.best_line(search):
            words, line = re.compile("|".join(map(re.escape, search.split())), re.IGNORECASE), found[1].strip()
            start = max(0, (match.start() if (match := words.search(line)) else 0) - BEFORE_MATCH)
            excerpt = "…" * bool(start) + line[start : start + EXCERPT] + "…" * (len(line) > start + EXCERPT)
            lines.append(Content(visible(excerpt)).highlight_regex(words, style=Style(reverse=True)))
        return Content("\n").join(lines)


class Picker(ModalScreen[T | None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("escape", "dismiss", "Close"),
        Binding("up", "move(-1)", show=False),
        Binding("down", "move(1)", show=False),
    ]

    def __init__(self, heading: str, choices: Sequence[Choice[T]], search: str = "", hint: str = "Search") -> None:
        super().__init__()
        self.choices, self._shown = list(choices), list(choices)
        self._heading, self.search, self.options = heading, Input(search, placeholder=hint), OptionList(markup=False)
        self.options.can_focus = False

    def compose(self) -> ComposeResult:
        with Vertical(classes="dialog") as dialog:
            dialog.border_title, dialog.border_subtitle = self._heading, "Enter chooses · Esc closes"
            yield from (self.search, self.options)

    def on_mount(self) -> None:
        self.refill()

    @on(Input.Changed)
    def _on_search(self) -> None:
        self.options.highlighted = None
        self.refill()

    def refill(self) -> None:
        place = self.options.highlighted or 0
        self._shown = [choice for choice in self.choices if choice.matches(self.search.value)]
        self.options.set_options(choice.shown(self.search.value) for choice in self._shown)
        self.options.highlighted = min(place, len(self._shown) - 1) if self._shown else None

    def action_move(self, step: int) -> None:
        if self._shown:
            self.options.highlighted = ((self.options.highlighted or 0) + step) % len(self._shown)

    @on(Input.Submitted)
    @on(OptionList.OptionSelected)
    def _on_chosen(self) -> None:
        place = self.options.highlighted
        self.choose(self.without_match() if place is None else self._shown[place].value)

    def choose(self, value: T | None) -> None:
        self.dismiss(value)

    def without_match(self) -> T | None:
        return None
