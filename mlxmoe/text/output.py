"""Turns a reply's tokens into its text, reasoning and tool calls, and finds the stop strings that end it."""

from typing import Literal

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.options import GenerationOptions
from mlxmoe.stats import Chunk, Stats
from mlxmoe.text.detokenizer import Detokenizer, StopStrings
from mlxmoe.text.prompts import Prompt
from mlxmoe.text.reply import ReplyReader

FinishReason = Literal["stop", "length"] | None


class OutputProcessor:
    def __init__(self, tokenizer: TokenizerWrapper, prompt: Prompt, options: GenerationOptions) -> None:
        self._min_tokens = options.min_tokens
        self._detokenizer = Detokenizer(tokenizer, prompt.tokens)
        # In a conversation, the caller's stop strings are for the answer. A format's own apply anywhere.
        self._own_stops = [stop for stop in options.stop if isinstance(stop, str)]
        self._stops = StopStrings([*prompt.stops, *(self._own_stops if prompt.is_raw else ())])
        self._answer_stops = StopStrings(() if prompt.is_raw else self._own_stops)
        self._waits_for_reader = bool(self._own_stops) and not prompt.is_raw
        self._reader = ReplyReader(prompt.form, options, self._answer_stops)
        self._unshown = ""
        self._shown = 0  # characters

    def chunk(self, token: int, reason: FinishReason, stats: Stats) -> Chunk:
        """The chunk for the reply's next token. `reason` is "stop" for an end token, and "length" at the limit."""
        heeds_stops = stats.generated_tokens > self._min_tokens
        text, reason = self._text_of(token, reason, heeds_stops)
        self._reader.heeds_stops = heeds_stops
        parts = self._reader.add(text, reason)
        if self._reader.has_ended:
            reason = "stop"
        found = self._answer_stops.found or self._stops.found
        stop_string = found if found in self._own_stops else None
        return Chunk(self._show(text), token, reason, stats, **vars(parts), stop_string=stop_string)

    def _text_of(self, token: int, reason: FinishReason, heeds_stops: bool) -> tuple[str, FinishReason]:
        """The text that a token adds, and the reply's finish reason once stop strings are counted."""
        text = "" if reason == "stop" else self._detokenizer.add(token)
        if heeds_stops and reason != "stop":
            text, has_stopped = self._stops.add(text)
            if has_stopped:
                return text, "stop"
        if reason:
            text += self._stops.flush() + self._detokenizer.flush()
        return text, reason

    def _show(self, text: str) -> str:
        """The text that can be shown now. What may yet turn out to be part of a stop string in the answer waits."""
        if not self._waits_for_reader:
            return text
        text = self._unshown + text
        size = max(0, self._reader.sorted - self._shown)
        self._unshown = text[size:]
        self._shown += size
        return text[:size]
