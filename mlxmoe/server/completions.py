"""/v1/completions, and what /v1/chat/completions shares with it."""

import codecs
import threading
import time
from abc import abstractmethod
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from mlxmoe.api import PreparedRequest
from mlxmoe.server.api_errors import APIError, invalid, unsupported
from mlxmoe.server.body import Json
from mlxmoe.server.choice import Choice, Piece
from mlxmoe.server.job import Job, event, new_id
from mlxmoe.server.parameters import MAX_CHOICES, CompletionParameters, in_range_of
from mlxmoe.server.served import ServedModel
from mlxmoe.stats import Chunk, Completion
from mlxmoe.text.detokenizer import decode
from mlxmoe.text.prompts import PromptLike


class ChoicesJob(Job):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    STREAMED_OBJECT: ClassVar[str]

    def __init__(self, asked: CompletionParameters, prompts: Sequence[PromptLike]) -> None:
        super().__init__(asked, prompts, asked.options(), asked.n)
        self._streams_usage = asked.stream_options.include_usage
        self._id = new_id(self.ID_PREFIX)
        self._created = int(time.time())

    @abstractmethod
    def _has_text(self, chunk: Chunk) -> bool:
        """True if a chunk adds anything to what this protocol shows of a reply."""

    @abstractmethod
    def _content(self, choice: Choice, piece: Piece) -> Json: ...

    def _choice(self, choice: Choice, piece: Piece) -> Json:
        reason = choice.ending.reason if choice.ending else None
        return {"index": choice.index, **self._content(choice, piece), "finish_reason": reason}

    def _heading(self) -> Json:
        kind = self.STREAMED_OBJECT if self.is_streamed else self.OBJECT
        return {"id": self._id, "object": kind, "created": self._created, "model": self.model_name}

    def _event(self, choice: Json) -> str:
        return event(self._heading() | {"choices": [choice]} | ({"usage": None} if self._streams_usage else {}))

    def _usage(self) -> Json:
        endings = [choice.ending for choice in self.choices if choice.ending]
        stats = [ending.stats for ending in endings]
        # A prompt counts once, as the choice that computed it saw it.
        starts = range(0, len(stats), self.n)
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
            "completion_tokens_details": {"reasoning_tokens": sum(ending.reasoning_tokens for ending in endings)},
        }

    def response(self, completions: Sequence[Completion]) -> Json:
        return self._heading() | {"choices": list(map(self._choice, self.choices, completions)), "usage": self._usage()}

    def opening(self) -> str:
        return ""

    def events(self, choice: Choice, chunk: Chunk) -> str:
        is_news = self._has_text(chunk) or choice.scored or choice.ending
        return self._event(self._choice(choice, chunk)) if is_news else ""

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

    def prepare(self, served: ServedModel, cancel: threading.Event) -> list[PreparedRequest]:
        requests = super().prepare(served, cancel)
        if self._asked.echo and not cancel.is_set():
            texts = [it if isinstance(it, str) else decode(served.model.tokenizer, it) for it in self._asked.prompt]
            self._echoes = {index: texts[index // self.n] for index in range(len(self.choices))}
        return requests

    def _has_text(self, chunk: Chunk) -> bool:
        return bool(chunk.text)

    def _content(self, choice: Choice, piece: Piece) -> Json:
        scored = choice.take_scored()
        offsets = []
        for token in scored:
            offsets.append(self._offsets[choice.index])
            self._offsets[choice.index] += len(self._characters[choice.index].decode(token.spelling))
        logprobs = {
            "tokens": [token.text for token in scored],
            "token_logprobs": [token.logprob for token in scored],
            "top_logprobs": [{each.text: each.logprob for each in (*token.likeliest, token)} for token in scored],
            "text_offset": offsets,
        }
        text = self._echoes.pop(choice.index, "") + piece.text
        return {"text": text, "logprobs": None if self._asked.logprobs is None else logprobs}
