"""/v1/completions."""

import codecs
import threading
from contextlib import closing
from itertools import product
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator

from mlxmoe.options import is_whole
from mlxmoe.server.api_errors import APIError, unsupported
from mlxmoe.server.job import Delta, Deltas, Job, Json
from mlxmoe.server.logprobs import score
from mlxmoe.server.parameters import MAX_CHOICES, Parameters, in_range_of
from mlxmoe.server.served import Chunks, Served
from mlxmoe.text.detokenizer import decode


def _as_prompts(given: Any) -> list[Any]:
    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and all(map(is_whole, value)))

    if is_prompt(given):
        return [given]
    if isinstance(given, list) and all(map(is_prompt, given)):
        return given
    raise ValueError("it must be text, a list of token ids, or a list of either")


class TextParameters(Parameters):
    UNSUPPORTED: ClassVar = Parameters.UNSUPPORTED | {
        "suffix": ([""], "put the model's own fill-in-the-middle tokens in the prompt"),
        "best_of": ([1], "use n with logprobs, and choose among the results"),
    }

    prompt: Annotated[list[Any], BeforeValidator(_as_prompts)]
    echo: bool = False
    logprobs: int | None = in_range_of("logprobs")

    def options(self, choice: int) -> dict[str, Any]:
        usual = max(16, self.min_tokens or 0)  # as at OpenAI; a base model never ends its turn
        return {"max_tokens": usual, "logprobs": self.logprobs, "raw": True} | super().options(choice)


class TextJob(Job):
    ID_PREFIX, OBJECT, STREAMED_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, served: Served, body: bytes, cancel: threading.Event) -> None:
        asked = TextParameters.parse(body)
        if asked.echo and asked.logprobs is not None:
            raise unsupported("echo", "a prompt's own logprobs are not computed; leave out echo or logprobs")
        if len(asked.prompt) * asked.n > MAX_CHOICES:
            raise APIError(400, "invalid_value", f"Ask for at most {MAX_CHOICES} choices in all.", "prompt")
        choices = []
        for index, (prompt, choice) in enumerate(product(asked.prompt, range(asked.n))):
            chunks = served.stream(prompt, asked.options(choice) | {"cancel": cancel})
            echo = "" if not asked.echo else prompt if isinstance(prompt, str) else decode(served.tokenizer, prompt)
            choices.append(_deltas(index, chunks, served, echo))
        super().__init__(served, asked, choices)
        self._has_logprobs = asked.logprobs is not None

    def choice(self, delta: Delta) -> Json:
        logprobs = {
            "tokens": [token.text for token in delta.scored],
            "token_logprobs": [token.logprob for token in delta.scored],
            "top_logprobs": [{each.text: each.logprob for each in (*token.likeliest, token)} for token in delta.scored],
            "text_offset": [token.offset for token in delta.scored],
        }
        return {
            "index": delta.index,
            "text": delta.text,
            "logprobs": logprobs if self._has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }


def _deltas(index: int, chunks: Chunks, served: Served, echo: str) -> Deltas:
    yield Delta(index, echo)
    characters = codecs.getincrementaldecoder("utf-8")("replace")
    offset = 0  # not from the chunks' text, which waits while it may be the start of a stop string
    with closing(chunks):
        for chunk in chunks:
            reason, scored = chunk.finish_reason, score(chunk, offset, served.tokenizer)
            yield Delta(index, chunk.text, scored=scored, finish_reason=reason, stats=chunk.stats if reason else None)
            offset += sum(len(characters.decode(token.spelling)) for token in scored)
