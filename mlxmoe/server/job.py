"""A request in one protocol: what it asks of the model, and how the answer is written."""

import json
import secrets
import string
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

from pydantic_core import to_json

from mlxmoe.server.api_errors import APIError
from mlxmoe.server.body import Body, Json
from mlxmoe.server.delta import Delta, Deltas
from mlxmoe.server.served import ServedModel
from mlxmoe.sizes import format_size
from mlxmoe.text.prompts import PromptLike

MAX_TEXT_BYTES = 8_000_000  # of what is left of a request without its images and files


class Job(ABC):
    """A subclass is made from a request's body, which it checks without the model."""

    def __init__(self, asked: Body, prompts: Sequence[PromptLike], options: Json, n: int = 1) -> None:
        if len(to_json([prompts, options])) > MAX_TEXT_BYTES:
            limit = format_size(MAX_TEXT_BYTES)
            raise APIError(413, "request_too_large", f"The request has over {limit} of text. Shorten the prompt.")
        self.model_name, self.is_streamed = asked.model, asked.stream
        self.prompts, self.options, self.n = prompts, options, n
        self.choices = len(prompts) * n
        self.prompt_tokens = 0

    def prepare(self, served: ServedModel, cancel: threading.Event) -> list[Deltas]:
        """Checks and tokenizes each prompt, once. A choice is computed as it is iterated."""
        self.model_name = served.name
        choices: list[Deltas] = []
        for prompt in self.prompts:
            if cancel.is_set():
                break
            request = served.request(prompt, self.options | {"cancel": cancel, "seed": None})
            self.prompt_tokens += len(request[0].tokens)
            choices += [served.reply(request, len(choices) + place, self._seed(place)) for place in range(self.n)]
        return choices

    def _seed(self, choice: int) -> int | None:
        return None if (seed := self.options.get("seed")) is None else (seed + choice) % 2**64

    @abstractmethod
    def response(self, choices: Sequence[Delta]) -> Json:
        """The whole answer."""

    # A stream is the text of these, in order. The last is `closing`, or else `failure`.

    @abstractmethod
    def opening(self) -> str: ...

    @abstractmethod
    def events(self, delta: Delta) -> str: ...

    @abstractmethod
    def keep_alive(self) -> str: ...

    def closing(self) -> str:
        return ""

    @abstractmethod
    def failure(self, error: APIError) -> str: ...


def event(content: Json) -> str:
    """Escaped to ASCII, because some clients split lines at Unicode's separators too."""
    name = f"event: {content['type']}\n" if "type" in content else ""
    return f"{name}data: {json.dumps(content)}\n\n"


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def new_call_id() -> str:
    """Mistral's templates accept only nine letters and digits."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
