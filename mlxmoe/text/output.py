"""Turns a reply's tokens into its text, and decides where it ends."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.options import GenerationOptions
from mlxmoe.stats import Chunk, Stats, ToolCall
from mlxmoe.text.detokenizer import CONTEXT, Detokenizer, StopStrings, decode
from mlxmoe.text.prompts import Prompt
from mlxmoe.text.reasoning import ReasoningSplitter
from mlxmoe.text.tool_calls import CallSplitter


class OutputProcessor:
    def __init__(
        self, tokenizer: TokenizerWrapper, prompt: Prompt, options: GenerationOptions, ends: Collection[int], limit: int
    ) -> None:
        self._ends, self._least, self._limit = ends, options.min_tokens, limit
        self._detokenizer = Detokenizer(tokenizer, prompt.tokens)
        self._stops = StopStrings([*prompt.stops, *(stop for stop in options.stop if isinstance(stop, str))])
        self._calls = prompt.tool_syntax and CallSplitter(prompt.tool_syntax, list(map(dict, options.tools)))
        self._called, self._allows_many = 0, options.parallel_tool_calls
        self._reasoning = ReasoningSplitter(
            decode(tokenizer, prompt.tokens[-CONTEXT:]), tokenizer.think_start, tokenizer.think_end
        )

    def chunk(self, token: int, stats: Stats, scores: Sequence[Any] | None) -> Chunk:
        """`scores` are arrays: the token's log-probability, the likeliest tokens, and theirs."""
        count = stats.generated_tokens
        if token in self._ends:
            text, stopped = "", True
        elif count <= self._least:
            text, stopped = self._detokenizer.add(token), False
        else:
            text, stopped = self._stops.add(self._detokenizer.add(token))
        reason: Literal["stop", "length"] | None = "stop" if stopped else "length" if count == self._limit else None
        if reason:
            text += self._stops.flush() + (self._detokenizer.flush() if token in self._ends or not stopped else "")
        parts = self._reasoning.add(text, is_last=reason is not None)
        chunk = Chunk(text, token, reason, stats, parts.reasoning, parts.answer, parts.answer_was_reasoning)
        if self._calls:
            answer, found = self._calls.add(parts.answer, is_last=reason is not None)
            if found and not self._allows_many:
                found, reason = found[:1], "stop"
            calls = tuple(ToolCall(index, **call) for index, call in enumerate(found, self._called))
            self._called += len(calls)
            chunk = replace(chunk, answer=answer, tool_calls=calls, finish_reason=reason)
        if scores is None:
            return chunk
        logprob, likeliest, logprobs = (part.tolist() for part in scores)
        top = sorted(zip(likeliest, logprobs, strict=True), key=lambda pair: -pair[1])
        return replace(chunk, logprob=logprob[0], top_logprobs=tuple(top))
