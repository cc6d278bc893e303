"""Each protocol's way of constraining a reply. The model's weights are random, so only a constraint can make it fit."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.support.agent_model import TEMPLATE
from tests.support.serving import said, serving, serving_apart


class Pick(BaseModel, extra="forbid"):
    fruit: Literal["fig", "lime"]
    is_ripe: bool


SCHEMA = Pick.model_json_schema()
ASKED = {"model": "any", "extra_body": {"seed": 1, "temperature": 1}}


def test_a_schema(server):
    replies = [
        server.client.chat.completions.parse(messages=said("Hi"), response_format=Pick, **ASKED)
        .choices[0]
        .message.parsed,
        server.client.responses.parse(input="Hi", text_format=Pick, **ASKED).output_parsed,
        server.anthropic.messages.parse(messages=said("Hi"), output_format=Pick, max_tokens=200, **ASKED).parsed_output,
    ]
    assert list(map(type, replies)) == [Pick] * 3
    choices = server.chat(n=3, temperature=1, seed=1, extra_body={"guided_json": SCHEMA}).choices
    assert [type(Pick.model_validate_json(choice.message.content)) for choice in choices] == [Pick] * 3


def test_the_other_constraints(server):
    assert server.chat(response_format={"type": "json_object"}, max_tokens=4).choices[0].message.content[0] == "{"
    for sent in ({"regex": "yes|no"}, {"structured_outputs": {"choice": ["yes", "no"]}}, {"grammar": 'root ::= "no"'}):
        assert server.chat(extra_body=sent).choices[0].message.content in ("yes", "no")
        assert server.complete(extra_body=sent).choices[0].text in ("yes", "no")
    with pytest.raises(openai.BadRequestError, match="json_schema"):
        server.chat(stream=True, extra_body={"json_schema": {"type": "fruit"}})


def test_only_a_strict_schema_is_refused_for_what_cannot_be_enforced(olmoe):
    def ask(strict):
        schema = {"type": "array", "items": {"const": 1}, "minItems": 1, "maxItems": 1, "uniqueItems": True}
        wrapped = {"name": "a", "strict": strict, "schema": schema}
        return server.chat(response_format={"type": "json_schema", "json_schema": wrapped})

    with serving_apart("--model", olmoe) as (process, server):
        assert [json.loads(ask(strict).choices[0].message.content) for strict in (False, None)] == [[1], [1]]
        with pytest.raises(openai.BadRequestError, match="uniqueItems"):
            ask(True)
        process.terminate()
        assert process.stderr.read().count("is not enforced") == 1


def test_a_forced_call(folder, tmp_path):
    (path := tmp_path / "tools.jinja").write_text(TEMPLATE.replace("think>", "aside>"))  # or it may reason without end
    names = ("other", "pick", "auto")
    functions = [{"name": name, "parameters": SCHEMA} for name in names]
    with serving(folder, prompt_format=path) as server:
        for name in (None, "pick", "auto"):
            chat = server.chat(
                tools=[{"type": "function", "function": each} for each in functions],
                tool_choice={"type": "function", "function": {"name": name}} if name else "required",
                parallel_tool_calls=False,
            )
            response = server.client.responses.create(
                input="Hi",
                tools=[{"type": "function"} | each for each in functions],
                tool_choice={"type": "function", "name": name} if name else "required",
                parallel_tool_calls=False,
                **ASKED,
            )
            message = server.anthropic.messages.create(
                messages=said("Hi"),
                tools=[{"name": each, "input_schema": SCHEMA} for each in names],
                tool_choice={"type": "tool" if name else "any", "name": name, "disable_parallel_tool_use": True},
                max_tokens=200,
                **ASKED,
            )
            (first,), (second,), (third,) = chat.choices[0].message.tool_calls, response.output, message.content
            for call in (first.function, second):
                Pick.model_validate_json(call.arguments)
            Pick.model_validate(third.input)
            assert {first.function.name, second.name, third.name} <= ({name} if name else set(names))


def test_a_final_message_is_continued(server):
    messages = [*said("Hi"), {"role": "assistant", "content": "the"}]
    with server.prompts() as prompts:
        server.chat(messages, max_tokens=1, extra_body={"continue_final_message": True, "add_generation_prompt": False})
        server.anthropic.messages.create(model="any", messages=messages, max_tokens=1)
    assert prompts == ["<s><|user|>Hi<|end|><|assistant|>the"] * 2
