"""Sorting a reply into reasoning, answer and calls, however it is cut into pieces."""

# ruff: noqa: E501

import random

import pytest

import mlxmoe
from mlxmoe.options import GenerationOptions
from mlxmoe.stats import Completion, ToolCall
from mlxmoe.text import call_syntax, reasoning
from mlxmoe.text.chat_template import reply_form
from mlxmoe.text.reply import ReplyForm
from tests.support import tiny
from tests.support.replies import read, tool
from tests.support.running import refuses
from tests.support.scripted import write_scripted_model

TOOLS = [tool("add", n={"type": "integer"}), tool("log", text={"type": "string"}, note={"type": ["string", "null"]})]
ADD, CALL = [("add", {"n": 1})], '{"name": "add", "arguments": {"n": 1}}'
HARMONY = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
HERMES = tiny.TEMPLATE + "{# <tool_call> <think> </think> #}"


def sorted_reply(form, reply, ending="stop", **options):
    first, *others = (read(form, GenerationOptions(**options), reply, size, ending) for size in (1, 2, 3, 7, 999))
    assert others == [first] * 4
    return first


@pytest.mark.parametrize(
    ("family", "prompt_ending", "reply", "expected"),
    [
        ("think", "", "\n<think>\nHmm.\n</think>\n\nYes.", ("Hmm.\n", "Yes.")),
        ("think", "<think>\n", "Hmm.</think> Yes.", ("Hmm.", "Yes.")),
        ("think", "<think>\n", "<think>Hmm.</think> Yes.", ("Hmm.", "Yes.")),
        ("think", "", "Hmm.</think>Yes </think>.", ("Hmm.", "Yes </think>.")),
        ("think", "", 'Split at "</think>".', ("", 'Split at "</think>".')),
        ("think", "", "Write <think>a</think>.", ("", "Write <think>a</think>.")),
        ("think", "", "<think>cut short </thi", ("cut short </thi", "")),
        ("think", "", " Write <think> or Vec<T> <", ("", " Write <think> or Vec<T> <")),
        ("think", "", "<thi", ("", "<thi")),
        ("think", "<think>\n\n</think>\n\n", "Close it with</think>.", ("", "Close it with</think>.")),
        ("gpt-oss", "", HARMONY + "<|channel|>final<|message|>Yes.", ("Hmm.", "Yes.")),
        ("gpt-oss", "", "<|channel|>analysis<|message|>Hmm.<|channel|>final<|message|>Yes.<|end|>", ("Hmm.", "Yes.")),
        ("gpt-oss", "", "<|channel|>final <|constrain|>json<|message|>{}", ("", "{}")),
        ("gpt-oss", "", HARMONY + "<|channel|>fin", ("Hmm.", "")),
        ("gpt-oss", "", "Yes, plainly.", ("", "Yes, plainly.")),
        ("mistral", "", "[THINK]Hmm.[/THINK]Yes </think>", ("Hmm.", "Yes </think>")),
        ("minimax-m3", "", "</mm:think>Yes.", ("", "Yes.")),
        ("gemma4", "<channel|>", "<|channel>thought\n<channel|>Yes.", ("", "Yes.")),
        ("kimi-k3", "<|open|>think<|sep|>", "Hmm.<|open|>response<|sep|>Yes.<|close|>message<|sep|>", ("Hmm.", "Yes.")),
        (None, "", "<think>a</think>b", ("", "<think>a</think>b")),
    ],
)  # fmt: skip
def test_reasoning(family, prompt_ending, reply, expected):
    assert sorted_reply(reply_form(prompt_ending, reasoning.SYNTAXES.get(family)), reply) == (*expected, [])


def form_of(family):
    return ReplyForm(reasoning.SYNTAXES.get(family, reasoning.SYNTAXES["think"]), call_syntax.SYNTAXES[family])


def logged(text):
    return [("log", {"text": text})]


@pytest.mark.parametrize(
    ("family", "reply", "answer", "calls"),
    [
        ("hermes", f"So.\n\n<tool_call>{CALL}</tool_call>\n<tool_call>{CALL}</tool_call> a <tool", "So.a <tool", ADD * 2),
        ("hermes", '<tool_call>{"name": "log", "arguments": {"text": "</tool_call>"}}</tool_call>', "", logged("</tool_call>")),
        ("hermes", '<tool_call>{"name": "log"}</tool_call>', "", [("log", {})]),
        ("hermes", '<tool_call>{"name": "other", "arguments": {}}</tool_call>', "", [("other", {})]),
        # Slips.
        ("hermes", f"<tool_call>\n{CALL}\n\n", "", ADD),
        ("hermes", f"<tool_calls>[{CALL}, {CALL}]</tool_calls>", "", ADD * 2),
        ("hermes", f"{CALL}</tool_call>", "", ADD),
        ("hermes", f"<tool_call>{CALL[:-1]}</tool_call>", "", ADD),
        ("hermes", f"<tool_call>{CALL}}}</tool_call>", "", ADD),
        ("hermes", '<tool_call>{"name": "add", "parameters": {"n": 1,}}</tool_call>', "", ADD),
        ("hermes", '<tool_call>{"name": "add", "arguments": "{\\"n\\": 1}"}</tool_call>', "", ADD),
        ("hermes", '<tool_call>{"name": "add", "n": 1}</tool_call>', "", ADD),
        ("hermes", '<tool_call>{"type": "function", "function": ' + CALL + "}</tool_call>", "", ADD),
        ("hermes", "<tool_call>{'name': 'log', 'arguments': {'text': 'it\\'s\n\\d\\u00e9'}}</tool_call>", "", logged("it's\n\\dé")),
        ("granite3", '<tool_call>[{"arguments": {"n": 1}, "name": "add"}]', "", ADD),
        ("granite3", f"<|tool_call|>{CALL}\nDone.", "Done.", ADD),
        ("qwen3-coder", "a\n<function=add>\n<parameter=n>\n1\n</parameter>\n</function>\n</tool_call>", "a", ADD),
        ("qwen3-coder", "<tool_call>\n<function=log>\n<parameter=text>\n a\n</function>\n</tool_call>", "", logged(" a")),
        ("qwen3-coder", "<tool_call><function=log><parameter=text>a</parameter></tool_call>", "", logged("a")),
        ("qwen3-coder", "<tool_call><function=log><parameter=text>a\n</function> b</parameter>", "", logged("a\n</function> b")),
        ("qwen3-coder", "<tool_call><function=log><parameter=note>None</parameter>", "", [("log", {"note": None})]),
        ("deepseek-v4", '<tool_calls><invoke name="add"><|DSML|parameter name="n">1</parameter></invoke>', "", ADD),
        ("gpt-oss", '<|channel|>commentary to=functions.add <|constrain|>json<|message|>{"n": 1}', "", ADD),
        ("gpt-oss", '<|channel|>analysis to=functions.add code<|message|>{"n": 1}', "", ADD),
        ("gpt-oss", '<|channel|>commentary<|message|>So.<|end|><|start|>assistant to=functions.add<|channel|>commentary<|message|>{"n": 1}', "So.", ADD),
        ("gpt-oss", '<|channel|>commentary to=add <|constrain|>json<|message|>{"n": 1}', "", ADD),
        ("lfm2", "<|tool_call_start|>[log(text='a\\n', note=None), add(n=1)]", "", [("log", {"text": "a\n", "note": None}), *ADD]),
        ("llama3", '<|python_tag|>{"name": "add", "parameters": {"n": 1}}', "", ADD),
        # What is no call stays text.
        ("hermes", "Use <tool_call>[1]</tool_call> tags.", None, []),
        ("hermes", '{"name": "Ada", "arguments": {}}', None, []),
        ("hermes", '{"name": "add", "description": "Adds"}', None, []),
        ("glm", "The <tool_call> tag is mine.", None, []),
        ("llama3", f"Write {CALL}", None, []),
        # A call that has begun and goes wrong is handed on as it is, and is never made to look whole.
        ("hermes", '<tool_call>{"name": "add", "arguments": {"n": 1 + 2}}</tool_call>', "", [("add", '{"n": 1 + 2}}')]),
        ("hermes", '<tool_call>{"name": "log", "arguments": {"text": "a', "", [("log", '{"text": "a')]),
    ],
)  # fmt: skip
def test_calls(family, reply, answer, calls):
    assert sorted_reply(form_of(family), reply, tools=TOOLS) == ("", reply if answer is None else answer, calls)


@pytest.mark.parametrize("family", call_syntax.SYNTAXES)
def test_a_call_that_is_cut_short_never_looks_whole(family):
    arguments = {"text": "one", "note": "two"}
    reply = call_syntax.SYNTAXES[family].write([{"name": "log", "arguments": arguments}])
    assert sorted_reply(form_of(family), reply, tools=TOOLS) == ("", "", [("log", arguments)])
    for size in range(1, len(reply)):
        calls = read(form_of(family), GenerationOptions(tools=TOOLS), reply[:size], 99, "length")[2]
        assert all(found == arguments or isinstance(found, str) for _, found in calls), reply[:size]


@pytest.mark.parametrize(
    "schema",
    [{"type": []}, {"type": 5}, {"enum": 1}, {"$ref": "#/none"}, {"$ref": "#/properties/n"}, {"$ref": "#/0"}, 7],
)
def test_a_schema_that_is_not_valid_only_says_nothing_of_the_type(schema):
    odd = tool("add", n=schema)
    odd["function"]["parameters"] |= {str(n): {"anyOf": [{"$ref": f"#/{n + 1}"}] * 20} for n in range(12)} | {
        "12": False
    }
    assert sorted_reply(form_of("glm"), "<tool_call>add<arg_key>n</arg_key><arg_value>1", tools=[odd]) == ("", "", ADD)


def test_a_call_without_a_name_is_to_the_only_tool():
    reply = '<tool_call>[{"arguments": {"n": 1}, "label": "$var1"}]'
    assert sorted_reply(form_of("granite3"), reply, tools=TOOLS[:1]) == ("", "", ADD)
    assert sorted_reply(form_of("granite3"), reply, tools=TOOLS) == ("", reply, [])


def test_calls_inside_reasoning_count_only_at_its_end():
    call, form = f"<tool_call>{CALL}</tool_call>", form_of("hermes")
    assert sorted_reply(form, f"<think>So.{call}\n{call}", tools=TOOLS) == ("So.", "", ADD * 2)
    assert sorted_reply(form, f"<think>{call}? No.</think>Hi", tools=TOOLS) == (f"{call}? No.", "Hi", [])
    assert sorted_reply(form, f"<think>{call}", "length", tools=TOOLS) == (call, "", [])
    begun = '<tool_call>{"name": "log", "arguments": {"text": "'
    assert sorted_reply(form, f"<think>{begun}</think>{call}", tools=TOOLS) == (begun, "", ADD)


@pytest.mark.parametrize("family", call_syntax.SYNTAXES)
def test_any_jumble_of_markers_is_read_to_its_end_and_the_same_in_any_pieces(family):
    rng, form = random.Random(0), form_of(family)
    call = form.calls.write([{"name": "log", "arguments": {"text": "a", "note": [1, {"b": None}]}}])
    words = [*vars(form.reasoning).values(), *form.reasoning.breaks, call, *form.calls.triggers, "Hi", " ", "\n", "\\"]
    words = [word for word in words if word and isinstance(word, str)]
    for _ in range(40):
        cuts = [sorted(rng.choices(range(len(call) + 1), k=2)) for _ in range(3)]
        parts = [call[: cuts[0][1]], *(call[start:end] for start, end in cuts), *rng.choices(words, k=4)]
        reply = "".join(rng.sample(parts, rng.randrange(1, 8)))
        options = rng.choice([{}, {}, {"parallel_tool_calls": False}, {"tool_choice": "required"}, {"stop": "i"}])
        options, ending = GenerationOptions(tools=TOOLS, **options), rng.choice(["stop", "length"])
        assert read(form, options, reply, 1, ending) == read(form, options, reply, 999, ending), reply


def test_nesting_without_end_is_an_invalid_call():
    reply = '<tool_call>{"name": "add", "arguments": {"n": ' + "[" * 5000
    assert read(form_of("hermes"), GenerationOptions(tools=TOOLS), reply, 50)[2] == [("add", '{"n": ' + "[" * 5000)]


def completion(folder, prompt="Hi", **options):
    chunks = list(mlxmoe.stream_generate(folder, prompt, **options))
    return Completion.of(chunks, chunks[-1].stats), chunks


def test_arguments_stream_as_they_come(tmp_path):
    pieces = [
        "So.",
        '<tool_call>{"name": "log", "arguments": {"text": "a',
        "bc",
        'd"}}</tool_call>',
        f"<tool_call>{CALL}",
    ]
    with mlxmoe.load(write_scripted_model(tmp_path, pieces, HERMES)) as model:
        whole, chunks = completion(model, tools=TOOLS)
        assert [chunk.tool_calls for chunk in chunks[1:3]] == [
            (ToolCall(0, "log", '{"text": "a'),),
            (ToolCall(0, "", "bc"),),
        ]
        assert whole.tool_calls == (ToolCall(0, "log", '{"text": "abcd"}'), ToolCall(1, "add", '{"n": 1}'))
        assert (whole.answer, whole.text, whole.finish_reason) == ("So.", "".join(pieces), "stop")
        single = completion(model, tools=TOOLS, parallel_tool_calls=False)[0]
        assert (single.tool_calls, len(single.tokens)) == (whole.tool_calls[:1], 4)
        assert completion(model, tools=TOOLS, tool_choice="none")[0].answer == "".join(pieces)


def test_stop_strings_are_for_the_answer(tmp_path):
    pieces = ["<think>", "A\nB", "</think>\n", f"<tool_call>\n{CALL}</tool_call>", "Yes\n", "\nand more"]
    with mlxmoe.load(write_scripted_model(tmp_path, pieces, HERMES)) as model:
        for stop in ("\n", "\n\n"):
            whole, chunks = completion(model, stop=stop, tools=TOOLS)
            assert (whole.reasoning, whole.answer, len(whole.tool_calls)) == ("A\nB", "Yes", 1)
            assert (whole.text, chunks[-1].stop_string) == ("".join(pieces[:4]) + "Yes", stop)
        assert mlxmoe.generate(model, "Hi", stop="never") == "".join(pieces)
        assert mlxmoe.generate(model, "Hi", stop="\n", raw=True) == "<think>A"


@pytest.mark.parametrize("opening", ["", "<think>"])
def test_a_real_reply_with_only_a_closing_tag(tmp_path, opening):
    folder = write_scripted_model(tmp_path, ["Let me see.", "</thi", "nk>", "Forty-two."])
    whole, chunks = completion(folder, template_args={"opening": opening})
    assert (whole.reasoning, whole.answer, whole.text) == ("Let me see.", "Forty-two.", "Let me see.</think>Forty-two.")
    assert any(chunk.answer_was_reasoning for chunk in chunks) == (not opening)


def test_a_message_is_continued_in_its_answer_or_its_reasoning(tmp_path):
    def continued(**last):
        messages = [{"role": "user", "content": "Hi"}, {"role": "assistant", **last}]
        whole = completion(model, messages, continue_final_message=True)[0]
        return whole.reasoning, whole.answer

    with mlxmoe.load(write_scripted_model(tmp_path, [" more.", "</think>", "Yes."])) as model:
        assert continued(content="It is") == ("", " more.</think>Yes.")
        assert continued(content="", reasoning_content="So") == continued(content="<think>So") == (" more.", "Yes.")
        with refuses("last message must be the assistant's"):
            mlxmoe.generate(model, "Hi", continue_final_message=True)
