"""What /v1/chat/completions takes."""

import inspect
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field
from transformers import PreTrainedTokenizerBase

from mlxmoe.server.messages import Message
from mlxmoe.server.parameters import Parameters, in_range_of

# These would steer transformers instead of reaching the template; `chat_template` would even replace it.
RESERVED = set(inspect.signature(PreTrainedTokenizerBase.apply_chat_template).parameters) - {"documents"}
UNCONSTRAINED = "this server cannot constrain what the model writes"


def _function_tool(tool: dict[str, Any]) -> dict[str, Any]:
    """It is kept as it came, since templates print it."""
    function = tool.get("function")
    if tool.get("type") != "function" or not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise ValueError('a tool must be like {"type": "function", "function": {"name": ...}}')
    return tool


def _variables(given: dict[str, Any]) -> dict[str, Any]:
    if reserved := sorted(given.keys() & RESERVED):
        raise ValueError(f"{reserved[0]} is not a template's variable that a request may set")
    return given


class ChatParameters(Parameters):
    UNSUPPORTED: ClassVar = Parameters.UNSUPPORTED | {
        "response_format": ([{"type": "text"}, {}], f"{UNCONSTRAINED}; ask for the format in the prompt"),
        "functions": ([[]], "use tools"),
        "function_call": (["none", "auto"], "use tool_choice"),
        "modalities": ([["text"], []], "the model writes only text"),
        "audio": ([], "the model writes only text"),
        "verbosity": (["medium"], "ask for it in the prompt"),
        "moderation": ([], "this server has none"),
        "web_search_options": ([], "this server does not search"),
    }

    messages: list[Message] = Field(min_length=1)
    max_completion_tokens: int | None = in_range_of("max_tokens")
    logprobs: bool = False
    top_logprobs: int = in_range_of("logprobs", 0)
    tools: list[Annotated[dict[str, Any], AfterValidator(_function_tool)]] = Field([])
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    # Beyond OpenAI's.
    chat_template_kwargs: Annotated[dict[str, Any], AfterValidator(_variables)] = Field({})

    def options(self, choice: int) -> dict[str, Any]:
        return super().options(choice) | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }

    def template_variables(self) -> dict[str, Any]:
        if self.reasoning_effort is None:
            return self.chat_template_kwargs
        # Templates know three efforts, or only a switch.
        nearest = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}
        effort = nearest.get(self.reasoning_effort, self.reasoning_effort)
        thinking = {"enable_thinking": self.reasoning_effort != "none", "reasoning_effort": effort}
        return thinking | self.chat_template_kwargs
