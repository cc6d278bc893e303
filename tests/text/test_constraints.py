"""Constrained output. The models are random, so whatever is valid comes from the constraint."""

import json
import math
import re
from typing import Annotated, Literal

import pytest
from llguidance import LLParserLimits
from pydantic import BaseModel, ConfigDict, Field

import mlxmoe
from mlxmoe.options import GenerationOptions
from mlxmoe.stats import Completion
from mlxmoe.text import call_syntax, constraints, grammars, reasoning
from mlxmoe.text.chat_template import reply_form
from mlxmoe.text.constraints import compile_stages
from mlxmoe.text.prompts import Prompt
from mlxmoe.text.reply import ReplyForm
from tests.support import tiny
from tests.support.families import VOCABULARY
from tests.support.replies import read, refused_part, tool, wander
from tests.support.running import every_backend, refuses, run_command
from tests.support.scripted import write_scripted_model

Short = Annotated[str, Field(max_length=5)]


class Closed(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class Point(Closed):
    x: int = Field(ge=0, le=99)
    label: Short


class Order(Closed):
    unit: Literal["c", "1"]
    code: str = Field(pattern="^[A-Z]{2}$")
    count: int | None = Field(ge=1, le=9)
    points: list[Point] = Field(min_length=1, max_length=2)
    is_urgent: bool = False
    note: Short = ""


class Note(Closed):
    text: str


MODELS = {"place-order": Order, "place": Note}
STRICT = [
    {"type": "function", "function": {"name": name, "parameters": kind.model_json_schema(), "strict": True}}
    for name, kind in MODELS.items()
]


@pytest.fixture(scope="module")
def tokenizer(olmoe):
    return mlxmoe.load_tokenizer(olmoe)


@every_backend
def test_each_reply_of_a_batch_has_its_own_form(olmoe, backend):
    constraints = [
        ({"json_schema": Order}, Order.model_validate_json),
        ({"json_schema": Point.model_json_schema()}, Point.model_validate_json),
        ({"regex": r" ?\d{3}-[a-c猫]{2}"}, re.compile(r" ?\d{3}-[a-c猫]{2}").fullmatch),
        ({"choices": ["the", "the quick", 'a "b"\n']}, ["the", "the quick", 'a "b"\n'].__contains__),
        ({"grammar": 'start: "(" start ")" | "x"'}, re.compile(r"\(*x\)*").fullmatch),
        ({"grammar": 'root ::= [ab] "," [0-9]'}, re.compile(r"[ab],\d").fullmatch),
    ] * 2
    prompts = [{"prompt": "Hi", "seed": seed, **options} for seed, (options, _) in enumerate(constraints)]
    with mlxmoe.load(olmoe, backend=backend) as model:
        free = {"prompt": "Hi", "seed": 1, "max_tokens": 9}
        *replies, beside = mlxmoe.batch_generate(model, [*prompts, free], temperature=1, details=True)
        assert beside.text == mlxmoe.generate(model, "Hi", seed=1, max_tokens=9, temperature=1)
        assert replies[0].text == mlxmoe.generate(model, "Hi", seed=0, temperature=1, json_schema=Order)
    for reply, (_, check) in zip(replies, constraints, strict=True):
        assert (bool(check(reply.answer)), reply.finish_reason) == (True, "stop")


def test_reasoning_stays_free(tmp_path):
    with mlxmoe.load(write_scripted_model(tmp_path, ["<think>", "Not {JSON}.", "</think>\n", "maybe"])) as model:
        (reply,) = mlxmoe.batch_generate(model, ["Hi"], choices=["yes", "no"], details=True)
        assert (reply.reasoning, reply.answer in ("yes", "no")) == ("Not {JSON}.", True)
        assert mlxmoe.generate(model, "Hi", choices=["yes", "no"], raw=True) in ("yes", "no")


def prompt_with(tokenizer, form, **options):
    options = GenerationOptions(**options)
    return Prompt([0], 1, form=form, stages=compile_stages(options, form, tokenizer, VOCABULARY)), options


@pytest.mark.parametrize("family", reasoning.SYNTAXES)
def test_the_answer_of_each_family_is_constrained(tokenizer, family):
    syntax = reasoning.SYNTAXES[family]
    prompt, options = prompt_with(tokenizer, ReplyForm(syntax), regex="<t.>")
    thought = f"{syntax.opening}Hmm.{syntax.closing}"
    for before, expected in ((thought + syntax.answer_opening, "Hmm."), (syntax.answer_opening, "")):
        assert refused_part(prompt, tokenizer, before + "<tr>") is None
        assert read(prompt.form, options, before + "<tr>") == (expected, "<tr>", [])
        assert refused_part(prompt, tokenizer, before + "no") is not None
    assert refused_part(prompt, tokenizer, syntax.opening + "Hmm.") == ""


@pytest.mark.parametrize("family", call_syntax.SYNTAXES)
def test_whatever_the_grammar_allows_is_a_valid_call(tokenizer, family):
    syntax = call_syntax.SYNTAXES[family]
    form = ReplyForm(reasoning.SYNTAXES[family] if syntax.header else None, syntax, "closed")
    opened = f"So. {syntax.triggers[0]}" if syntax.triggers and not syntax.header else None
    for choice, begun in [("required", ""), ("place-order", ""), *[("auto", opened)] * bool(opened)]:
        prompt, options = prompt_with(tokenizer, form, tools=STRICT, tool_choice=choice, parallel_tool_calls=not begun)
        for seed in range(3):
            text = wander(prompt, tokenizer, seed, begun)
            _, answer, calls = read(form, options, text, size=seed * 5 + 1)
            assert (answer, bool(calls)) == ("So." if begun else "", True), text
            assert choice != "place-order" or [name for name, _ in calls] == [choice]
            for name, arguments in calls:
                MODELS[name].model_validate_json(json.dumps(arguments))


class Tree(Closed):
    name: str = Field(pattern=r"^(a|(b))\|$|^c$")
    children: list["Tree"] = Field(max_length=1)


@pytest.mark.parametrize("family", ["hermes", "qwen3-coder", "deepseek-v4", "minimax-m3", "gemma4", "lfm2"])
def test_a_schema_that_refers_to_itself_beside_a_tool_that_is_not_strict(tokenizer, family):
    form = ReplyForm(None, call_syntax.SYNTAXES[family])
    tree = {"type": "function", "function": {"name": "tree", "parameters": Tree.model_json_schema(), "strict": True}}
    prompt, options = prompt_with(tokenizer, form, tools=[tree], tool_choice="tree")
    for seed in range(5):
        ((_, arguments),) = read(form, options, wander(prompt, tokenizer, seed))[2]
        Tree.model_validate_json(json.dumps(arguments))
    prompt, options = prompt_with(tokenizer, form, tools=[tree, tool("loose")])
    text = form.calls.write([{"name": "loose", "arguments": {"any-key": "1 <b>\n", "n": 2}}])
    assert refused_part(prompt, tokenizer, "So. " + text) is None


def test_a_model_is_not_led_into_reasoning_by_a_space(tokenizer):
    prompt, _ = prompt_with(tokenizer, reply_form("assistant\n", reasoning.SYNTAXES["think"]), choices=["a"])
    assert [refused_part(prompt, tokenizer, text) for text in ("a", "\n", " ")] == [None, "\n", " "]


def test_a_strict_call_is_valid_however_it_is_opened(tokenizer):
    form = ReplyForm(reasoning.SYNTAXES["think"], call_syntax.SYNTAXES["granite3"])
    prompt, _ = prompt_with(tokenizer, form, tools=[*STRICT, tool("loose", n={"type": "integer"})])
    for pattern in (
        "<|tool_call|>[%s]",
        "So. <tool_call>[%s]",
        "<think><tool_call>?</think><tool_call>[%s]",
        "[%s]",
        "%s",
    ):
        for name, arguments, fits in (
            ("place", '{"text": ""}', True),
            ("place", "{}", False),
            ("loose", '{"n": ""}', True),
        ):
            text = pattern % f'{{"name": "{name}", "arguments": {arguments}}}'
            assert (refused_part(prompt, tokenizer, text) is None) == fits, text
    assert refused_part(prompt, tokenizer, 'No call: {"name": "place"}') is None


@pytest.mark.parametrize(
    ("more", "fits"),
    [
        ({}, False),
        ({"additionalProperties": True}, True),
        ({"required": ["b"]}, True),
        ({"allOf": [{"required": ["b"]}]}, True),
    ],
)
def test_an_object_has_only_its_named_properties_unless_it_says_otherwise(tokenizer, more, fits):
    prompt, _ = prompt_with(tokenizer, ReplyForm(), json_schema={"items": {"properties": {"a": {}}, **more}})
    assert (refused_part(prompt, tokenizer, '[{"a": 1, "b": 2}]') is None) == fits


BEYOND_LLGUIDANCE = {
    "propertyNames": ({"type": "object", "propertyNames": {"type": "string"}}, {"k": 1}),
    "uniqueItems": ({"type": "array", "items": {"type": "integer"}, "uniqueItems": True}, [1]),
    "uuid4": ({"type": "string", "format": "uuid4"}, "a"),
    "the pattern": ({"type": "string", "pattern": "^(?!x)[a-z]+$"}, "a"),
    "patternProperties": (
        {"type": "object", "patternProperties": {"(?!x)": {}}, "additionalProperties": False},
        {"k": 1},
    ),
}
LOOSE = {name.replace(" ", "_"): schema for name, (schema, _) in BEYOND_LLGUIDANCE.items()}
LOOSE |= {"pattern": {"type": "string", "pattern": "^[a-z]$"}, "n": {"type": "integer"}}
FITTING = dict(zip(LOOSE, [*(value for _, value in BEYOND_LLGUIDANCE.values()), "a", 1], strict=True))


def test_a_schema_that_is_not_strict_is_enforced_as_far_as_it_can_be(tokenizer):
    with pytest.warns(UserWarning, match="not enforced") as caught:
        prompt, _ = prompt_with(tokenizer, ReplyForm(), json_schema={"properties": LOOSE})
    assert [name in str(warning.message) for warning in caught for name in BEYOND_LLGUIDANCE] == [True] * 5
    assert refused_part(prompt, tokenizer, json.dumps(FITTING)) is None
    for wrong in ({"n": "one"}, {"pattern": "A"}, {"uniqueItems": ["one"]}, {"the_pattern": 1}):
        assert refused_part(prompt, tokenizer, json.dumps(FITTING | wrong))


@pytest.mark.parametrize("family", ["hermes", "qwen3-coder", "gemma4"])
def test_so_is_a_forced_tools(tokenizer, family):
    form = ReplyForm(None, call_syntax.SYNTAXES[family])
    tools = [tool("a", **LOOSE, elsewhere={"$ref": "other.json"})]
    with pytest.warns(UserWarning, match="in a, elsewhere.*uniqueItems") as caught:
        prompt, _ = prompt_with(tokenizer, form, tools=tools, tool_choice="required")
    assert len(caught) == 1
    for arguments, fits in (({"uniqueItems": [1], "n": 1, "elsewhere": 1}, True), ({"n": "one"}, False)):
        text = form.calls.write([{"name": "a", "arguments": arguments}])
        assert (refused_part(prompt, tokenizer, text) is None) == fits


def test_a_schema_in_openais_wrapper_is_enforced(tokenizer):
    wrapped = {"name": "note", "strict": True, "schema": Note.model_json_schema()}
    for given in (wrapped, {"type": "json_schema"} | wrapped, {"type": "json_schema", "json_schema": wrapped}):
        prompt, _ = prompt_with(tokenizer, ReplyForm(), json_schema=given)
        assert [refused_part(prompt, tokenizer, text) for text in ('{"text": "a"}', "1")] == [None, "1"]


@pytest.mark.parametrize("family", ["hermes", "mistral", "gpt-oss", "qwen3-coder", "deepseek-v4", "lfm2"])
def test_a_forced_call_takes_its_arguments_in_any_order(tokenizer, family):
    syntax = call_syntax.SYNTAXES[family]
    form = ReplyForm(None, syntax)
    prompt, _ = prompt_with(tokenizer, form, tools=STRICT, tool_choice="required")

    def fits(arguments):
        text = syntax.write([{"name": "place-order", "arguments": arguments}])
        return refused_part(prompt, tokenizer, text) is None

    backwards = {"note": "a", "points": [{"label": "b", "x": 1}], "count": 2, "code": "AB", "unit": "c"}
    assert fits(backwards)
    assert not fits({key: value for key, value in backwards.items() if key != "code"})
    assert not fits(backwards | {"points": [{"label": "b"}]})
    assert not fits(backwards | {"other": 1})


def test_a_call_in_json_has_each_argument_once_and_others_if_its_schema_says_so(tokenizer):
    open_ended = tool("a", True, n={"type": "integer"})
    open_ended["function"]["parameters"]["additionalProperties"] = {"type": "string"}
    prompt, _ = prompt_with(tokenizer, ReplyForm(None, call_syntax.SYNTAXES["mistral"]), tools=[open_ended])
    for arguments, fits in {
        '"m": "", "n": 1, "no": ""': True,
        '"n": ""': False,
        '"m": 1': False,
        '"n": 1, "n": 1': False,
    }.items():
        assert (refused_part(prompt, tokenizer, f"[TOOL_CALLS]a[ARGS]{{{arguments}}}") is None) == fits


@pytest.mark.parametrize(("family", "choice"), [("hermes", "required"), ("hermes", "auto"), ("glm", "required")])
def test_hundreds_of_tools(tokenizer, family, choice):
    form = ReplyForm(None, call_syntax.SYNTAXES[family])
    tools = [tool(f"tool_{n}", choice == "auto", **{f"p{n}": {"type": "boolean"}}) for n in range(1100)]
    prompt, _ = prompt_with(tokenizer, form, tools=tools, tool_choice=choice)
    for key, fits in (("p698", True), ("p1", False)):
        text = form.calls.write([{"name": "tool_698", "arguments": {key: True}}] * 2)
        assert (refused_part(prompt, tokenizer, text) is None) == fits


def test_tools_that_are_too_large_together(tokenizer, monkeypatch):
    monkeypatch.setattr(constraints, "_written", lambda spec, _: spec.write())  # here, where the next line holds
    monkeypatch.setattr(grammars, "_parser_limits", lambda _: LLParserLimits(max_grammar_size=1000))
    form = ReplyForm(None, call_syntax.SYNTAXES["hermes"])
    tools = [tool(f"t{n}", **{f"p{n}_{m}": {"type": "boolean"} for m in range(30)}) for n in range(20)]
    with pytest.warns(UserWarning, match="20 schemas are too many"):
        prompt, _ = prompt_with(tokenizer, form, tools=tools, tool_choice="required")
    for name, fits in (("t1", True), ("other", False)):
        text = form.calls.write([{"name": name, "arguments": {"any": 1}}])
        assert (refused_part(prompt, tokenizer, text) is None) == fits
    with refuses("Cannot use the tools"):
        prompt_with(tokenizer, form, tools=[*tools, tool("strict", True)], tool_choice="required")


def test_a_reply_goes_on_after_a_quoted_strict_call(tokenizer):
    form = ReplyForm(None, call_syntax.SYNTAXES["hermes"])
    prompt, options = prompt_with(tokenizer, form, tools=STRICT, parallel_tool_calls=False)
    text = 'Not `<tool_call>{"name": "place", "arguments": {"text": "a"}}</tool_call>`, though.'
    assert (refused_part(prompt, tokenizer, text), read(form, options, text)) == (None, ("", text, []))


def test_tools_and_a_schema_together(tokenizer):
    form = ReplyForm(None, call_syntax.SYNTAXES["hermes"])
    prompt, options = prompt_with(tokenizer, form, tools=STRICT, json_schema=Note)
    call, answer = '<tool_call>{"name": "place", "arguments": {"text": "a"}}</tool_call>', '{"text": "<tool_call>"}'
    assert [refused_part(prompt, tokenizer, text) for text in (call, answer, "Hi")] == [None, None, "Hi"]
    assert [read(form, options, text)[1:] for text in (call, answer)] == [
        ("", [("place", {"text": "a"})]),
        (answer, []),
    ]


def test_a_forced_call_from_a_model(folder):
    tiny.write_tokenizer(folder, tiny.TEMPLATE + "{# <tool_call> #}")
    unsupported = tool("odd", n={"not": {"type": "string"}})
    with mlxmoe.load(folder) as model:
        chunks = list(mlxmoe.stream_generate(model, "Hi", tools=[*STRICT, unsupported], tool_choice="place-order"))
        (call,) = Completion.of(chunks, chunks[-1].stats).tool_calls
        assert (call.name, bool(Order.model_validate_json(call.arguments))) == ("place-order", True)
        with refuses("strict tool odd: .*not"):
            mlxmoe.generate(model, "Hi", tools=[tool("odd", True, n={"not": {"type": "string"}})])


def test_a_continued_message_is_held_to_the_constraint_as_a_whole(model):
    def continued(begun):
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": begun}]
        return begun + mlxmoe.generate(model, messages, json_schema=Point, continue_final_message=True)

    assert Point.model_validate_json(continued('{"x": 42,')).x == 42
    with refuses("does not fit the json_schema"):
        continued("Well")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"strict": True, "schema": {"uniqueItems": True}}}, "json_schema: .*uniqueItems"),
        ({"json_schema": {"name": "a", "parameters": {"type": "object"}}}, "any JSON, as 'name' is no keyword"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema: "),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "json_schema: .*minimum"),
        ({"json_schema": {"const": "a" * 2_000_000}}, "more than 1,000,000"),
        ({"json_schema": nested(300)}, "json_schema: .*recursion"),
        ({"json_schema": {"const": math.nan}}, "only what JSON can"),
        ({"json_schema": "{}"}, "dictionary or a pydantic class"),
        ({"regex": "(?=a)b"}, "regex: .*look-around"),
        ({"regex": "(" * 50_000}, "regex: "),
        ({"regex": "\ud800"}, "regex"),
        ({"grammar": "start: missing"}, "grammar: .*missing"),
        ({"grammar": "start: " + "(" * 50_000}, "grammar: "),
        ({"grammar": "root ::= " + "(" * 50_000}, "grammar: "),
        ({"choices": []}, "one or more strings"),
        ({"choices": "ab"}, "one or more strings"),
        ({"choices": ["a"], "regex": "a"}, "only one of regex and choices"),
        ({"choices": ["a"], "min_tokens": 5}, "min_tokens cannot"),
        ({"tools": STRICT}, "no way of calling tools"),
        ({"tools": STRICT, "raw": True}, "tools option cannot be used with raw"),
        ({"tools": STRICT, "tool_choice": "other"}, "tool_choice must be"),
        ({"tools": STRICT * 2}, "Two of the tools"),
        ({"tools": [{"name": "a"}]}, "Each of tools must be like"),
        ({"tool_choice": "required"}, "tool_choice must be"),
    ],
)
def test_refusals_come_before_the_reply(model, options, message):
    with refuses(message):
        mlxmoe.stream_generate(model, "Hi", **options)


def test_a_bias_that_leaves_no_token_is_an_error(model):
    with refuses("No token can continue"):
        mlxmoe.generate(model, "Hi", regex="%", logit_bias={model.tokenizer.convert_tokens_to_ids("%"): -math.inf})


def test_the_flags(olmoe, tmp_path):
    (path := tmp_path / "point.json").write_text(json.dumps(Point.model_json_schema()), "utf-8-sig")
    result = run_command("generate", "--model", olmoe, "Hi", "--json-schema", f"@{path}", "--json")
    assert Point.model_validate_json(json.loads(result.stdout)["answer"])
