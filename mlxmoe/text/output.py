"""Turns a reply's tokens into its text, and decides where it ends."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, Literal

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.options import GenerationOptions
from mlxmoe.stats import Chunk, Stats
from mlxmoe.text.detokenizer import Detokenizer, StopStrings
from mlxmoe.text.prompts import Prompt
from mlxmoe.text.reply import ReplyReader


class OutputProcessor:
    def __init__(
        self, tokenizer: TokenizerWrapper, prompt: Prompt, options: GenerationOptions, ends: Collection[int], limit: int
    ) -> None:
        self._ends, self._least, self._limit = ends, options.min_tokens, limit
        self._detokenizer = Detokenizer(tokenizer, prompt.tokens)
        # In a conversation, the caller's stop strings are for the answer. A format's own apply anywhere.
        self._own = own = [stop for stop in options.stop if isinstance(stop, str)]
        self._stops = StopStrings([*prompt.stops, *(own if prompt.is_raw else ())])
        self._answer_stops = StopStrings(() if prompt.is_raw else own)
        self._waits_for_reader = bool(own) and not prompt.is_raw
        self._reader = ReplyReader(prompt.form, options, self._answer_stops)
        self._unshown, self._shown = "", 0

    def chunk(self, token: int, stats: Stats, scores: Sequence[Any] | None) -> Chunk:
        """`scores` are arrays: the token's log-probability, the likeliest tokens, and theirs."""
        count, reader = stats.generated_tokens, self._reader
        reader.heeds_stops = count > self._least
        if token in self._ends:
            text, stopped = "", True
        elif count <= self._least:
            text, stopped = self._detokenizer.add(token), False
        else:
            text, stopped = self._stops.add(self._detokenizer.add(token))
        reason: Literal["stop", "length"] | None = "stop" if stopped else "length" if count == self._limit else None
        if reason:
            text += self._stops.flush() + (self._detokenizer.flush() if token in self._ends or not stopped else "")
        parts = reader.add(text, reason)
        reason = "stop" if reader.has_ended else reason
        found = self._answer_stops.found or self._stops.found
        stop_string = found if found in self._own else None
        chunk = Chunk(self._show(text), token, reason, stats, **vars(parts), stop_string=stop_string)
        if scores is None:
            return chunk
        logprob, likeliest, logprobs = (part.tolist() for part in scores)
        top = sorted(zip(likeliest, logprobs, strict=True), key=lambda pair: -pair[1])
        return replace(chunk, logprob=logprob[0], top_logprobs=tuple(top))

    def _show(self, text: str) -> str:
        """All of it, unless it may yet turn out to be part of a stop string in the answer."""
        if not self._waits_for_reader:
            return text
        text, size = self._unshown + text, max(0, self._reader.sorted - self._shown)
        self._unshown, self._shown = text[size:], self._shown + size
        return text[:size]
