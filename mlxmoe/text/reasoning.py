"""Sorts a reply, as it arrives, into reasoning and answer."""

from dataclasses import dataclass

from mlxmoe.text.detokenizer import unfinished_length

# gpt-oss writes messages of the form <|start|>assistant<|channel|>NAME<|message|>TEXT<|end|>.
CHANNEL, MESSAGE, END = "<|channel|>", "<|message|>", "<|end|>"


@dataclass
class Parts:
    reasoning: str = ""
    answer: str = ""
    answer_was_reasoning: bool = False


class ReasoningSplitter:
    def __init__(self, prompt_ending: str, opening: str | None = None, closing: str | None = None) -> None:
        opening, closing = opening or "<think>", closing or "</think>"
        # For each state, the markers that it looks for and the states that they lead to.
        self._exits: dict[str, dict[str, str]] = {
            "start": {opening: "reasoning", closing: "answer", CHANNEL: "header"},
            "unsure": {closing: "answer"},  # an answer, unless that tag comes
            "reasoning": {closing: "answer", END: "header"},
            "header": {MESSAGE: "reasoning"},
            "answer": {},
        }
        ending = prompt_ending.rstrip()
        self._state = "reasoning" if ending.endswith(opening) else "answer" if ending.endswith(closing) else "start"
        self._held = ""
        self._skips_space = self._state == "reasoning"

    def add(self, text: str, is_last: bool = False) -> Parts:
        parts = Parts()
        self._held += text
        while found := self._next_marker():
            at, marker = found
            before, self._held = self._held[:at], self._held[at + len(marker) :]
            following = self._exits[self._state][marker]
            if self._state == "unsure":
                parts.reasoning, parts.answer_was_reasoning = before, True
            elif self._state == "header":
                following = "answer" if before.rstrip().endswith("final") else following
            else:
                self._give(parts, before if self._state == "reasoning" else "")
            self._state, self._skips_space = following, True
        if self._state != "header":
            waiting = (
                len(self._held)
                if self._state == "start"
                else unfinished_length(self._held, [*self._exits[self._state]])
            )
            cut = len(self._held) - (0 if is_last else waiting)
            self._give(parts, self._held[:cut])
            self._held = self._held[cut:]
        return parts

    def _next_marker(self) -> tuple[int, str] | None:
        if self._state == "start":
            # Only at its very start can a reply open reasoning; later on it is talking about the tag.
            begun = self._held.lstrip()
            if not any(marker.startswith(begun) or begun.startswith(marker) for marker in self._exits["start"]):
                self._state = "unsure"
        places = [(self._held.find(marker), marker) for marker in self._exits[self._state]]
        return min((place for place in places if place[0] >= 0), default=None)

    def _give(self, parts: Parts, text: str) -> None:
        if self._skips_space:
            text = text.lstrip()
            self._skips_space = not text
        if self._state == "reasoning":
            parts.reasoning += text
        else:
            parts.answer += text
