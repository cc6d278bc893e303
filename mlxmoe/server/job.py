"""A request that has been checked, and the parts of its response that both kinds of completion share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from mlxmoe.server.logprobs import Scored
from mlxmoe.server.parameters import Parameters
from mlxmoe.server.served import Served
from mlxmoe.server.tool_calls import Call
from mlxmoe.stats import Stats

Json = dict[str, Any]


@dataclass(frozen=True)
class Delta:
    """What a token adds to one choice; or, joined, the whole of it."""

    index: int
    text: str = ""
    reasoning: str = ""
    text_was_reasoning: bool = False  # that of the earlier deltas
    calls: Sequence[Call] = ()
    scored: Sequence[Scored] = ()
    finish_reason: str | None = None
    stats: Stats | None = None  # of the last delta

    def __bool__(self) -> bool:
        news = self.text, self.reasoning, self.text_was_reasoning, self.calls, self.scored, self.finish_reason
        return any(news)


Deltas = Generator[Delta, None, None]


def join(deltas: Sequence[Delta]) -> Delta:
    turn = next((place for place, delta in enumerate(deltas) if delta.text_was_reasoning), 0)
    return Delta(
        deltas[0].index,
        text="".join(delta.text for delta in deltas[turn:]),
        reasoning="".join([*(delta.text for delta in deltas[:turn]), *(delta.reasoning for delta in deltas)]),
        calls=[call for delta in deltas for call in delta.calls],
        scored=[token for delta in deltas for token in delta.scored],
        finish_reason=deltas[-1].finish_reason,
    )


class Job(ABC):
    ID_PREFIX: ClassVar[str]
    OBJECT: ClassVar[str]
    STREAMED_OBJECT: ClassVar[str]

    def __init__(self, served: Served, parameters: Parameters, choices: list[Deltas]) -> None:
        self.is_streamed, self.choices = parameters.stream, choices
        self._per_prompt, self._streams_usage = parameters.n, parameters.stream_options.include_usage
        self._heading = {
            "id": f"{self.ID_PREFIX}-{secrets.token_hex(12)}",
            "object": self.STREAMED_OBJECT if self.is_streamed else self.OBJECT,
            "created": int(time.time()),
            "model": served.name,
        }

    @abstractmethod
    def choice(self, delta: Delta) -> Json: ...

    def opening_choices(self) -> list[Json]:
        return []

    def event(self, choice: Json) -> Json:
        return self._heading | {"choices": [choice]} | ({"usage": None} if self._streams_usage else {})

    def closing_events(self, last_deltas: Sequence[Delta]) -> list[Json]:
        return [self._heading | {"choices": [], "usage": self._usage(last_deltas)}] if self._streams_usage else []

    def response(self, deltas: Sequence[Delta]) -> Json:
        by_choice: list[list[Delta]] = [[] for _ in self.choices]
        for delta in deltas:
            by_choice[delta.index].append(delta)
        choices = [self.choice(join(each)) for each in by_choice]
        return self._heading | {"choices": choices, "usage": self._usage(deltas)}

    def _usage(self, deltas: Sequence[Delta]) -> Json:
        ended = {delta.index: delta.stats for delta in deltas if delta.stats}
        prompts = [stats for index, stats in ended.items() if index % self._per_prompt == 0]  # each counts once
        prompt = sum(stats.prompt_tokens for stats in prompts)
        completion = sum(stats.generated_tokens for stats in ended.values())
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(stats.cached_tokens for stats in prompts)},
        }
