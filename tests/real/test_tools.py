"""Granite, which often gets a call wrong by itself."""

import json

import pytest

import mlxmoe
from tests.support.real import GRANITE

UNITS = ["celsius", "fahrenheit"]
PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "unit": {"type": "string", "enum": UNITS}},
    "required": ["city", "unit"],
    "additionalProperties": False,
}
FUNCTION = {"name": "get_weather", "description": "Get the current weather in a city", "parameters": PARAMETERS}


@pytest.mark.real
def test_every_call_to_a_strict_tool_is_valid():
    prompts = [{"prompt": "What is the weather in Paris?", "seed": seed} for seed in range(20)]
    tools = [{"type": "function", "function": FUNCTION | {"strict": True}}]
    with mlxmoe.load(GRANITE, bits=8, expert_bits=4) as model:
        replies = mlxmoe.batch_generate(model, prompts, tools=tools, temperature=0.7, max_tokens=90, details=True)
    calls = [call for reply in replies for call in reply.tool_calls]
    assert len(calls) > 15  # on another processor, a seed may give an answer instead
    for call in calls:
        arguments = json.loads(call.arguments)
        assert (call.name, arguments.pop("unit") in UNITS, list(arguments)) == ("get_weather", True, ["city"])
