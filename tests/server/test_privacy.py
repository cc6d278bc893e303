"""What one caller can learn of another's prompt, or of a chat, from the server's figures."""

import pytest

import mlxmoe
from mlxmoe.server import metrics
from tests.support import tiny
from tests.support.prefixes import UNSEEDED
from tests.support.serving import CHAT, MESSAGES, RESPONSES, TEXT, said, serving, serving_apart

RULES = "Keep it short. " * 6
USER, END = tiny.SPECIAL.index("<|user|>"), tiny.SPECIAL.index("<|end|>")


def usage_of(server, path, text):
    messages = [{"role": "system", "content": RULES}, *said(text)]
    body = {
        CHAT: {"messages": messages, "max_tokens": 1},
        RESPONSES: {"input": messages, "max_output_tokens": 1},
        MESSAGES: {"system": RULES, "messages": said(text), "max_tokens": 1},
        TEXT: {"prompt": f"<|system|>{RULES}<|end|><|user|>{text}<|end|><|assistant|>", "max_tokens": 1},
    }[path]
    response = server.http.post(path, json={"model": "any"} | body)
    assert response.status_code == 200, response.text
    return response.json()["usage"]


def cached(server, tokens):
    return server.complete(tokens, max_tokens=1, **UNSEEDED).usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, TEXT])
def test_a_right_guess_has_the_usage_of_a_wrong_one(olmoe, path):
    with serving(olmoe) as server:
        first = usage_of(server, path, "My PIN is 7391")
        wrong = usage_of(server, path, "My PIN is 1???")
        right = usage_of(server, path, "My PIN is 7???")
        assert server.model.stats().cached_tokens > len(RULES) + len("My PIN is 7")  # the reuse itself is exact
    assert right == wrong != first


def test_padding_the_others_prompt_does_not_help(olmoe):
    with serving(olmoe) as server:
        for padding in (14, 15, 30, 31, 62, 63, 254, 255):  # the secret is on either side of a block's end
            known = [USER, *[6 + padding % 200] * padding]
            cached(server, [*known, 50, 51, END])
            assert [cached(server, [*known, guess, END, 9]) for guess in (49, 50)] == [1, 1]


def test_checkpoints_do_not_show_where_a_guess_parted(tmp_path):
    """The next checkpoint comes a fixed distance after that place, where the guesser may have put markers."""
    known = [USER, *range(10, 60)]
    with serving(tiny.write_model(tmp_path / "model", "gpt_oss")) as server:
        cached(server, [*known, 70, 71, END])
        seen = []
        for guess in (69, 70):
            probe = [*known, guess, *[END] * 300]
            cached(server, [*probe, *[8] * 40])
            seen.append(cached(server, [*probe[:-10], 9, 9]))
    assert seen[0] == seen[1] > 300


def test_metrics_do_not_show_what_one_request_computed(olmoe, monkeypatch):
    def growth(text):
        before = server.metrics()
        usage_of(server, CHAT, text)
        server.until_busy_with(0)
        timings = ("first_token_seconds", "_created")
        after = {name: value for name, value in server.metrics().items() if not any(each in name for each in timings)}
        return {name: value - before[name] for name, value in after.items()}

    with serving(olmoe) as server:
        usage_of(server, CHAT, "My PIN is 7391")
        server.until_busy_with(0)
        assert growth("My PIN is 1???") == growth("My PIN is 7???")
        stale = server.metrics()["prefix_bytes"]
        monkeypatch.setattr(metrics, "SAMPLE_SECONDS", 0)
        assert server.metrics()["prefix_bytes"] == server.model.stats().prefix_bytes > stale


def test_prefixes_on_disk_serve_only_a_server_with_the_same_key(olmoe):
    text = "a long document " * 20

    def from_disk(*flags):
        with serving_apart("--model", olmoe, *flags) as (process, server):
            usage = server.chat(text, max_tokens=1, extra_headers={"x-api-key": "secret"}).usage
            process.terminate()
            process.wait()
        return usage.prompt_tokens_details.disk_cached_tokens

    with mlxmoe.load(olmoe, disk_cache="1GB") as model:
        mlxmoe.generate(model, text, max_tokens=1)
    assert from_disk("--api-key", "secret") == 0
    assert from_disk() == 0
    assert from_disk() > 300
