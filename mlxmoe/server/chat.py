"""/v1/chat/completions."""

import threading
from collections import Counter
from contextlib import closing
from typing import Any

from mlxmoe.server.api_errors import APIError, unsupported
from mlxmoe.server.chat_parameters import UNCONSTRAINED, ChatParameters
from mlxmoe.server.job import Delta, Deltas, Job, Json
from mlxmoe.server.logprobs import score
from mlxmoe.server.messages import conversation
from mlxmoe.server.served import Chunks, Served
from mlxmoe.server.tool_calls import GRANITE, CallSplitter, Tools, as_granite_wrote_it


class ChatJob(Job):
    ID_PREFIX, OBJECT, STREAMED_OBJECT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, served: Served, body: bytes, cancel: threading.Event) -> None:
        asked = ChatParameters.parse(body)
        if asked.top_logprobs and not asked.logprobs:
            raise APIError(400, "invalid_value", "top_logprobs needs logprobs to be true.", "top_logprobs")
        tools, messages = _offered_tools(asked, served), _messages(asked, served)
        variables = asked.template_variables() | ({"tools": tools} if tools else {})
        options = {"prompt_format": served.prompt_format, "template_args": variables, "cancel": cancel}
        replies = [served.stream(messages, asked.options(index) | options) for index in range(asked.n)]
        choices = [_deltas(*reply, served, tools, asked.parallel_tool_calls) for reply in enumerate(replies)]
        super().__init__(served, asked, choices)
        self._has_logprobs = asked.logprobs
        self._calls_sent: Counter[int] = Counter()

    def opening_choices(self) -> list[Json]:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [{"index": index} | opening for index in range(len(self.choices))]

    def choice(self, delta: Delta) -> Json:
        # Clients look for reasoning under one name or the other.
        parts = {"reasoning_content": delta.reasoning, "reasoning": delta.reasoning, "tool_calls": delta.calls}
        if self.is_streamed:
            numbered = enumerate(delta.calls, self._calls_sent[delta.index])
            parts |= {"content": delta.text, "tool_calls": [{"index": number} | call for number, call in numbered]}
            self._calls_sent[delta.index] += len(delta.calls)
        message: Json = {key: value for key, value in parts.items() if value}
        if not self.is_streamed:
            content = None if delta.calls and not delta.text.strip() else delta.text
            message = {"role": "assistant", "content": content, "refusal": None} | message
        entries = [
            token.entry() | {"top_logprobs": [other.entry() for other in token.likeliest]} for token in delta.scored
        ]
        return {
            "index": delta.index,
            "delta" if self.is_streamed else "message": message,
            "logprobs": {"content": entries, "refusal": None} if self._has_logprobs else None,
            "finish_reason": delta.finish_reason,
        }


def _offered_tools(asked: ChatParameters, served: Served) -> Tools:
    if asked.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", f'{UNCONSTRAINED}; use "auto" or "none"')
    if asked.tool_choice == "none":
        return []
    if asked.tools and served.tool_syntax is None:
        message = "This model has no way of calling tools that mlx-lm can parse. Leave them out, or serve another."
        raise APIError(400, "unsupported_parameter", message, "tools")
    return asked.tools


def _messages(asked: ChatParameters, served: Served) -> list[dict[str, Any]]:
    messages = conversation(asked.messages)
    if served.tool_syntax is GRANITE and "tool_calls" not in served.template:
        return list(map(as_granite_wrote_it, messages))
    shows_calls = served.tool_syntax or "tool_calls" in served.template
    if not shows_calls and any("tool_calls" in message for message in messages):
        message = "This model's template would leave out the tool_calls in the messages. Give them as content."
        raise APIError(400, "unsupported_parameter", message, "messages")
    return messages


def _deltas(index: int, chunks: Chunks, served: Served, tools: Tools, allows_many_calls: bool) -> Deltas:
    splitter = CallSplitter(served.tool_syntax, tools) if served.tool_syntax and tools else None
    has_called = False
    with closing(chunks):
        for chunk in chunks:
            reason: str | None = chunk.finish_reason
            text, calls = splitter.add(chunk.answer, is_last=bool(reason)) if splitter else (chunk.answer, [])
            has_called = has_called or bool(calls)
            if calls and not allows_many_calls:
                calls, reason = calls[:1], "stop"
            yield Delta(
                index,
                text,
                reasoning=chunk.reasoning,
                text_was_reasoning=chunk.answer_was_reasoning,
                calls=calls,
                scored=score(chunk, 0, served.tokenizer),
                finish_reason="tool_calls" if has_called and reason == "stop" else reason,
                stats=chunk.stats if reason else None,
            )
            if reason:
                return
