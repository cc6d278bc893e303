"""The parameters that both kinds of completion take, and how a body is checked against them."""

import math
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import from_json

from mlxmoe.options import GenerationOptions
from mlxmoe.server.api_errors import APIError, unsupported

MAX_CHOICES = 128  # of one request
# The engine's thread searches for stop strings at every token.
MAX_STOPS, MAX_STOP_LENGTH = 64, 256
# These cannot change an answer.
IGNORED = {
    "model", "user", "metadata", "store", "service_tier", "safety_identifier", "prediction",
    "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "cache_prompt", "keep_alive",
}  # fmt: skip
SAME_IN_THE_ENGINE = {
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "max_tokens", "min_tokens",
}  # fmt: skip

Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    BeforeValidator(lambda given: [given] if isinstance(given, str) else given),
]


def in_range_of(option: str, default: Any = None, **own: Any) -> Any:
    """A field with the range of one of the engine's options, but for the bounds that the protocol has of its `own`."""
    bounds: dict[str, Any] = {name: n for name, n in GenerationOptions.rules()[option].bounds.items() if n < math.inf}
    return Field(default, **bounds | own)


class Strict(BaseModel):
    model_config = ConfigDict(strict=True)


class StreamOptions(Strict):
    include_usage: bool | None = None


class Parameters(Strict):
    model_config = ConfigDict(extra="forbid")

    # For each parameter that we cannot honour, the values that ask for nothing, and the reason.
    UNSUPPORTED: ClassVar[dict[str, tuple[list[Any], str]]] = {"logit_bias": ([{}], "logits cannot be biased")}

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops = Field([], max_length=MAX_STOPS)
    max_tokens: int | None = in_range_of("max_tokens")
    temperature: float | None = in_range_of("temperature", le=2)
    top_p: float | None = in_range_of("top_p")
    presence_penalty: float | None = in_range_of("presence_penalty")
    frequency_penalty: float | None = in_range_of("frequency_penalty")
    # Beyond OpenAI's.
    min_tokens: int | None = in_range_of("min_tokens")
    top_k: int | None = in_range_of("top_k", ge=-1)
    min_p: float | None = in_range_of("min_p")
    repetition_penalty: float | None = in_range_of("repetition_penalty")

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            values = from_json(body, allow_inf_nan=False, cache_strings="keys")
        except ValueError as error:
            raise APIError(400, "invalid_json", f"The body is not valid JSON: {error}.") from None
        if not isinstance(values, dict):
            raise APIError(400, "invalid_json", "The body must be a JSON object.")
        given = {name: value for name, value in values.items() if value is not None and name not in IGNORED}
        for name, (harmless, reason) in cls.UNSUPPORTED.items():
            if name in given and given.pop(name) not in harmless:
                raise unsupported(name, reason)
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise _first_fault(error) from None

    def options(self, choice: int) -> dict[str, Any]:
        """The generation options that were asked for, for one of a prompt's `n` choices."""
        options = self.model_dump(include=SAME_IN_THE_ENGINE, exclude_none=True)
        if self.top_k == -1:  # how some say "off"
            options["top_k"] = 0
        if self.seed is not None:
            options["seed"] = (self.seed + choice) % 2**64
        return options | {"stop": [stop for stop in self.stop if stop]}


def _first_fault(error: ValidationError) -> APIError:
    fault = error.errors()[0]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in fault["loc"])[1:100]
    if fault["type"] == "extra_forbidden":
        return APIError(400, "unknown_parameter", f"Unknown parameter {param!r}. Leave it out.", param)
    if fault["type"] == "missing":
        return APIError(400, "missing_required_parameter", f"The parameter {param} is missing.", param)
    return APIError(400, "invalid_value", f"Invalid {param}: {fault['msg'].removeprefix('Value error, ')}.", param)
