"""Every chat template that llama.cpp keeps: what a template writes of a reply must read back as that reply."""

import os
import re
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import mlxmoe
from mlxmoe.options import GenerationOptions
from mlxmoe.text.chat_template import lay_out, reply_form
from mlxmoe.text.constraints import compile_stages
from mlxmoe.text.history import checked as checked_message
from mlxmoe.text.prompts import make_prompt
from mlxmoe.text.template import Template
from mlxmoe.tokens import common_length
from tests.support.families import VOCABULARY
from tests.support.replies import read, refused_part, tool
from tests.support.running import refuses

pytestmark = pytest.mark.llama_cpp

FOLDER = Path(os.environ.get("LLAMA_CPP", "absent")) / "models" / "templates"
# Those that are not for chat, or that fail in transformers whatever they are given.
NOT_CHAT = "-tts|ASR|translategemma|firefunction|llama-cpp-deepseek-r1"
NO_TOOLS = "gemma-2|Phi-3.5|rwkv|SmolLM3"
UNKNOWN_SYNTAX = "command-r-plus|functionary-medium-v3.2|GigaChat3-10B"
# These write only a message's content, or leave out the calls of one that has any.
WRITES_NO_CALLS = "granite-3.3|LFM2-8B|LFM2.5-Instruct|R1-Distill-Llama"
ONE_CALL = "gpt-oss|Llama-3\\.[123]-\\d+B-Instruct|GigaChat"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not re.search(NOT_CHAT, path.stem))
CALLERS = [name for name in NAMES if not re.search(f"{NO_TOOLS}|{UNKNOWN_SYNTAX}|{WRITES_NO_CALLS}", name)]
END_OF_TURN = (
    r"<\|(im_end|ifm\|im_end|eot_id|eom_id|end_of_text|call|calls|return|eot|role_end|END_OF_TURN_TOKEN|end_of_msg"
    r"|message_sep|content_model_end_sampling)\|>|<seed:eos>|<end_of_sentence>|\[e~\[|</s>|<SPECIAL_12>|<sep>|<turn\|>"
    r"|<｜end▁of▁sentence｜>|<\|tool_response>|</assistant>|<｜hy_eos|\n?<\|end\|>\n|<\|end\|>$|<end_of_turn>"
)

STRING, NULL = {"type": "string"}, {"type": "null"}
POINT = {"type": "object", "properties": {"x": {"type": "number"}, "label": STRING}, "required": ["x"]}
ARGUMENTS = {
    "code": (STRING, '    if a < b && c > "d":\n\t\tprint(é, 猫)\n\n'),
    "markup": (STRING, "\n<b>{x}</b> </parameter> </arg_value> [1] "),
    "path": (STRING, "C:\\new\\d"),
    "empty": (STRING, ""),
    "zip": (STRING, "12345"),
    "json-text": (STRING, '{"a": 1}'),
    "maybe_text": ({"type": ["string", "null"]}, "007"),
    "any_of_text": ({"anyOf": [STRING, NULL]}, "true"),
    "any_of_number": ({"anyOf": [{"type": "integer"}, NULL]}, 5),
    "one_of": ({"oneOf": [{"type": "boolean"}, {"type": "array", "items": STRING}]}, False),
    "enum": ({"enum": ["1", "2"]}, "2"),
    "const": ({"const": 3}, 3),
    "all_of": ({"allOf": [{"type": "number"}]}, -2.5),
    "referred": ({"$ref": "#/$defs/point"}, {"x": 1, "label": "10"}),
    "words": ({"type": "array", "items": STRING}, ["a", "b, c", "1"]),
    "nested": ({"type": "array", "items": {"$ref": "#/$defs/point"}}, [{"x": 0.5}, {"x": 2, "label": "null"}]),
    "none": ({"type": "array", "items": STRING}, []),
}


def each_of(names, but="(?!)"):
    return pytest.mark.parametrize("name", [name for name in names if not re.search(but, name)])


@pytest.fixture(scope="module")
def tokenizer(olmoe):
    return mlxmoe.load_tokenizer(olmoe)


def test_the_templates_are_there():
    assert len(CALLERS) > 50, "LLAMA_CPP must be the folder of llama.cpp's source"


def tools_for(name, strict=False):
    properties = {key: schema for key, (schema, _) in ARGUMENTS.items()}
    if "Hermes" in name:  # these two can print only plain types
        properties = {key: {"type": "string"} for key in properties}
    first = tool("edit-file", strict and "Hermes" not in name, **properties)
    first["function"]["parameters"]["$defs"] = {"point": POINT}
    return [first, tool("edit", strict)]


def calls_for(name):
    arguments = {key: value for key, (_, value) in ARGUMENTS.items()}
    if "LFM2.5" in name:  # its template does not escape a backslash, as Python and the model do
        del arguments["path"]
    return [("edit-file", arguments), ("edit", {})][: 1 if re.search(ONE_CALL, name) else 2]


def called(calls, first_id=0):
    return [
        {"id": f"call_{number}", "type": "function", "function": {"name": name, "arguments": arguments}}
        for number, (name, arguments) in enumerate(calls, first_id)
    ]


def laid_out(tokenizer, name, messages, **options):
    options = GenerationOptions(prompt_format=FOLDER / f"{name}.jinja", **options)
    prompt = make_prompt(messages, options, tokenizer, VOCABULARY)
    return prompt, options, tokenizer.decode(prompt.tokens)


def without_opening(tokenizer, messages, options):
    """The conversation's text, as the template writes it when no reply is asked for."""
    render = Template.render
    with patch.object(Template, "render", lambda self, given, opens, variables: render(self, given, False, variables)):
        return lay_out(messages, options, tokenizer).text


def as_written(tokenizer, name, reply, **options):
    """The prompt, its options, and the text of this reply to it."""
    question = [{"role": "user", "content": "Question"}]
    prompt, checked, asked = laid_out(tokenizer, name, question, **options)
    whole = without_opening(tokenizer, [*question, checked_message({"role": "assistant", **reply})], checked)
    asked, text = (each.rpartition("Question")[2] for each in (asked, whole))
    # A template may open a new reply otherwise than an old one.
    shared = asked if text.startswith(asked) else re.sub(r"<[^>]*$|H$", "", text[: common_length(asked, text)])
    form = replace(reply_form(shared, prompt.form.reasoning), calls=prompt.form.calls)
    form = prompt.form if "Apriel-1.6" in name else form  # its old replies lack the words that open reasoning
    stages = compile_stages(checked, form, tokenizer, VOCABULARY) if checked.is_constrained else ()
    return replace(prompt, form=form, stages=stages), checked, re.split(END_OF_TURN, text[len(shared) :])[0]


@each_of(CALLERS)
def test_calls_come_back_the_same(tokenizer, name):
    calls = calls_for(name)
    reply = {"content": "", "reasoning_content": "Hmm.", "tool_calls": called(calls)}
    for strict in (False, True):
        prompt, options, text = as_written(tokenizer, name, reply, tools=tools_for(name, strict))
        for size in (len(text), 7) if strict else (1, 2, 3, 5, 13, 40):
            reasoning, answer, found = read(prompt.form, options, text, size)
            assert (found, answer.strip()) == (calls, ""), text
            assert reasoning.strip() == ("Hmm." if "Hmm." in text else "")


@pytest.mark.parametrize("choice", ["auto", "required"])
@each_of(CALLERS)
def test_the_strict_grammar_takes_the_templates_own_calls(tokenizer, name, choice):
    point = {"type": "object", "properties": {"label": STRING, "x": {"type": "integer"}}, "required": ["x"]}
    properties = {
        "code": STRING,
        "count": {"type": "integer"},
        "point": point,
        "unit": {"type": "string", "enum": ["c"]},
    }
    if re.search("Seed|MiniCPM", name):  # these write Python's notation, where the grammar asks for JSON
        del properties["point"]
    good = {"code": " a < b\n", "count": 3, "point": {"label": "1", "x": 2}, "unit": "c"}
    good = {key: value for key, value in good.items() if key in properties}
    options = {"tools": [tool("edit-file", True, **properties), tool("edit", True)], "tool_choice": choice}
    for arguments, fits in ((good, True), (good | {"count": "many"}, False), (good | {"unit": "f"}, False)):
        calls = [("edit-file", arguments), ("edit", {})][: 1 if re.search(ONE_CALL, name) or choice != "auto" else 2]
        reply = {"content": "", "reasoning_content": "Hmm.", "tool_calls": called(calls)}
        prompt, _, text = as_written(tokenizer, name, reply, **options)
        if "LFM2.5" in name:  # as Python escapes it
            text = text.replace("'", '"').replace("b\n", "b\\n")
        text = re.sub(
            r', "id": "\w+"|<\|close\|>message<\|sep\|>|<\|content_text\|>[^e]*end_message\|>[^l]*l\|>', "", text
        )
        assert (refused_part(prompt, tokenizer, text.rstrip()) is None) == fits, (
            text,
            refused_part(prompt, tokenizer, text),
        )


@each_of(NAMES, but="Nano-v2|functionary-medium-v3.2|r-plus|Hermes")  # which need tools, or write unlike their models
def test_reasoning_and_answer_come_back_the_same(tokenizer, name):
    reply, thinks = {"content": "It is <b>.", "reasoning_content": "Hmm."}, {"enable_thinking": True}
    prompt, options, text = as_written(tokenizer, name, reply, template_args=thinks)
    for size in (1, 3, len(text)):
        reasoning, answer, _ = read(prompt.form, options, text, size)
        assert (reasoning.strip(), answer.strip()) == ("Hmm." if "Hmm." in text else "", "It is <b>."), text


def said(role, content, **more):
    return {"role": role, "content": content, **more}


CUT_OFF = [("edit", '{"path": "SIX'), ("edit-file", '{"code": "SEVEN"}')]
HISTORIES = {
    "later system": [
        *(said("system", "ONE"), said("developer", "TWO"), said("user", "THREE"), said("assistant", "FOUR")),
        *(said("system", "FIVE"), said("user", "SIX"), said("system", "SEVEN")),
    ],
    "calls": [
        *(said("user", "ONE"), said("assistant", "", reasoning_content="Hmm.", tool_calls=called(CUT_OFF))),
        *(said("tool", "TWO", tool_call_id="call_1"), said("tool", "THREE", tool_call_id="call_0")),
        *(said("system", "FOUR"), said("user", "FIVE")),
    ],
    "out of turn": [
        *(said("assistant", "ONE"), said("tool", "TWO", tool_call_id="gone"), said("user", "THREE")),
        *(said("user", "FOUR"), said("assistant", "So.", reasoning_content="Hmm.", tool_calls=called(CUT_OFF))),
        said("user", "FIVE"),
    ],
}


@each_of(NAMES)
def test_any_history_reaches_the_model(tokenizer, name):
    bare = [{"type": "function", "function": {"name": "offered"}}]
    tools = [] if re.search(f"{NO_TOOLS}|{UNKNOWN_SYNTAX}|LFM2-8B|LFM2.5-Instruct", name) else bare
    for kind, messages in HISTORIES.items():
        arguments = {"tools": [tool("offered")]} if "command-r-plus" in name else {}
        text = laid_out(tokenizer, name, messages, tools=tools, template_args=arguments)[2]
        wanted = ["ONE", "TWO", "THREE", "FOUR", "FIVE", "SIX", "SEVEN", *["offered"] * len(tools)]
        assert [word for word in wanted if word not in text] == [], (kind, text)


@each_of(NAMES, but="r-plus|Hermes|Horizon")  # for which transformers needs tools, or reasoning
def test_an_ordinary_conversation_is_laid_out_as_by_transformers(tokenizer, name):
    messages = [said("user", "Hi <b>"), said("assistant", "Hello."), said("user", "Why?")]
    template = (FOLDER / f"{name}.jinja").read_text("utf-8")
    expected = render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=True, **tokenizer.special_tokens_map
    )[0][0]
    assert laid_out(tokenizer, name, messages)[0].tokens == tokenizer.encode(expected, add_special_tokens=False)
    continued = laid_out(tokenizer, name, [*messages, said("assistant", "As \n")], continue_final_message=True)
    assert continued[2].endswith("As \n")


@pytest.mark.parametrize("name", [name for name in NAMES if re.search(f"{NO_TOOLS}|{UNKNOWN_SYNTAX}", name)])
def test_tools_are_refused_where_calls_could_not_be_read(tokenizer, name):
    with refuses("no way of calling tools"):
        laid_out(tokenizer, name, "Hi", tools=[tool("edit")])
