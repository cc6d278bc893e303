"""What a reply is made of, whatever the protocol."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace

from mlxmoe.server.logprobs import Scored
from mlxmoe.stats import Stats, ToolCall, join_calls


@dataclass(frozen=True)
class Ending:
    reason: str  # "stop", "length" or "tool_calls"
    stats: Stats
    reasoning_tokens: int
    stop_string: str | None


@dataclass(frozen=True)
class Delta:
    """What a token adds to one choice; or, joined, the whole of it."""

    index: int
    text: str = ""
    reasoning: str = ""
    text_was_reasoning: bool = False  # that of the earlier deltas
    calls: Sequence[ToolCall] = ()
    scored: Sequence[Scored] = ()
    ending: Ending | None = None

    def __bool__(self) -> bool:
        return any((self.text, self.reasoning, self.text_was_reasoning, self.calls, self.scored, self.ending))


Deltas = Generator[Delta, None, None]


def join(deltas: Sequence[Delta]) -> Delta:
    turn = next((place for place, delta in enumerate(deltas) if delta.text_was_reasoning), 0)
    return replace(
        deltas[-1],
        text="".join(delta.text for delta in deltas[turn:]),
        reasoning="".join([*(delta.text for delta in deltas[:turn]), *(delta.reasoning for delta in deltas)]),
        calls=join_calls([call for delta in deltas for call in delta.calls]),
        scored=[token for delta in deltas for token in delta.scored],
    )
