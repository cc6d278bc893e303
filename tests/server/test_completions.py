"""What the OpenAI client gets, against what the engine gives when called directly."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

import mlxmoe
from mlxmoe.server.api_errors import log
from mlxmoe.server.logprobs import spell
from tests.support import tiny
from tests.support.passes import prefills, record_passes
from tests.support.prefixes import UNSEEDED
from tests.support.running import every_backend
from tests.support.scripted import write_scripted_model
from tests.support.serving import CHAT, TEXT, said, serving
from tests.text.test_text import TEXT as HARD_TEXT
from tests.text.test_text import sentencepiece_like


def content_of(stream, field="content"):
    return "".join(getattr(chunk.choices[0].delta, field, None) or "" for chunk in stream if chunk.choices)


@every_backend
def test_greedy_replies_are_generates_alone_and_among_sixteen(olmoe, backend):
    prompts = [f"Question {number}" + " and more" * (number % 5) for number in range(16)]
    with mlxmoe.load(olmoe, dtype="float32", threads=1, backend=backend) as model:
        expected = [mlxmoe.generate(model, prompt, max_tokens=8) for prompt in prompts]
    assert len(set(expected)) > 4

    def ask(number):
        reply = server.chat(prompts[number], max_tokens=8, stream=number % 2 == 1)
        return content_of(reply) if number % 2 else reply.choices[0].message.content

    with serving(olmoe, backend=backend) as server, ThreadPoolExecutor(16) as threads:
        assert [ask(0), ask(1)] == expected[:2]
        with server.paused():
            replies = threads.map(ask, range(16))
            server.until_busy_with(16)
        assert list(replies) == expected


def test_the_shapes_are_openais(server):
    body = {"messages": said("Hi"), "max_tokens": 3, "min_tokens": 3, "logprobs": True, "top_logprobs": 1}
    whole = ChatCompletion.model_validate(server.http.post(CHAT, json=body).json(), strict=True)
    assert (whole.model, whole.choices[0].finish_reason) == ("tiny", "length")
    prompt = len(server.model.tokenizer.apply_chat_template(said("Hi"), add_generation_prompt=True))
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (
        prompt,
        3,
        prompt + 3,
    )

    response = server.http.post(CHAT, json=body | {"stream": True, "stream_options": {"include_usage": True}})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done = [event[6:] for event in response.text.split("\n\n") if event.startswith("data: ")]
    *chunks, last = [ChatCompletionChunk.model_validate_json(event, strict=True) for event in events]
    assert (done, last.choices, last.usage.total_tokens) == ("[DONE]", [], prompt + 3)
    assert [json.loads(event)["usage"] for event in events[:-1]] == [None] * 4
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None, None, None, "length"]
    assert (chunks[0].choices[0].delta.role, {chunk.id for chunk in chunks}) == ("assistant", {last.id})
    assert all(chunk.choices and not chunk.usage for chunk in server.chat(max_tokens=2, stream=True))

    text = Completion.model_validate(server.http.post(TEXT, json={"prompt": "Hi", "logprobs": 1}).json(), strict=True)
    assert text.usage.completion_tokens <= 16


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 1.5, "seed": 5, "top_p": 0.9},
        {"temperature": 1, "seed": 6, "top_k": 5, "min_p": 0.3},
        {"presence_penalty": -2, "frequency_penalty": -1.5},
        {"repetition_penalty": 0.2},
    ],
    ids=str,
)
def test_options_reach_the_engine(server, options):
    expected = mlxmoe.generate(server.model, "Hi", max_tokens=20, **options)
    assert expected != mlxmoe.generate(server.model, "Hi", max_tokens=20)
    assert (
        server.chat(max_completion_tokens=20, max_tokens=2, extra_body=options).choices[0].message.content == expected
    )


def test_it_samples_unless_told_and_each_choice_differs(server):
    reply = server.chat(temperature=None, seed=2**64 - 1, n=3, max_tokens=9, extra_body={"min_tokens": 9})
    expected = [
        mlxmoe.generate(server.model, "Hi", temperature=0.7, seed=seed, max_tokens=9, min_tokens=9)
        for seed in (2**64 - 1, 0, 1)
    ]
    assert [(choice.index, choice.message.content) for choice in reply.choices] == list(enumerate(expected))
    assert (reply.usage.completion_tokens, reply.usage.prompt_tokens) == (27, server.model.stats().prompt_tokens)


def test_a_seed_of_minus_one_is_random(server):
    def different_replies(seed):
        replies = [server.chat(temperature=1, seed=seed, max_tokens=9, extra_body={"min_tokens": 9}) for _ in range(3)]
        return len({reply.choices[0].message.content for reply in replies})

    assert (different_replies(-1), different_replies(-2)) == (3, 1)


def test_what_editors_send(server):
    parts = [{"type": "text", "text": "H", "cache_control": {}}, {"type": "text", "text": "i"}]
    messages = [
        {"role": "developer", "content": "Be"},
        {"role": "system", "content": [{"type": "text", "text": "brief"}]},
        {"role": "user", "content": parts, "name": "me"},
        {"role": "assistant", "content": None, "tool_calls": [], "refusal": None, "audio": None, "function_call": None},
        {"role": "user", "content": "So?"},
    ]
    idle = dict(
        model="../../other/model", n=1, user="me", store=False, metadata={}, logit_bias={}, tools=[], stop=[""],
        tool_choice="auto", parallel_tool_calls=False, response_format={"type": "text"}, seed=None, top_logprobs=None,
        stream_options={"include_usage": True}, frequency_penalty=0, extra_body={"top_k": -1, "novelty": None},
    )  # fmt: skip
    plain = [*said("Hi"), {"role": "assistant", "content": ""}, *said("So?")]
    expected = mlxmoe.generate(server.model, plain, system="Be\n\nbrief", max_tokens=9)
    prompt_tokens = server.model.stats().prompt_tokens
    reply = server.chat(messages, max_tokens=9, **idle)
    assert (reply.choices[0].message.content, reply.model) == (expected, "tiny")
    assert reply.usage.prompt_tokens == prompt_tokens


def test_prompts_as_text_ids_and_lists(server):
    ids = server.model.tokenizer.encode("the dog")
    fox, dog = (mlxmoe.generate(server.model, text, raw=True, max_tokens=16) for text in ("the fox", "the dog"))
    for prompt, options, expected in [
        ("the fox", {}, [fox]),
        (ids, {}, [dog]),
        (["the fox", "the dog"], {"n": 2}, [fox, fox, dog, dog]),
        ([ids], {"echo": True}, ["<s>the dog" + dog]),
        ("the fox", {"echo": True, "best_of": 1, "suffix": ""}, ["the fox" + fox]),
    ]:
        assert [choice.text for choice in server.complete(prompt, **options).choices] == expected
        streamed = [""] * len(expected)
        for chunk in server.complete(prompt, stream=True, **options):
            streamed[chunk.choices[0].index] += chunk.choices[0].text
        assert streamed == expected


def test_logprobs_are_mlx_lms(server, olmoe):
    ids, tokenizer = tiny.IDS[:6], server.model.tokenizer
    tokens = [chunk.token for chunk in mlxmoe.stream_generate(server.model, ids, max_tokens=4, min_tokens=4)]
    logits = tiny.reference_logits(olmoe, ids + tokens[:-1])[-4:]
    expected = logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))
    given = server.complete(ids, max_tokens=4, logprobs=2, extra_body={"min_tokens": 4}).choices[0].logprobs
    np.testing.assert_allclose(given.token_logprobs, expected[range(4), tokens], atol=1e-3)
    np.testing.assert_allclose(
        [list(top.values()) for top in given.top_logprobs], -np.sort(-expected)[:, :2], atol=1e-3
    )
    assert given.tokens == [spell(token, tokenizer).decode(errors="backslashreplace") for token in tokens]

    options = {"max_tokens": 9, "logprobs": True, "top_logprobs": 3}
    choice = server.chat(**options).choices[0]
    spelled = bytes(byte for token in choice.logprobs.content for byte in token.bytes)
    assert spelled.decode(errors="replace").rstrip("\ufffd") == choice.message.content.rstrip("\ufffd")
    assert {(len(each.top_logprobs), each.top_logprobs[0].token == each.token) for each in choice.logprobs.content} == {
        (3, True)
    }
    chunks = [chunk.choices[0].logprobs for chunk in server.chat(stream=True, **options)]
    assert [token.bytes for chunk in chunks if chunk for token in chunk.content] == [
        token.bytes for token in choice.logprobs.content
    ]


def test_a_tokens_bytes_may_be_part_of_a_character(server):
    for tokenizer, start in ((server.model.tokenizer, ""), (sentencepiece_like(), " ")):
        tokens = tokenizer.encode(HARD_TEXT, add_special_tokens=False)
        assert b"".join(spell(token, tokenizer) for token in tokens) == (start + HARD_TEXT).encode()
        assert spell(9999, tokenizer) == b""


def test_reasoning_and_stops(tmp_path):
    pieces = ["<think>", "Hmm.", "</think>", "Yés\u2028", " indeed", " so."]
    with serving(write_scripted_model(tmp_path, pieces)) as server:
        choice = server.chat(logprobs=True).choices[0]
        assert (choice.message.reasoning_content, choice.message.reasoning) == ("Hmm.", "Hmm.")
        assert (choice.message.content, choice.finish_reason) == ("Yés\u2028 indeed so.", "stop")
        assert [token.token for token in choice.logprobs.content] == pieces
        chunks = list(server.chat(stream=True, stop="deed s"))
        assert (content_of(chunks, "reasoning_content"), content_of(chunks)) == ("Hmm.", "Yés\u2028 in")
        assert "".join(chunk.model_dump_json() for chunk in chunks).count("Hmm.") == 1
        choice = server.complete(stop=["never", "deed s"], logprobs=0).choices[0]
        assert (choice.text, choice.finish_reason) == ("<think>Hmm.</think>Yés\u2028 in", "stop")
        assert choice.logprobs.text_offset == [0, 7, 11, 19, 23, 30]


def test_reasoning_that_was_never_opened(tmp_path):
    with serving(write_scripted_model(tmp_path, ["Hmm", " well.", "</think>", "Yes."])) as server:
        message = server.chat().choices[0].message
        assert (message.reasoning_content, message.content) == ("Hmm well.", "Yes.")


def test_conversations_keep_their_prefixes(server):
    chats = [said(f"{name} asks a question of some length") for name in "ABC"]
    first = [server.chat(chat, max_tokens=2, **UNSEEDED).usage for chat in chats]
    for chat, before in zip(chats, first, strict=True):
        later = [*chat, {"role": "assistant", "content": "Yes"}, *said("Why?")]
        usage = server.chat(later, max_tokens=2, **UNSEEDED).usage
        assert before.prompt_tokens_details.cached_tokens < 9
        assert before.prompt_tokens <= usage.prompt_tokens_details.cached_tokens < usage.prompt_tokens


def test_models_health_and_metrics(server, monkeypatch):
    monkeypatch.setattr("mlxmoe.server.metrics.SAMPLE_SECONDS", 0)
    (listed,) = server.client.models.list()
    assert (listed.id, listed.max_model_len, server.client.models.retrieve("any/name")) == ("tiny", 2048, listed)
    assert server.http.get("/health").json() == {"status": "ok"}
    server.until_busy_with(0)
    before, usage = server.metrics(), server.chat(max_tokens=5).usage
    server.until_busy_with(0)
    grown = {name: value - before.get(name, 0) for name, value in server.metrics().items()}
    assert (grown["requests_total200"], grown["first_token_seconds_count"]) == (1, 1)
    assert (grown["prompt_tokens_total"], grown["generated_tokens_total"]) == (
        usage.prompt_tokens,
        usage.completion_tokens,
    )
    assert grown["cached_tokens_total"] == usage.prompt_tokens_details.cached_tokens
    assert server.metrics()["expert_hits_total"] == server.model.stats().expert_hits > 0
    assert server.metrics()["expert_resident_hits_total"] == server.model.stats().resident_hits > 0


def test_other_servers_spellings(server):
    expected = mlxmoe.generate(server.model, "Hi", max_tokens=20, repetition_penalty=0.2)
    assert expected != mlxmoe.generate(server.model, "Hi", max_tokens=20)
    for sent in (
        {"n_predict": 20, "repeat_penalty": 0.2, "typical_p": 1.0, "timings_per_token": True, "verbosity": "low"},
        {"options": {"num_predict": 20, "repeat_penalty": 0.2, "temperature": 2, "num_ctx": 9}},
    ):
        assert server.chat(extra_body=sent).choices[0].message.content == expected
    assert server.complete([9] * 2020, max_tokens=-1, logit_bias={"9": 100}).usage.completion_tokens == 28


def test_an_unknown_parameter_is_ignored_with_one_warning(server, caplog, monkeypatch):
    monkeypatch.setattr(log, "propagate", True)
    expected = mlxmoe.generate(server.model, "Hi", max_tokens=5)
    for _ in range(2):
        reply = server.chat(max_tokens=5, user="me", extra_body={"prompt_format": "llama3"})
        assert reply.choices[0].message.content == expected
    assert caplog.messages == ["Ignoring the unknown parameter 'prompt_format'."]


def test_choices_compute_their_prompt_once(server, monkeypatch):
    passes = record_passes(monkeypatch)
    usage = server.complete([12, 13] * 100, n=4, max_tokens=2).usage
    assert (sum(map(sum, prefills(passes))), usage.prompt_tokens, usage.prompt_tokens_details.cached_tokens) == (
        199,
        200,
        0,
    )


def test_replies_and_metrics_say_what_came_from_disk(olmoe):
    text = "a long document " * 100
    with serving(olmoe, disk_cache="1GB") as server:
        assert server.chat(text, max_tokens=1).usage.prompt_tokens_details.disk_cached_tokens == 0
        assert server.metrics()["prefix_bytes"] > 0
    with serving(olmoe, disk_cache="1GB") as server:
        first, second = (server.chat(text, max_tokens=1).usage.prompt_tokens_details for _ in range(2))
        assert 0 < first.disk_cached_tokens == first.cached_tokens == server.metrics()["disk_cached_tokens_total"]
        assert second.disk_cached_tokens == 0 < second.cached_tokens
