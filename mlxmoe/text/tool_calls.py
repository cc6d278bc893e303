"""Finds a model's tool calls in its reply, with mlx-lm's parsers."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from mlx_lm.tokenizer_utils import TokenizerWrapper, _infer_tool_parser
from mlx_lm.tool_parsers import mistral

from mlxmoe.text.detokenizer import unfinished_length

Tools = list[dict[str, Any]]
Call = dict[str, Any]  # in OpenAI's shape


@dataclass(frozen=True)
class ToolSyntax:
    starts: tuple[str, ...]
    end: str  # empty if calls run to the end of the reply
    parse: Callable[[str, Tools], Any]


# mlx-lm has no parser for Granite 3, which writes the same JSON list as Mistral does.
# Its template asks for the first marker, but 3.1 answers with the second.
GRANITE = ToolSyntax(("<|tool_call|>", "<tool_call>"), "", mistral.parse_tool_call)


def tool_syntax(tokenizer: TokenizerWrapper, template: str, is_own_template: bool) -> ToolSyntax | None:
    if is_own_template and tokenizer.has_tool_calling:
        return ToolSyntax((tokenizer.tool_call_start,), tokenizer.tool_call_end, tokenizer.tool_parser)
    # mlx-lm has not seen the template of a GGUF file, or of a prompt_format.
    if name := _infer_tool_parser(SimpleNamespace(chat_template=template, get_vocab=tokenizer.get_vocab)):
        parser = import_module(f"mlx_lm.tool_parsers.{name}")
        return ToolSyntax((parser.tool_call_start,), parser.tool_call_end, parser.parse_tool_call)
    return GRANITE if GRANITE.starts[0] in template and "JSON list" in template else None


def as_granite_wrote_it(message: dict[str, Any]) -> dict[str, Any]:
    """Its template shows only a message's content."""
    if "tool_calls" not in message:
        return message
    calls = json.dumps([call["function"] for call in message["tool_calls"]], ensure_ascii=False)
    return {"role": message["role"], "content": message["content"] + GRANITE.starts[0] + calls}


class CallSplitter:
    """Sorts an answer, as it arrives, into text and whole calls. What cannot be parsed comes out as text."""

    def __init__(self, syntax: ToolSyntax, tools: Tools) -> None:
        self._syntax, self._tools = syntax, tools
        self._held = ""
        self._searched = 0  # how much of a held call is known not to end it
        self._follows_call = False

    def add(self, text: str, is_last: bool) -> tuple[str, list[Call]]:
        starts = self._syntax.starts
        self._held += text
        shown, calls = "", list[Call]()
        while True:
            if self._follows_call:
                self._held = self._held.lstrip()
                self._follows_call = not self._held
            places = [(at, start) for start in starts if (at := self._held.find(start)) >= 0]
            cut, start = min(places) if places else (len(self._held) - unfinished_length(self._held, starts), "")
            shown, self._held = shown + self._held[:cut], self._held[cut:]
            if not start or not (found := self._take_calls(start, is_last)):
                return shown + (self._held if is_last else ""), calls
            calls += found
            self._searched, self._follows_call = 0, True

    def _take_calls(self, start: str, is_last: bool) -> list[Call]:
        end = self._syntax.end
        # The closing marker may also be inside an argument, so each one is tried.
        while end and (at := self._held.find(end, max(self._searched, len(start)))) >= 0:
            self._searched = at + len(end)
            if calls := self._parsed(self._held[len(start) : at]):
                self._held = self._held[self._searched :]
                return calls
        if is_last and not end and (calls := self._parsed(self._held[len(start) :])):
            self._held = ""
            return calls
        return []

    def _parsed(self, text: str) -> list[Call]:
        try:
            found = self._syntax.parse(text, self._tools)
            return [_call(**each) for each in (found if isinstance(found, list) else [found])]
        except Exception:  # each parser fails in its own way
            return []


def _call(name: Any, arguments: Any = None, id: Any = None) -> Call:
    arguments = json.loads(arguments) if isinstance(arguments, str) else {} if arguments is None else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("not a call")
    return {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False, allow_nan=False)}
