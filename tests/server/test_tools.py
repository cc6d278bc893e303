"""Tool calls through /v1/chat/completions, out of replies and back into prompts."""

import json
import re

import openai
import pytest

import mlxmoe
from tests.support.agent_model import CALLS, DONE, HISTORY, RESULT, SCHEMAS
from tests.support.serving import said, serving

TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def test_calls_whole_and_streamed(agent):
    with agent.client.chat.completions.stream(model="any", messages=said("Hi"), tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for choice in (agent.chat(tools=TOOLS).choices[0], streamed.choices[0]):
        assert (choice.message.content, calls_of(choice.message)) == ("Let me see.", CALLS)
        assert choice.finish_reason == "tool_calls"
        assert len({re.fullmatch("[A-Za-z0-9]{9}", call.id)[0] for call in choice.message.tool_calls}) == 2


def test_calls_and_results_go_back_to_the_template(agent):
    message = agent.chat(tools=TOOLS).choices[0].message
    ids = tuple(call.id for call in message.tool_calls)
    results = [{"role": "tool", "tool_call_id": it, "content": [{"type": "text", "text": RESULT}]} for it in ids]
    with agent.prompts() as prompts:
        reply = agent.chat([*said("Hi"), message, *results], tools=TOOLS, reasoning_effort="max")
    assert prompts == ["add,log,True high<|user|>Hi<|end|>" + HISTORY % ids]
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (DONE, "stop")


def test_one_call_or_none(agent):
    assert calls_of(agent.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message) == CALLS[:1]
    choice = agent.chat(tools=TOOLS, tool_choice="none").choices[0]
    assert (calls_of(choice.message), choice.finish_reason) == ([], "stop")


def test_only_the_allowed_tools_are_offered(agent):
    allowed = {"mode": "auto", "tools": [{"type": "function", "function": {"name": "log"}}]}
    with agent.prompts() as prompts:
        agent.chat(tools=TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": allowed}, max_tokens=1)
    assert prompts[0].startswith("log,<|user|>")


@pytest.mark.parametrize(
    ("sent", "shown"),
    [
        ({}, ""),
        ({"reasoning_effort": "none"}, "False low"),
        ({"reasoning": {"effort": "medium"}}, "True medium"),
        ({"think": "high"}, "True high"),
        ({"think": False, "reasoning_effort": "high"}, "False high"),
        ({"enable_thinking": False, "reasoning_effort": "high"}, "False high"),
        ({"reasoning": {"enabled": False, "effort": "high"}}, "False high"),
        ({"reasoning_effort": "high", "chat_template_kwargs": {"reasoning_effort": 7}}, "True 7"),
    ],
    ids=str,
)
def test_each_spelling_of_thinking_reaches_the_template(agent, sent, shown):
    with agent.prompts() as prompts:
        agent.chat(max_tokens=1, extra_body=sent)
    assert prompts == [f"{shown}<|user|>Hi<|end|><|assistant|>"]


def test_a_prompt_format_is_for_chat_only(olmoe, tmp_path):
    with serving(olmoe, prompt_format="granite") as server, server.prompts() as prompts:
        server.chat(max_tokens=1)
        server.complete(max_tokens=1)
        assert prompts == ["Question:\nHi\n\nAnswer:\n", "<s>Hi"]
        with pytest.raises(openai.BadRequestError, match="tools"):
            server.chat(tools=TOOLS)
    (path := tmp_path / "broken.jinja").write_text("{{ messages")
    with pytest.raises(mlxmoe.Error, match="not valid Jinja"), serving(olmoe, prompt_format=path):
        pass


def test_arguments_are_streamed_as_they_come(agent):
    deltas = [chunk.choices[0].delta for chunk in agent.chat(tools=TOOLS, stream=True)]
    first, *rest = [call for delta in deltas for call in delta.tool_calls or [] if call.index == 0]
    assert (first.function.name, {(call.id, call.function.name) for call in rest}) == ("add", {(None, None)})
    choice = agent.chat(tools=TOOLS, max_tokens=7).choices[0]
    assert (choice.finish_reason, choice.message.tool_calls[0].function.name) == ("length", "add")
