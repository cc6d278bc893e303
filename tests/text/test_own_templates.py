"""Our templates for gpt-oss and Gemma 4, whose files from Ollama have none."""

import json
import os
import random
from pathlib import Path

import pytest
from tokenizers.pre_tokenizers import ByteLevel
from transformers.utils.chat_template_utils import render_jinja_template

import mlxmoe
from mlxmoe.formats.gguf import vocabulary
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.reader import read_container
from mlxmoe.options import GenerationOptions
from mlxmoe.text.own_templates import own_template
from mlxmoe.text.prompts import make_prompt
from tests.support.gguf_files import write_gguf
from tests.support.replies import read, tool
from tests.support.running import refuses

PUBLISHED = Path(os.environ.get("LLAMA_CPP", "absent")) / "models" / "templates"
TEXTS = ["Hi", " two\nlines \n", 'a "quote" \\ é猫', "{x: 1}", "<b>&</b>"]
NAMES = ["path", "Count", "a-b", "zone", "enum"]

HARMONY = ["startoftext", "endoftext", "return", "constrain", "channel", "start", "end", "message", "call"]
GEMMA = ["<pad>", "<eos>", "<bos>", "<|turn>", "<turn|>", "<|think|>", "<|channel>", "<channel|>", '<|"|>']
GEMMA += [token for name in ("tool", "tool_call", "tool_response") for token in (f"<|{name}>", f"<{name}|>")]
WEATHER = tool("weather", city={"type": "string"})


def random_schema(rng, depth=0):
    kinds = ["string", "enum", "integer", "number", "boolean", "types", "oneOf", "anyOf", "array", "object", "map"]
    kind = rng.choice(kinds[: 6 if depth > 2 else None])
    if kind == "enum":
        schema = {"type": "string", "enum": rng.sample(TEXTS, 2)}
    elif kind == "types":
        schema = {"type": rng.sample(["string", "null", "object"], rng.randint(1, 2))}
    elif kind in ("oneOf", "anyOf"):
        schema = {kind: [random_schema(rng, depth + 1) for _ in range(2)]}
    elif kind == "array":
        schema = {"type": "array", "items": rng.choice([{}, random_schema(rng, depth + 1)])}
    elif kind == "map":
        schema = {"type": "object", "additionalProperties": rng.choice([False, {"type": "string"}])}
    else:
        schema = random_object(rng, depth + 1) if kind == "object" else {"type": kind}
    extras = {"description": rng.choice(TEXTS), "default": rng.choice(TEXTS), "nullable": True, "minimum": 1}
    return schema | {key: value for key, value in extras.items() if rng.random() < 0.3}


def random_object(rng, depth=0):
    names = rng.sample(NAMES, rng.randint(0, 3))
    properties = {name: random_schema(rng, depth) for name in names}
    return {"type": "object", "properties": properties, "required": names[: rng.randint(0, 2)]}


def random_value(rng, depth=0):
    if depth < 2 and rng.random() < 0.2:
        return [random_value(rng, depth + 1) for _ in range(rng.randint(0, 2))]
    if depth < 2 and rng.random() < 0.2:
        return {name: random_value(rng, depth + 1) for name in rng.sample(NAMES, 2)}
    return rng.choice([*TEXTS, 3, -0.5, True, False])


def random_conversation(rng, most_calls, speaks_with_calls):
    """Questions, each followed by rounds of calls and an answer, and cut off anywhere."""
    messages = []
    for _ in range(rng.randint(1, 3)):
        messages.append({"role": "user", "content": rng.choice(TEXTS)})
        for _ in range(rng.randint(0, 2)):
            calls = []
            for number in range(rng.randint(1, most_calls)):
                arguments = {name: random_value(rng) for name in rng.sample(NAMES, rng.randint(0, 3))}
                calls.append({"id": f"c{number}", "function": {"name": f"tool_{number}", "arguments": arguments}})
            said = rng.choice([{}, {"reasoning_content": "Hmm."}, {"content": "So." if speaks_with_calls else ""}])
            messages.append({"role": "assistant", "content": "", "tool_calls": calls} | said)
            messages += [{"role": "tool", "tool_call_id": each["id"], "content": rng.choice(TEXTS)} for each in calls]
        messages.append({"role": "assistant", "content": rng.choice(TEXTS)})
    system = [{"role": "system", "content": rng.choice(TEXTS)}] * rng.randint(0, 1)
    return system + messages[: rng.randint(1, len(messages))]


def random_tools(rng):
    functions = [
        {"name": f"tool_{number}", "description": rng.choice(TEXTS), "parameters": random_object(rng)}
        for number in range(rng.randint(0, 2))
    ]
    return [{"type": "function", "function": function} for function in functions] or None


def rendered(template, messages, **variables):
    return render_jinja_template([messages], chat_template=template, bos_token="<bos>", **variables)[0][0]


@pytest.mark.llama_cpp
def test_gpt_oss_prompts_are_those_of_the_published_template():
    published, rng = (PUBLISHED / "openai-gpt-oss-120b.jinja").read_text("utf-8"), random.Random(0)
    for _ in range(400):
        messages = random_conversation(rng, most_calls=1, speaks_with_calls=True)
        if messages[-1]["role"] == "assistant" and not messages[-1].get("tool_calls") and rng.random() < 0.5:
            messages[-1]["reasoning_content"] = "Well."
        variables = {"tools": random_tools(rng), "add_generation_prompt": rng.random() < 0.7}
        variables |= rng.choice([{}, {"reasoning_effort": "high"}, {"model_identity": "You are Tiny."}])
        assert rendered(own_template("gpt-oss"), messages, **variables) == rendered(published, messages, **variables)


@pytest.mark.llama_cpp
def test_gemma4_prompts_are_those_of_the_published_template():
    """llama.cpp has the first version. The next test has what Google's revision changed."""
    published, rng = (PUBLISHED / "google-gemma-4-31B-it.jinja").read_text("utf-8"), random.Random(0)
    for _ in range(400):
        messages = random_conversation(rng, most_calls=3, speaks_with_calls=False)
        variables = {"tools": random_tools(rng), "add_generation_prompt": rng.random() < 0.7}
        variables |= rng.choice([{}, {"enable_thinking": True}, {"enable_thinking": False}])
        expected = rendered(published, messages, **variables)
        if messages[-1]["role"] == "tool" and variables["add_generation_prompt"] and variables.get("enable_thinking"):
            expected += "<|channel>thought\n"
        assert rendered(own_template("gemma4"), messages, **variables) == expected


def test_what_googles_revision_changed():
    call = {"id": "1", "function": {"name": "f", "arguments": {"a": None}}}
    asked = [{"role": "user", "content": "Q"}]
    worked = [
        {"role": "assistant", "content": "So.", "reasoning_content": "Hmm.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": "R"},
    ]
    work = '<|tool_call>call:f{a:null}<tool_call|><|tool_response>response:f{value:<|"|>R<|"|>}<tool_response|>So.'
    start, thought = "<bos><|turn>user\nQ<turn|>\n<|turn>model\n", "<|channel>thought\nHmm.\n<channel|>"
    answered = [*asked, *worked, {"role": "assistant", "content": "A", "reasoning_content": "Hmm."}]
    template = own_template("gemma4")
    assert rendered(template, answered) == f"{start}{thought}{work}{thought}A<turn|>\n"
    assert rendered(template, [*asked, *worked, *asked]).startswith(f"{start}{work}<turn|>\n<|turn>user")
    assert rendered(template, [*asked, *worked, *asked], preserve_thinking=True).startswith(start + thought + work)
    named = tool("f", description={"type": "string"})
    assert 'properties:{description:{type:<|"|>STRING<|"|>}}' in rendered(template, asked, tools=[named])


def ollamas_file(path, architecture, special, ordinary, tokenizer_keys, **metadata):
    """A vocabulary with the keys that Ollama's converter writes."""
    tokens = [*special, *ordinary, "ab"]
    types = [3 if token in special else 6 if token.startswith("<0x") else 1 for token in tokens]
    keys = {"tokens": tokens, "token_type": types, "merges": ["a b"], "eos_token_id": 1, "add_bos_token": False}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in (keys | tokenizer_keys).items()}
    return mlxmoe.load_tokenizer(write_gguf(path, metadata | {"general.architecture": architecture}, {}))


def gpt_oss(path):
    special = [f"<|{name}|>" for name in HARMONY]
    keys = {"model": "gpt2", "pre": "default", "bos_token_id": 0}
    return ollamas_file(path, "gptoss", special, sorted(ByteLevel.alphabet()), keys)


def gemma4(path, model="llama", per_layer_width=0):
    ordinary = [*(f"<0x{byte:02X}>" for byte in range(256)), "a", "b"]
    keys = {"model": model, "pre": "gemma4", "bos_token_id": 2}
    width = {"gemma4.embedding_length_per_layer_input": per_layer_width}
    return ollamas_file(path, "gemma4", GEMMA, ordinary, keys, **width)


def laid_out(tokenizer, messages, **options):
    checked = GenerationOptions(**options)
    prompt = make_prompt(messages, checked, tokenizer, len(tokenizer))
    return prompt, checked, tokenizer.decode(prompt.tokens).replace("▁", " ")


def ends_of(tokenizer):
    return set(tokenizer.convert_ids_to_tokens(list(tokenizer.eos_token_ids)))


def two_calls_and_their_results():
    calls = [
        {"id": city, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for city in ("Oslo", "Cairo")
    ]
    return [
        {"role": "user", "content": "Where is it warmer?"},
        {"role": "assistant", "content": "", "reasoning_content": "Ask.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "Oslo", "content": "-9"},
        {"role": "tool", "tool_call_id": "Cairo", "content": "38"},
    ]


def test_ollamas_gpt_oss_chats_and_takes_tools(tmp_path):
    tokenizer = gpt_oss(tmp_path / "blob")
    assert ends_of(tokenizer) == {"<|endoftext|>", "<|return|>", "<|call|>"}
    prompt, options, text = laid_out(
        tokenizer, two_calls_and_their_results(), tools=[WEATHER], template_args={"reasoning_effort": "high"}
    )
    assert "Reasoning: high" in text
    assert "type weather = (_: {\ncity?: string,\n}) => any;" in text
    assert sorted(["Ask.", "Oslo", "-9", "Cairo", "38"], key=text.index) == ["Ask.", "Oslo", "-9", "Cairo", "38"]
    thought = "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant"
    call = '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city": "Rome"}'
    assert read(prompt.form, options, thought + call) == ("Hmm.", "", [("weather", {"city": "Rome"})])
    assert read(prompt.form, options, thought + "<|channel|>final<|message|>Cairo.") == ("Hmm.", "Cairo.", [])
    with refuses("builtin_tools are not supported"):
        laid_out(tokenizer, "Hi", template_args={"builtin_tools": ["python"]})


def test_ollamas_gemma4_chats_and_takes_tools(tmp_path):
    tokenizer = gemma4(tmp_path / "blob")
    assert ends_of(tokenizer) == {"<eos>", "<turn|>", "<|tool_response>"}
    thinks = {"enable_thinking": True}
    prompt, options, text = laid_out(tokenizer, two_calls_and_their_results(), tools=[WEATHER], template_args=thinks)
    assert text.startswith("<bos><|turn>system\n<|think|>\n<|tool>declaration:weather{")
    assert text.endswith('response:weather{value:<|"|>38<|"|>}<tool_response|><|channel>thought\n')
    reasoning, answer, calls = read(
        prompt.form, options, 'Hmm.<channel|><|tool_call>call:weather{city:<|"|>Rome<|"|>}<tool_call|>'
    )
    assert (reasoning, answer, calls) == ("Hmm.", "", [("weather", {"city": "Rome"})])


@pytest.mark.parametrize("load", [gpt_oss, gemma4])
def test_a_converted_copy_keeps_our_template(tmp_path, load):
    original = load(tmp_path / "blob")
    vocabulary.save(Metadata(tmp_path / "blob", read_container(tmp_path / "blob", False).metadata), tmp_path / "copy")
    copy = mlxmoe.load_tokenizer(tmp_path / "copy")
    messages = two_calls_and_their_results()
    assert laid_out(copy, messages, tools=[WEATHER])[0] == laid_out(original, messages, tools=[WEATHER])[0]
    assert (ends_of(copy), copy.encode("ab")) == (ends_of(original), original.encode("ab"))


def test_only_the_large_gemmas_open_with_an_empty_thought(tmp_path):
    opening = "<bos><|turn>user\nHi<turn|>\n<|turn>model\n"
    assert laid_out(gemma4(tmp_path / "large"), "Hi")[2] == opening + "<|channel>thought\n<channel|>"
    assert laid_out(gemma4(tmp_path / "small", per_layer_width=256), "Hi")[2] == opening


def test_a_base_gemma4_continues_text_after_its_start_token_until_a_format_is_named(tmp_path):
    tokenizer = gemma4(tmp_path / "base.gguf", model="gemma4")
    assert laid_out(tokenizer, "ab")[2] == "<bos>ab"
    assert "<|tool>declaration:weather" in laid_out(tokenizer, "Hi", prompt_format="gemma4", tools=[WEATHER])[2]
