"""What an agent sends, through every chat template that llama.cpp keeps: long histories, schemas and efforts."""

import json
import re
from functools import cache, partial

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import mlxmoe
from mlxmoe.server.parameters import thinking
from mlxmoe.text import template, template_sandbox
from mlxmoe.text.history import checked
from mlxmoe.text.template_limits import Limits
from mlxmoe.text.thinking import EFFORTS
from mlxmoe.tokens import common_length
from tests.support.replies import tool
from tests.text.test_real_templates import (
    CALLERS,
    FOLDER,
    NAMES,
    NO_TOOLS,
    NULL,
    STRING,
    UNKNOWN_SYNTAX,
    called,
    each_of,
    laid_out,
    said,
    tools_for,
    without_opening,
)

pytestmark = pytest.mark.llama_cpp


@pytest.fixture(scope="module")
def tokenizer(olmoe):
    with pytest.MonkeyPatch.context() as patch:  # so that each template is compiled and probed only once
        patch.setattr(template, "MOST_KEPT", len(NAMES))
        patch.setattr(template_sandbox, "_compiled", cache(template_sandbox._compiled.__wrapped__))
        yield mlxmoe.load_tokenizer(olmoe)


def conversations():
    question = [said("system", "Be brief."), said("user", "Hi <b>")]
    worked = [
        said("assistant", "", reasoning_content="Hmm.", tool_calls=called([("edit", {"path": "a"})])),
        said("tool", "Done", tool_call_id="call_0"),
    ]
    answered = [*question, *worked, said("assistant", "Hello.", reasoning_content="So."), said("user", "Why?")]
    return question[1:], [*question, *worked, *worked], answered


def text_or_error(render):
    try:
        return render()
    except Exception as error:
        return repr(error)


def by_transformers(source, messages, variables):
    return render_jinja_template([messages], chat_template=source, **variables)[0][0]


@pytest.mark.usefixtures("tokenizer")
@each_of(NAMES)
def test_our_sandbox_renders_as_transformers_does(name):
    source = (FOLDER / f"{name}.jinja").read_text("utf-8")
    for messages in conversations():
        for more in ({}, {"tools": tools_for(name), "enable_thinking": True}):
            variables = {"add_generation_prompt": True, "bos_token": "<s>", "eos_token": "</s>"} | more
            ours = text_or_error(partial(template_sandbox.render, source, messages, variables))
            assert ours == text_or_error(partial(by_transformers, source, messages, variables))


@each_of(CALLERS, but="Hermes")  # which needs tools
def test_a_prompt_is_settled_up_to_the_replys_opening(tokenizer, name):
    for messages in conversations():
        for more in ({}, {"tools": [tool("edit")], "template_args": {"enable_thinking": False}}):
            prompt, options, _ = laid_out(tokenizer, name, messages, **more)
            history = without_opening(tokenizer, list(map(checked, messages)), options)
            assert prompt.settled == common_length(prompt.tokens, tokenizer.encode(history, add_special_tokens=False))


@each_of(CALLERS)
def test_results_follow_their_calls_in_whatever_order_they_come(tokenizer, name):
    calls = called([("edit", {"path": "FIRST"}), ("edit-file", {"path": "SECOND"})])
    asked = [said("user", "Hi"), said("assistant", "", tool_calls=calls)]
    results = [said("tool", "ONE", tool_call_id="call_0"), said("tool", "TWO", tool_call_id="call_1")]
    tools = [tool("edit"), tool("edit-file")]
    text = laid_out(tokenizer, name, [*asked, *results], tools=tools)[2]
    assert text.index("FIRST") < text.index("SECOND")
    assert text.index("ONE") < text.rindex("TWO")
    assert laid_out(tokenizer, name, [*asked, *results[::-1]], tools=tools)[2] == text


# Each word in capitals, and each number, must reach the model.
WHOLE_SCHEMA = {
    "type": "object",
    "properties": {
        "description": {"type": "string", "description": "WHAT_WENT_WRONG"},
        "type": {"type": "string", "enum": ["BUG", "WISH"]},
        "items": {"type": "array", "items": {"$ref": "#/$defs/line"}, "maxItems": 7001},
        "to": {"anyOf": [{"$ref": "#/$defs/address"}, NULL], "default": None},
        "when": {"type": ["string", "null"], "pattern": "PATTERN", "format": "FORMAT"},
        "size": {"type": "integer", "enum": [7002, 7003], "default": 7002},
        "rate": {"type": "number", "minimum": 7004, "exclusiveMaximum": 7005},
        "kind": {"const": "CONSTANT"},
        "labels": {"type": "object", "additionalProperties": {"type": "string", "maxLength": 7006}},
        "either": {"oneOf": [{"type": "object", "properties": {"LEFT": STRING}}, {"enum": ["RIGHT"]}]},
        "ANYTHING": True,
    },
    "required": ["description"],
    "$defs": {
        "line": {"type": "object", "properties": {"PRODUCT": {"type": "string", "description": "ITS_CODE"}}},
        "address": {"type": "object", "properties": {"POSTCODE": STRING, "type": {"enum": ["HOME"]}}},
    },
}


@pytest.mark.parametrize("is_circular", [False, True])
@each_of(NAMES, but=f"{NO_TOOLS}|{UNKNOWN_SYNTAX}|LFM2-8B|LFM2.5-Instruct")
def test_the_model_sees_a_tools_whole_schema(tokenizer, name, is_circular):
    schema = json.loads(json.dumps(WHOLE_SCHEMA))
    if is_circular:
        schema["$defs"]["line"]["properties"]["PARTS"] = {"type": "array", "items": {"$ref": "#/$defs/line"}}
    offered = {"type": "function", "function": {"name": "order", "description": "ORDERS", "parameters": schema}}
    text = laid_out(tokenizer, name, "Hi", tools=[offered])[2]
    wanted = re.findall(r"[A-Z_]{3,}|\d{4}", json.dumps(offered))
    assert [word for word in wanted if word not in text] == []


@each_of(CALLERS)
def test_a_plain_tool_is_left_as_it_is(tokenizer, name):
    plain = tool("read", path={"type": "string", "description": "A file"})
    assert "JSON Schema of its" not in laid_out(tokenizer, name, "Hi", tools=[plain])[2]


# A pattern for the effort in the prompt, and what it finds for none, minimal, low, medium, high, xhigh and max.
SHOWN_EFFORTS = {
    "openai-gpt-oss-120b": (r"Reasoning: (\w+)", "low low low medium high high high"),
    "tencent-Hy3": (r"reasoning_effort:([a-z_]+)", "no_think low low high high high high"),
    "Kimi-K3": (r"thinking_effort=(\w+)", "- low low high high max max"),
    "thinkingmachines-Inkling": (r"effort level: ([\d.]+)", "0 0.1 0.2 0.7 0.9 0.99 0.99"),
    "muse-spark": (r"Reasoning strength: (\d+)", "- 1 16 64 256 256 256"),
    "deepseek-ai-DeepSeek-V4-Flash-0731": (r"Reasoning Effort: (\w+)", "- - - - Absolute Beyond Beyond"),
    "upstage-Solar-Open-100B": (r"<\|(think)\|><\|end\|>", "think think think - - - -"),  # an empty thought
}


def with_effort(tokenizer, name, effort):
    return laid_out(tokenizer, name, "Hi", template_args=thinking(effort))


@each_of(SHOWN_EFFORTS)
def test_each_effort_becomes_the_nearest_that_the_template_knows(tokenizer, name):
    pattern, expected = SHOWN_EFFORTS[name]
    found = [re.search(pattern, with_effort(tokenizer, name, effort)[2]) for effort in EFFORTS]
    assert " ".join(each[1] if each else "-" for each in found) == expected


@each_of(NAMES, but="r-plus|Hermes")  # which need tools
def test_every_effort_is_taken_and_none_thinks_only_where_all_do(tokenizer, name):
    starts = [with_effort(tokenizer, name, effort)[0].form.start for effort in (*EFFORTS, None)]
    assert starts[0] != "reasoning" or set(starts) == {"reasoning"}


def test_gemma4s_work_grows_only_as_its_calls_do(tokenizer, monkeypatch):
    checks = []  # one for each turn of a loop, and for each call of a macro
    monkeypatch.setattr(Limits, "check_time", lambda _: checks.append(None))

    def work(count):
        messages = [said("user", "Hi")]
        for number in range(count):
            messages.append(said("assistant", "", tool_calls=called([("edit", {"line": number})], number)))
            messages.append(said("tool", "Done", tool_call_id=f"call_{number}"))
        checks.clear()
        assert laid_out(tokenizer, "google-gemma-4-31B-it", messages)[2].count("Done") == count
        return len(checks)

    assert work(1000) < 11 * work(100)
