"""/v1/messages, through the `anthropic` package and against its types."""

import json

import anthropic
import pytest
from anthropic.types import ErrorResponse, Message, ModelInfo, RawMessageStreamEvent
from pydantic import TypeAdapter

import mlxmoe
from mlxmoe.server import exchange
from mlxmoe.server.access import Access
from tests.support.agent_model import CALLS, DONE, HISTORY, RESULT, SCHEMAS, write_agent
from tests.support.serving import MESSAGES, events_in, said, serving, until

TOOLS = [{"name": name, "input_schema": schema} for name, schema in SCHEMAS.items()]
ASKED = {"model": "any", "messages": said("Hi"), "max_tokens": 16}
GREEDY = {"temperature": 0}
either_way = pytest.mark.parametrize("streams", [False, True])


def ask(server, streams=False, **options):
    options = ASKED | {"extra_body": GREEDY} | options
    if not streams:
        return server.anthropic.messages.create(**options)
    with server.anthropic.messages.stream(**options) as stream:
        return stream.get_final_message()


@either_way
def test_text_is_the_engines(server, streams):
    expected = list(mlxmoe.stream_generate(server.model, "Hi", system="Be\n\nbrief", max_tokens=16, min_tokens=16))
    system = [{"type": "text", "text": text, "cache_control": {"type": "ephemeral"}} for text in ("Be", "brief")]
    reply = ask(server, streams, system=system, extra_body=GREEDY | {"min_tokens": 16})
    assert [block.text for block in reply.content] == ["".join(chunk.answer for chunk in expected)]
    usage, prompt = reply.usage, expected[0].stats.prompt_tokens
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.output_tokens) == (1, prompt - 1, 16)
    assert (reply.stop_reason, reply.model) == ("max_tokens", "tiny")
    assert (
        server.anthropic.messages.count_tokens(model="any", messages=said("Hi"), system=system).input_tokens == prompt
    )


@either_way
def test_a_round_of_tools(agent, streams):
    reply = ask(agent, streams, tools=TOOLS)
    thought, text, *calls = reply.content
    assert (reply.stop_reason, thought.thinking, text.text) == ("tool_use", "Hmm.", "Let me see.")
    assert ([(call.name, call.input) for call in calls], bool(thought.signature)) == (CALLS, True)

    contents = RESULT, [{"type": "text", "text": RESULT}]
    results = [{"type": "tool_result", "tool_use_id": a.id, "content": b} for a, b in zip(calls, contents, strict=True)]
    history = [*said("Hi"), {"role": "assistant", "content": reply.content}, *said(results)]
    thinking = {"thinking": {"type": "disabled"}, "output_config": {"effort": "max"}}
    with agent.prompts() as prompts:
        reply = ask(agent, streams, tools=TOOLS, messages=history, **thinking)
    assert (reply.stop_reason, [block.text for block in reply.content]) == ("end_turn", [DONE])
    assert prompts == ["add,log,False high<|user|>Hi<|end|>" + HISTORY % tuple(call.id for call in calls)]


def test_the_shapes_are_anthropics(agent):
    body = ASKED | {"tools": TOOLS}
    Message.model_validate_json(agent.http.post(MESSAGES, json=body).text, strict=True)
    events = events_in(agent.http.post(MESSAGES, json=body | {"stream": True}))
    for event in events:
        TypeAdapter(RawMessageStreamEvent).validate_json(json.dumps(event), strict=True)
    assert [event["type"] for event in events if event["type"] != "content_block_delta"] == [
        "message_start",
        *["content_block_start", "content_block_stop"] * 4,
        "message_delta",
        "message_stop",
    ]
    (listed,) = agent.anthropic.models.list()
    assert (ModelInfo.model_validate(listed.model_dump()).id, listed.max_input_tokens) == ("tiny", 2048)


def test_a_header_that_changes_does_not_defeat_the_prefix_cache(server):
    for number in range(2):
        header = f"x-anthropic-billing-header: cc_version=2.1; cch={number};"
        for system in ([{"type": "text", "text": text} for text in (header, "Be brief")], f"{header}\n\nBe brief"):
            with server.prompts() as prompts:
                reply = ask(server, system=system, max_tokens=1)
            assert prompts == ["<s><|system|>Be brief<|end|><|user|>Hi<|end|><|assistant|>"]
    assert reply.usage.input_tokens == 1


def test_a_prompt_beyond_the_context_is_counted_and_refused(server):
    messages = said("猫" * 700)
    expected = len(server.model.tokenizer.apply_chat_template(messages, add_generation_prompt=True))
    assert server.anthropic.messages.count_tokens(model="any", messages=messages).input_tokens == expected > 2048
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(server, messages=messages)


def test_errors_are_anthropics(olmoe):
    def type_of(error, client, **options):
        with pytest.raises(error) as caught:
            client.messages.create(**ASKED | options)
        return ErrorResponse.model_validate(caught.value.body).error.type

    with serving(olmoe, Access(api_key="secret"), max_requests=1) as server:
        client = server.anthropic.with_options(api_key="secret")
        assert type_of(anthropic.AuthenticationError, server.anthropic) == "authentication_error"
        for bad in (
            {"messages": said([{"type": "image", "source": {}}])},
            {"messages": said([{"type": "tool_result"}])},
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "other"}},
        ):
            assert type_of(anthropic.BadRequestError, client, **bad) == "invalid_request_error"
        with server.paused(), client.messages.create(**ASKED, stream=True):
            assert type_of(anthropic.OverloadedError, client) == "overloaded_error"


def test_a_stream_is_kept_alive_and_can_fail(server, monkeypatch):
    monkeypatch.setattr(exchange, "KEEP_ALIVE_SECONDS", 0.01)
    with server.paused():
        with server.http.stream("POST", MESSAGES, json=ASKED | {"stream": True}) as response:
            assert "event: ping" in response.iter_lines()
        until(lambda: not server.server._service._exchanges)
        stream = server.anthropic.messages.create(**ASKED, stream=True)
        (running,) = server.server._service._exchanges
        server.server.servers[0].get_loop().call_soon_threadsafe(running.end, mlxmoe.Error("It broke."))
        with pytest.raises(anthropic.APIStatusError, match="It broke"):
            list(stream)


@either_way
def test_why_a_reply_stopped(agent, streams):
    reply = ask(agent, streams, stop_sequences=["never", "e se"])
    assert (reply.stop_reason, reply.stop_sequence, reply.content[-1].text) == ("stop_sequence", "e se", "Let m")
    reply = ask(agent, streams, tools=TOOLS, max_tokens=7)
    assert (reply.stop_reason, reply.content[-1].name) == ("max_tokens", "add")


MALFORMED = ['<tool_call>{"name": "delete", "arguments": {"path": "build", ', '"only": ', "*.tmp}}</tool_call>"]


@either_way
@pytest.mark.parametrize(("max_tokens", "written"), [(9, '{"path": "build", "only": *.tmp}}'), (1, '{"path": "build"')])
def test_a_malformed_call_is_never_a_valid_input(tmp_path, streams, max_tokens, written):
    def reply_for(schema):
        return ask(server, streams, tools=[{"name": "delete", "input_schema": schema}], max_tokens=max_tokens)

    with serving(write_agent(tmp_path, MALFORMED)) as server:
        for schema in ({"type": "object", "required": ["path"]}, {"type": "object", "additionalProperties": False}):
            (call,) = reply_for(schema).content
            assert call.input == {"invalid_arguments": written}
        reply = reply_for({"type": "object"})  # which any input fits
        assert [block.text for block in reply.content] == [f"The call to delete has invalid arguments: {written}"]
        assert reply.stop_reason == ("max_tokens" if max_tokens == 1 else "end_turn")


def test_a_long_call_keeps_its_stream_busy(agent):
    events = events_in(agent.http.post(MESSAGES, json=ASKED | GREEDY | {"tools": TOOLS, "stream": True}))
    *waiting, whole = [each["delta"]["partial_json"] for each in events if each.get("index") == 2 and "delta" in each]
    assert (set(waiting), whole) == ({""}, '{"n": 12}')
