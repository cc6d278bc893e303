"""A model in memory, and the replies that run on it."""

from collections.abc import Generator
from contextlib import closing
from copy import copy
from functools import partial
from pathlib import Path

import mlxmoe
from mlxmoe.api import client_of
from mlxmoe.engine.engine import Request
from mlxmoe.errors import CheckpointError, ClosedError, ComputeError, ContextError, OptionError, RankError
from mlxmoe.model import engine_of
from mlxmoe.options import GenerationOptions
from mlxmoe.server.body import Json
from mlxmoe.server.cached_tokens import in_whole_messages, message_markers
from mlxmoe.server.delta import Delta, Deltas, Ending
from mlxmoe.server.logprobs import score
from mlxmoe.server.metrics import Metrics
from mlxmoe.text.prompts import PromptLike, TooLong, make_prompt

MOST_COUNTED = 250_000  # tokens beyond the context


class ServedModel:
    def __init__(self, model: mlxmoe.Model, name: str, prompt_format: str | Path | None, metrics: Metrics) -> None:
        self.model, self.name, self._prompt_format, self._metrics = model, name, prompt_format, metrics
        self._runner = engine_of(model).runner
        self.batch_size = self._runner.model.options.batch_size
        self._markers = message_markers(model.tokenizer)
        # The latest news of each reply that has begun.
        self.activity: dict[object, mlxmoe.Progress | mlxmoe.Stats] = {}
        self.last_failure: mlxmoe.Error | None = None  # until a reply succeeds
        self._breakage: mlxmoe.Error | None = None
        if prompt_format:
            self._try_prompt_format()

    def _try_prompt_format(self) -> None:
        """So that a broken file is reported now. Nothing is computed. Some demand a system message; some refuse it."""
        try:
            self.request("Hi", {})
        except OptionError:
            self.request("Hi", {"system": "Help."})

    def breakage(self) -> mlxmoe.Error | None:
        """Why the model has to be loaded again before it can answer, if it has."""
        try:
            engine_of(self.model).thread.check_open()
            self._runner.model.manager.check_files()
        except mlxmoe.Error as error:
            return error
        return self._breakage

    def _options(self, given: Json) -> GenerationOptions:
        chat = {} if given.get("raw") else {"prompt_format": self._prompt_format}
        return GenerationOptions.from_keywords(self.model.sampling | chat | given)

    def request(self, prompt: PromptLike, options: Json) -> Request:
        return client_of(self.model).request(prompt, self._options(options))

    def count_tokens(self, prompt: PromptLike, options: Json) -> int:
        """Beyond the context too, since clients count to find out whether a prompt fits."""
        most, checked = self._runner.plan.context + MOST_COUNTED, self._options(options | {"seed": None})
        try:
            return len(make_prompt(prompt, checked, self.model.tokenizer, self._runner.vocabulary, most).tokens)
        except TooLong:
            raise ContextError(f"The prompt has over {most:,} tokens, which are too many to count.") from None

    def reply(self, request: Request, index: int, seed: int | None) -> Deltas:
        prompt, options, key = request[0], copy(request[1]), object()
        options.seed, options.on_progress = seed, partial(self.activity.__setitem__, key)
        has_called, reasoning_tokens = False, 0
        try:
            with self._metrics.replies.track_inprogress(), closing(self._chunks((prompt, options))) as chunks:
                for chunk in chunks:
                    stats = chunk.stats
                    if stats.generated_tokens == 1 or chunk.finish_reason:  # the metrics and the usage come from these
                        stats = in_whole_messages(stats, prompt.tokens, self._markers)
                    self._metrics.count_token(stats)
                    self.activity[key], self.last_failure = stats, None
                    has_called = has_called or bool(chunk.tool_calls)
                    if chunk.reasoning or chunk.answer_was_reasoning:
                        reasoning_tokens = stats.generated_tokens
                    reason = "tool_calls" if has_called and chunk.finish_reason == "stop" else chunk.finish_reason
                    ending = Ending(reason, stats, reasoning_tokens, chunk.stop_string) if reason else None
                    scored = score(chunk, self.model.tokenizer)
                    if options.raw:
                        yield Delta(index, chunk.text, scored=scored, ending=ending)
                    else:
                        sorted_ = chunk.answer, chunk.reasoning, chunk.answer_was_reasoning, chunk.tool_calls
                        yield Delta(index, *sorted_, scored, ending)
        finally:
            self.activity.pop(key, None)

    def _chunks(self, request: Request) -> Generator[mlxmoe.Chunk, None, None]:
        try:
            yield from client_of(self.model).stream(request)
        except (CheckpointError, ClosedError, RankError) as error:
            self._breakage = type(error)(str(error))  # without the traceback, which holds the request
            raise
        except ComputeError as error:
            self.last_failure = ComputeError(str(error))
            raise
