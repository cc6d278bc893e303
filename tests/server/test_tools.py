"""Tool calls, out of replies and back into prompts."""

# ruff: noqa: E501

import json
import random
import re
from importlib import import_module
from itertools import pairwise

import openai
import pytest

import mlxmoe
from mlxmoe.server.tool_calls import GRANITE, CallSplitter, ToolSyntax
from tests.support.scripted import write_scripted_model
from tests.support.serving import said, serving

PARAMETERS = {"type": "object", "properties": {"n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("add", "log")]
# mlx-lm chooses its parser by the words in a template.
TEMPLATE = (
    "{{ tools | map(attribute='function.name') | join(',') }}{{ enable_thinking }}{{ reasoning_effort }}"
    "{% for m in messages %}<|{{ m.role }}|>{{ m.reasoning_content }}{{ m.tool_call_id }}{{ m.content }}"
    "{% for tool_call in m.tool_calls | map(attribute='function') %}"
    "<tool_call>{{ tool_call.name }}{{ tool_call.arguments | tojson }}{% endfor %}<|end|>{% endfor %}"
).replace("tools |", "(tools or []) |")
PIECES = [
    "Let me see.", "<tool_", 'call>{"name": "add", ', '"arguments": {"n": 1}}</tool_call>\n',
    '<tool_call>{"name": "log", "arguments": {"text": "é"}}</tool_call>', " \n\n",
]  # fmt: skip
CALLS = [("add", {"n": 1}), ("log", {"text": "é"})]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(write_scripted_model(tmp_path_factory.mktemp("caller"), PIECES, TEMPLATE)) as caller:
        yield caller


def calls_of(message):
    return [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls or []]


def last_prompt(server, reply):
    tokens = server.model._runner.kv.prefixes.caches[-1].tokens
    return server.model.tokenizer.decode(tokens[: reply.usage.prompt_tokens])


def test_calls_whole_and_streamed(server):
    with server.client.chat.completions.stream(model="any", messages=said("Hi"), tools=TOOLS) as stream:
        streamed = stream.get_final_completion()
    for choice in (server.chat(tools=TOOLS).choices[0], streamed.choices[0]):
        assert (choice.message.content, calls_of(choice.message)) == ("Let me see.", CALLS)
        assert choice.finish_reason == "tool_calls"
        assert len({re.fullmatch("[A-Za-z0-9]{9}", call.id)[0] for call in choice.message.tool_calls}) == 2


def test_calls_and_results_go_back_to_the_template(server):
    message = server.chat(tools=TOOLS, parallel_tool_calls=False).choices[0].message
    assert calls_of(message) == CALLS[:1]
    call = message.tool_calls[0].id
    messages = [
        message.model_dump() | {"content": None, "reasoning": "Hmm."},
        {"role": "tool", "tool_call_id": call, "content": [{"type": "text", "text": "=2"}]},
    ]
    assert last_prompt(server, server.chat(messages, tools=TOOLS, reasoning_effort="max")) == (
        f'add,logTruehigh<|assistant|>Hmm.<tool_call>add{{"n": 1}}<|end|><|tool|>{call}=2<|end|>'
    )


def test_without_tools_nothing_is_parsed(server):
    reply = server.chat(tools=TOOLS, tool_choice="none", extra_body={"chat_template_kwargs": {"enable_thinking": 7}})
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("".join(PIECES), "stop")
    assert last_prompt(server, reply) == "7<|user|>Hi<|end|>"


def test_a_call_that_is_cut_short_is_text(server):
    choice = server.chat(tools=TOOLS, max_tokens=3).choices[0]
    assert (choice.message.content, calls_of(choice.message), choice.finish_reason) == (
        "".join(PIECES[:3]),
        [],
        "length",
    )


def test_a_prompt_format_brings_its_own_syntax(tmp_path):
    """It is found as a GGUF file's is, and this one is Granite's."""
    pieces = ["<|tool_call|>", '[{"name": "add", "arguments": {"n": 1}}]']
    template = "{# <|tool_call|> and a JSON list #}{% for m in messages %}{{ m.content }}<|end|>{% endfor %}"
    (path := tmp_path / "granite.jinja").write_text(template)
    with serving(write_scripted_model(tmp_path / "model", pieces), prompt_format=path) as server:
        message = server.chat(tools=TOOLS).choices[0].message
        assert (message.content, calls_of(message)) == (None, CALLS[:1])
        assert last_prompt(server, server.chat([message])) == "".join(pieces) + "<|end|>"
    with serving(tmp_path / "model", prompt_format="granite") as server:
        assert last_prompt(server, server.chat()) == "Question:\nHi\n\nAnswer:\n"
        with pytest.raises(openai.BadRequestError, match="no way of calling tools"):
            server.chat(tools=TOOLS)
    path.write_text("{{ messages")
    with pytest.raises(mlxmoe.Error, match="not valid Jinja"), serving(tmp_path / "model", prompt_format=path):
        pass


def syntax_of(name):
    parser = import_module(f"mlx_lm.tool_parsers.{name}")
    return ToolSyntax((parser.tool_call_start,), parser.tool_call_end, parser.parse_tool_call)


ADD = [("add", {"n": 1})]


@pytest.mark.parametrize(
    ("name", "reply", "text", "calls"),
    [
        ("json_tools", '<tool_call>{"name": "add", "arguments": {"n": 1}}</tool_call> a <tool', "a <tool", ADD),
        ("json_tools", '<tool_call>{"name": "log", "arguments": {"a": "</tool_call>"}}</tool_call>', "", [("log", {"a": "</tool_call>"})]),
        ("json_tools", '<tool_call>{"name": "log"}</tool_call>', "", [("log", {})]),
        ("json_tools", "a <tool_call>[1]</tool_call> b", None, []),
        ("json_tools", '<tool_call>{"name": "add", "parameters": {"n": 1}}</tool_call>', None, []),
        ("json_tools", '<tool_call>{"name": "add", "arguments": [NaN]}</tool_call>', None, []),
        ("qwen3_coder", "a<tool_call>\n<function=add>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>", "a", ADD),
        ("glm47", "<tool_call>add<arg_key>n</arg_key><arg_value>1</arg_value></tool_call>", "", ADD),
        ("mistral", '[TOOL_CALLS]add[ARGS]{"n": 1}[TOOL_CALLS]add[ARGS]{"n": 1}', "", ADD * 2),
        ("mistral", '[TOOL_CALLS]add[ARGS]{"n"', None, []),
        ("pythonic", "<|tool_call_start|>[add(n=1)]<|tool_call_end|>", "", ADD),
        ("gemma4", "<|tool_call>call:add{n:1}<tool_call|>", "", ADD),
        ("minicpm5", '<function name="add"><param name="n">1</param></function>', "", ADD),
        (None, '<tool_call>[{"arguments": {"n": 1}, "name": "add"}]', "", ADD),
        (None, '<|tool_call|>[{"name": "add", "arguments": {"n": 1}}]\n', "", ADD),
    ],
)  # fmt: skip
def test_any_syntax_however_the_reply_is_cut(name, reply, text, calls):
    rng = random.Random(0)
    for cuts in range(20):
        places = [0, *sorted(rng.choices(range(len(reply)), k=2 * cuts)), len(reply)]
        splitter = CallSplitter(syntax_of(name) if name else GRANITE, TOOLS)
        parts = [splitter.add(reply[start:end], is_last=end == len(reply)) for start, end in pairwise(places)]
        found = [call["function"] for _, each in parts for call in each]
        assert "".join(shown for shown, _ in parts) == (reply if text is None else text)
        assert [(call["name"], json.loads(call["arguments"])) for call in found] == calls
