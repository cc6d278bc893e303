"""/v1/responses, through the `openai` package and against its types."""

import json

import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

import mlxmoe
from mlxmoe.server import exchange
from tests.support.agent_model import CALLS, DONE, HISTORY, RESULT, SCHEMAS, call, write_agent
from tests.support.serving import RESPONSES, events_in, said, serving

TOOLS = [{"type": "function", "name": name, "parameters": schema} for name, schema in SCHEMAS.items()]
ASKED = {"model": "any", "input": "Hi", "temperature": 0}
EVENT = TypeAdapter(ResponseStreamEvent)


def respond(server, streams, **options):
    if not streams:
        return server.client.responses.create(**ASKED | options)
    with server.client.responses.stream(**ASKED | options) as stream:
        return list(stream)[-1].response


@pytest.mark.parametrize("streams", [False, True])
def test_text_is_the_engines(server, streams):
    expected = list(mlxmoe.stream_generate(server.model, "Hi", system="Be brief", max_tokens=16, min_tokens=16))
    reply = respond(server, streams, instructions="Be brief", max_output_tokens=16, extra_body={"min_tokens": 16})
    assert reply.output_text == "".join(chunk.answer for chunk in expected)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    usage, prompt = reply.usage, expected[0].stats.prompt_tokens
    assert (usage.input_tokens, usage.output_tokens, usage.total_tokens) == (prompt, 16, prompt + 16)
    assert usage.input_tokens_details.cached_tokens == prompt - 1


@pytest.mark.parametrize("streams", [False, True])
def test_a_round_of_tools(agent, streams):
    reply = respond(agent, streams, tools=TOOLS)
    thought, message, *calls = reply.output
    assert (reply.status, thought.content[0].text, message.content[0].text) == ("completed", "Hmm.", "Let me see.")
    assert [(it.name, json.loads(it.arguments)) for it in calls] == CALLS
    assert reply.usage.output_tokens_details.reasoning_tokens == 2

    results = [{"type": "function_call_output", "call_id": it.call_id, "output": RESULT} for it in calls]
    history = [*said("Hi"), *(item.model_dump() for item in reply.output), *results]
    with agent.prompts() as prompts:
        assert respond(agent, streams, tools=TOOLS, input=history, reasoning={"effort": "low"}).output_text == DONE
    assert prompts == ["add,log,True low<|user|>Hi<|end|>" + HISTORY % tuple(it.call_id for it in calls)]


@pytest.mark.parametrize("log", [TOOLS[1], {"type": "custom", "name": "log"}], ids=["function", "custom"])
def test_the_shapes_are_openais(agent, log):
    body = ASKED | {"tools": [TOOLS[0], log]}
    Response.model_validate_json(agent.http.post(RESPONSES, json=body).text, strict=True)
    raw = events_in(agent.http.post(RESPONSES, json=body | {"stream": True}))
    events = [EVENT.validate_json(json.dumps(each), strict=True) for each in raw]
    assert [each.sequence_number for each in events] == list(range(len(events)))
    assert (events[0].type, events[0].response.output, events[-1].type) == (
        "response.created",
        [],
        "response.completed",
    )
    for index, item in enumerate(events[-1].response.output):
        added, *between, done = [each for each in events if getattr(each, "output_index", None) == index]
        assert (added.type, added.item.status, done.item) == ("response.output_item.added", "in_progress", item)
        assert {each.item_id for each in between} == {item.id}
        whole = getattr(item, "arguments", None) or getattr(item, "input", None) or item.content[0].text
        assert "".join(getattr(each, "delta", "") for each in between) == whole


def test_a_custom_tool_takes_free_text(agent):
    tools = [TOOLS[0], {"type": "custom", "name": "log"}]
    *_, add, log = output = respond(agent, False, tools=tools).output
    assert (log.type, log.input) == ("custom_tool_call", "  é\n")
    results = [{"type": f"{it.type}_output", "call_id": it.call_id, "output": RESULT} for it in (add, log)]
    with agent.prompts() as prompts:
        respond(agent, False, tools=tools, input=[*said("Hi"), *output, *results])
    assert prompts[0].endswith(HISTORY % (add.call_id, log.call_id))


def test_a_namespace_is_part_of_the_name_that_the_model_sees(tmp_path):
    tools = [{"type": "namespace", "name": "maths", "description": "", "tools": TOOLS[:1]}]
    with serving(write_agent(tmp_path, [call("maths__add", n=1)])) as server, server.prompts() as prompts:
        (made,) = respond(server, True, tools=[*tools, {"type": "web_search", "external_web_access": False}]).output
        assert (made.namespace, made.name) == ("maths", "add")
        result = {"type": "function_call_output", "call_id": made.call_id, "output": RESULT}
        respond(server, False, tools=tools, input=[*said("Hi"), made, result])
    assert prompts[1].startswith(f"maths__add,<|user|>Hi<|end|><|assistant|>{call('maths__add', n=1)}")


def test_a_stream_is_kept_alive_and_can_fail(server, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    with server.paused():
        stream = server.client.responses.create(**ASKED, stream=True)
        assert [next(stream).type for _ in range(4)][1:] == ["response.in_progress"] * 3
        (running,) = server.server._service._exchanges
        server.server.servers[0].get_loop().call_soon_threadsafe(running.end, mlxmoe.Error("It broke."))
        failed = EVENT.validate_python(list(stream)[-1].model_dump(), strict=True)
    assert (failed.type, failed.response.status, failed.response.error.message) == (
        "response.failed",
        "failed",
        "It broke.",
    )
