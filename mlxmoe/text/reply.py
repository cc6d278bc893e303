"""Sorts a reply, as it arrives, into reasoning, answer and tool calls."""

import re
from dataclasses import dataclass
from typing import Literal

from mlxmoe.options import GenerationOptions
from mlxmoe.stats import ToolCall, join_calls
from mlxmoe.text.call_reader import CallReader
from mlxmoe.text.call_syntax import CallSyntax
from mlxmoe.text.detokenizer import StopStrings
from mlxmoe.text.literals import whole_literal
from mlxmoe.text.quoted_markers import MarkerFinder
from mlxmoe.text.reasoning import ReasoningSyntax
from mlxmoe.text.scanner import Scanner, Waits, ignore

LONGEST_HEADER = 160  # characters
_HEADER = re.compile(r"[\w <|>=.\-]*")
_RECIPIENT = re.compile(r"to=([\w.\-]+)")
_NOT_FOR_THE_USER = re.compile(r"analysis|think|to=(?!user|commentary)")


@dataclass(frozen=True)
class ReplyForm:
    """What a prompt implies about its reply."""

    reasoning: ReasoningSyntax | None = None
    calls: CallSyntax | None = None  # if tools are on offer
    # Where the prompt leaves off: before any reasoning, inside it, after it, or inside the answer.
    start: Literal["open", "reasoning", "closed", "answer"] = "open"
    begun: str = ""  # of that reasoning or answer, when a message is continued
    is_on_new_line: bool = False


@dataclass
class Parts:
    reasoning: str = ""
    answer: str = ""
    answer_was_reasoning: bool = False
    tool_calls: tuple[ToolCall, ...] = ()


class ReplyReader:
    def __init__(self, form: ReplyForm, options: GenerationOptions, stops: StopStrings) -> None:
        self._form = form
        self._stops = stops
        self._scanner = Scanner()
        # Under a grammar there are no slips to forgive, and the two must agree on where each part begins.
        self._is_constrained = options.is_constrained
        self._is_verbatim = options.constrains_answer
        self._allows_many = options.parallel_tool_calls
        self._calls = form.calls and CallReader(self._scanner, form.calls, options, self._allows_many)
        self._quoted_calls = CallReader(self._scanner, form.calls, options, allows_many=True) if form.calls else None
        self._triggers = self._calls.triggers if self._calls else ()
        self._parts = Parts()
        self._space = ""  # spaces are held back, since those before a call are dropped
        self._holds_calls = False
        self._has_answer = False
        self._only_thought = 0  # up to here, calls in the reasoning are known not to be meant
        self._parser = self._reply()
        self.heeds_stops = True
        self.sorted = 0  # how much of the text is known to come before any stop string
        self.has_ended = False  # by a stop string, or by the only call that is allowed

    def add(self, text: str, ending: Literal["stop", "length"] | None = None) -> Parts:
        scanner = self._scanner
        scanner.text += text
        scanner.is_over = ending is not None
        scanner.was_cut = ending == "length"
        next(self._parser, None)
        if ending and not self.has_ended:
            self._parts.answer += self._space + self._stops.flush()
            self.sorted = len(scanner.text)
        parts = self._parts
        self._parts = Parts()
        if self._calls and self._calls.pieces and not self._holds_calls:
            parts.tool_calls = join_calls(self._calls.pieces)
            self._calls.pieces = []
        return parts

    def _reply(self) -> Waits[None]:
        scanner = self._scanner
        form = self._form
        syntax = form.reasoning
        state = form.start
        is_first = form.start in ("open", "answer")
        if syntax and state == "reasoning" and not form.begun:
            yield from scanner.take(syntax.opening)  # which some models repeat
        while not self.has_ended and not (scanner.is_over and scanner.at == len(scanner.text)):
            if state == "reasoning":
                yield from self._reasoning()
                state = "closed"
            elif not (is_first and form.begun) and (yield from self._read_calls(may_be_unmarked=state != "answer")):
                state = "closed"
            elif state != "answer" and (following := (yield from self._opening(state == "open"))):
                state = following
            else:
                if not is_first and not (self._is_verbatim and form.start == state == "closed" and not scanner.at):
                    yield from scanner.skip_space()
                yield from self._answer(may_be_reasoning=state == "open")
                state = "closed"
            is_first = False

    def _opening(self, is_open: bool) -> Waits[Literal["reasoning", "closed", "answer"] | None]:
        """Passes a marker that comes between the parts, and says what follows it."""
        scanner = self._scanner
        syntax = self._form.reasoning
        if not syntax:
            return None
        if syntax.header_ends:
            return (yield from self._header(syntax))
        markers = [syntax.opening, syntax.closing] if is_open or not self._is_constrained else []
        marker = yield from scanner.take(*filter(None, (*markers, syntax.answer_opening, *syntax.breaks)))
        if not marker:
            return None
        return "reasoning" if marker == syntax.opening else "answer" if marker == syntax.answer_opening else "closed"

    def _header(self, syntax: ReasoningSyntax) -> Waits[Literal["reasoning", "closed", "answer"] | None]:
        scanner = self._scanner
        start = scanner.at
        marker = yield from scanner.until(syntax.header_ends + self._triggers, ignore, LONGEST_HEADER)
        header = scanner.text[start : scanner.at].strip()
        recipient = _RECIPIENT.search(scanner.text, start, scanner.at)
        is_header = _HEADER.fullmatch(header)
        if self._calls and is_header and recipient and recipient[1] in self._calls.names and not self._is_constrained:
            end = scanner.at
            scanner.at = recipient.start(1)  # gpt-oss has left out "functions."
            if self._form.calls and "$rest" in self._form.calls.call and (yield from self._calls.read()):
                self.has_ended = not self._allows_many
                return "closed"
            scanner.at = end
        if marker in syntax.header_ends and is_header:
            scanner.at += len(marker)
            is_private = _NOT_FOR_THE_USER.search(header + marker) and not (yield from scanner.peek(*self._triggers))
            return "reasoning" if is_private else "answer"
        if marker and header and is_header:
            return "closed"
        if scanner.is_over and not marker and header.startswith((*syntax.breaks, "to=")):
            return "closed"  # the reply ended inside it
        scanner.at = start
        return None

    def _reasoning(self) -> Waits[None]:
        scanner = self._scanner
        syntax = self._form.reasoning
        assert syntax
        slips = (*syntax.breaks, *filter(None, [syntax.answer_opening]), *self._triggers)
        markers = (syntax.end, *(() if self._is_constrained else slips))
        finder = self._marker_finder()
        if scanner.at or not self._form.begun:
            yield from scanner.skip_space()
        while marker := (yield from finder.until(markers, self._think, end=syntax.end)):
            if marker not in self._triggers:
                scanner.at += len(marker) if marker == syntax.end and not syntax.header_ends else 0
                return
            if (yield from self._ends_with_calls(syntax)):
                return
            scanner.at += len(marker)
            self._think(marker)

    def _marker_finder(self) -> MarkerFinder:
        begun = "" if self._scanner.at else self._form.begun
        message_end = self._form.reasoning.end if self._form.reasoning else ""
        return MarkerFinder(self._scanner, self._quoted_calls, begun, message_end)

    def _ends_with_calls(self, syntax: ReasoningSyntax) -> Waits[bool]:
        """Calls inside the reasoning are meant if the reply ends with them. Otherwise they are only thought about."""
        scanner = self._scanner
        calls = self._calls
        assert calls
        start = scanner.at
        count = calls.count
        known = len(calls.pieces)
        if start < self._only_thought:
            return False
        self._holds_calls = True
        while (yield from scanner.peek(*self._triggers)) and (yield from calls.read()):
            pass
        closed_at = scanner.text.find(syntax.end, start, scanner.at)
        self._only_thought = scanner.at if closed_at < 0 else closed_at
        are_whole = closed_at < 0 and all(whole_literal(call.arguments) for call in join_calls(calls.pieces[known:]))
        yield from scanner.take(syntax.end)
        are_meant = calls.count > count and are_whole and (yield from scanner.ends()) and not scanner.was_cut
        if not are_meant:
            scanner.at = start
            calls.count = count
            calls.pieces = calls.pieces[:known]
        self._holds_calls = False
        return are_meant

    def _answer(self, may_be_reasoning: bool) -> Waits[None]:
        """Up to a marker that ends it, or to the end of some calls."""
        scanner = self._scanner
        syntax = self._form.reasoning
        breaks = syntax.breaks if syntax else ()
        unsure = may_be_reasoning and not self._is_constrained and not self._has_answer
        tags = (syntax.opening, syntax.closing) if syntax and unsure and not syntax.header_ends else ()
        finder = self._marker_finder()
        while marker := (
            yield from finder.until(() if self._is_verbatim else (*tags, *breaks, *self._triggers), self._say)
        ):
            if self.has_ended or (marker in self._triggers and (yield from self._read_calls())):
                return
            if marker in breaks:
                scanner.at += len(marker)
                return
            is_quoted = scanner.text[scanner.at - 1] in " \"'`("
            scanner.at += len(marker)
            if tags and marker == tags[1] and not is_quoted:
                thought = self._parts.answer + self._space + self._stops.flush()
                self._parts = Parts(reasoning=thought, answer_was_reasoning=True)
                self._space = ""
                return
            tags = () if marker in tags else tags  # it is talking about them
            self._say(marker)

    def _read_calls(self, may_be_unmarked: bool = False) -> Waits[bool]:
        calls = self._calls
        if not calls:
            return False
        if (yield from self._scanner.peek(*self._triggers)):
            found = yield from calls.read()
        elif may_be_unmarked and not self._has_answer and not (self._is_verbatim and self._triggers):
            found = not (self._is_constrained and calls.count) and (
                yield from calls.read_unmarked(self._is_constrained)
            )
        else:
            found = False
        if found:
            held = self._stops.flush()
            self._parts.answer += (self._space + held).rstrip()
            self._space = ""
            self.sorted = self._scanner.at
            self.has_ended = self.has_ended or bool(calls.count and not self._allows_many)
        return bool(found)

    def _think(self, text: str) -> None:
        self._parts.reasoning += text
        self.sorted = self._scanner.at

    def _say(self, text: str) -> None:
        """`text` is what the scanner has just passed."""
        if self.has_ended:
            return
        held = self._stops.held
        shown, self.has_ended = self._stops.add(text) if self.heeds_stops else (text, False)
        self.sorted = self._scanner.at - len(held + text) + len(shown)
        shown = self._space + shown
        kept = shown.rstrip() if self._calls and not self.has_ended else shown
        self._parts.answer += kept
        self._space = shown[len(kept) :]
        self._has_answer = self._has_answer or bool(kept.strip())
