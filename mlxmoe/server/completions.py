"""/v1/completions, and what /v1/chat/completions shares with it."""

import codecs
import threading
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from mlxmoe.server.api_errors import APIError, invalid, unsupported
from mlxmoe.server.body import Json
from mlxmoe.server.delta import Delta, Deltas, Ending
from mlxmoe.server.job import Job, event, new_id
from mlxmoe.server.parameters import MAX_CHOICES, CompletionParameters, in_range_of
from mlxmoe.server.served import ServedModel
from mlxmoe.text.detokenizer import decode
from mlxmoe.text.prompts import PromptLike


class ChoicesJob(Job):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    STREAMED_OBJECT: ClassVar[str]

    def __init__(self, asked: CompletionParameters, prompts: Sequence[PromptLike]) -> None:
        super().__init__(asked, prompts, asked.options(), asked.n)
        self._streams_usage = asked.stream_options.include_usage
        self._id, self._created = new_id(self.ID_PREFIX), int(time.time())
        self._endings: dict[int, Ending] = {}

    @abstractmethod
    def _content(self, delta: Delta) -> Json: ...

    def _choice(self, delta: Delta) -> Json:
        if delta.ending:
            self._endings[delta.index] = delta.ending
        return {"index": delta.index, **self._content(delta), "finish_reason": delta.ending and delta.ending.reason}

    def _heading(self) -> Json:
        kind = self.STREAMED_OBJECT if self.is_streamed else self.OBJECT
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model_name}

    def _event(self, choice: Json) -> str:
        return event(self._heading() | {"choices": [choice]} | ({"usage": None} if self._streams_usage else {}))

    def _usage(self) -> Json:
        stats = [self._endings[index].stats for index in range(self.choices)]
        # A prompt counts once, as the choice that computed it saw it.
        starts = range(0, self.choices, self.n)
        prompts = [min(stats[start : start + self.n], key=lambda each: each.cached_tokens) for start in starts]
        generated = sum(each.generated_tokens for each in stats)
        return {
            "prompt_tokens": self.prompt_tokens,
            "completion_tokens": generated,
            "total_tokens": self.prompt_tokens + generated,
            "prompt_tokens_details": {
                "cached_tokens": sum(each.cached_tokens for each in prompts),
                "disk_cached_tokens": sum(each.disk_cached_tokens for each in prompts),
            },
            "completion_tokens_details": {
                "reasoning_tokens": sum(ending.reasoning_tokens for ending in self._endings.values())
            },
        }

    def response(self, choices: Sequence[Delta]) -> Json:
        return self._heading() | {"choices": list(map(self._choice, choices)), "usage": self._usage()}

    def opening(self) -> str:
        return ""

    def events(self, delta: Delta) -> str:
        return self._event(self._choice(delta))

    def keep_alive(self) -> str:
        return ": keep-alive\n\n"

    def closing(self) -> str:
        usage = event(self._heading() | {"choices": [], "usage": self._usage()}) if self._streams_usage else ""
        return usage + "data: [DONE]\n\n"

    def failure(self, error: APIError) -> str:
        return event(error.for_openai())


def _as_prompts(given: Any) -> list[Any]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and set(map(type, value)) <= {int})

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise ValueError("it must be text, a list of token ids, or a list of either")


class TextParameters(CompletionParameters):
    UNSUPPORTED: ClassVar = CompletionParameters.UNSUPPORTED | {
        "suffix": ([""], "put the model's own fill-in-the-middle tokens in the prompt"),
        "best_of": ([1], "use n with logprobs, and choose among the results"),
    }

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: int | None = in_range_of("logprobs")

    def options(self) -> Json:
        usual = max(16, self.min_tokens or 0)  # as at OpenAI; a base model never ends its turn
        return {"max_tokens": usual, "logprobs": self.logprobs, "raw": True} | super().options()


class TextJob(ChoicesJob):
    ID_PREFIX, OBJECT, STREAMED_OBJECT = "cmpl-", "text_completion", "text_completion"

    def __init__(self, body: bytes) -> None:
        self._asked = asked = TextParameters.parse(body)
        if asked.echo and asked.logprobs is not None:
            raise unsupported("echo", "a prompt's own logprobs are not computed; leave out echo or logprobs")
        if len(asked.prompt) * asked.n > MAX_CHOICES:
            raise invalid("prompt", f"ask for at most {MAX_CHOICES} choices in all")
        super().__init__(asked, asked.prompt)
        self._echoes: dict[int, str] = {}
        # Offsets come from the tokens, since text waits while it may be the start of a stop string.
        self._offsets: Counter[int] = Counter()
        self._characters = defaultdict[int, Any](lambda: codecs.getincrementaldecoder("utf-8")("replace"))

    def prepare(self, served: ServedModel, cancel: threading.Event) -> list[Deltas]:
        choices = super().prepare(served, cancel)
        if self._asked.echo and not cancel.is_set():
            texts = [it if isinstance(it, str) else decode(served.model.tokenizer, it) for it in self._asked.prompt]
            self._echoes = {index: texts[index // self.n] for index in range(self.choices)}
        return choices

    def _content(self, delta: Delta) -> Json:
        offsets = []
        for token in delta.scored:
            offsets.append(self._offsets[delta.index])
            self._offsets[delta.index] += len(self._characters[delta.index].decode(token.spelling))
        logprobs = {
            "tokens": [token.text for token in delta.scored],
            "token_logprobs": [token.logprob for token in delta.scored],
            "top_logprobs": [{each.text: each.logprob for each in (*token.likeliest, token)} for token in delta.scored],
            "text_offset": offsets,
        }
        text = self._echoes.pop(delta.index, "") + delta.text
        return {"text": text, "logprobs": None if self._asked.logprobs is None else logprobs}
