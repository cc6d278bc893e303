"""Text is read beside the engine: a reader's error is its reply's alone, and its stop is exact."""

import pytest

import mlxmoe
from mlxmoe.api import client_of, prepare
from mlxmoe.generation.reply import Reply
from mlxmoe.text.output import OutputProcessor
from tests.support import tiny
from tests.support.passes import record_passes, steps
from tests.support.prefixes import UNSEEDED, forget_all, kept_prefixes
from tests.support.running import every_backend

LENGTH = {"max_tokens": 12, "min_tokens": 12}


@every_backend
@pytest.mark.parametrize("failing", ["text", "report"])
def test_an_error_in_one_replys_reader_ends_only_that_reply(olmoe, monkeypatch, backend, failing):
    prompts = [tiny.IDS[:5], tiny.IDS[6:13], tiny.IDS[20:29]]
    chunk = OutputProcessor.chunk
    report = Reply.report_prefill

    def failing_chunk(output, token, reason, stats):
        if (stats.prompt_tokens, stats.generated_tokens) == (7, 4):
            raise RecursionError
        return chunk(output, token, reason, stats)

    def failing_report(reply, done, total):
        if total == 7:
            raise RecursionError
        report(reply, done, total)

    with mlxmoe.load(olmoe, backend=backend, dtype="float32") as model:
        expected = mlxmoe.batch_generate(model, prompts, **LENGTH)
        forget_all(model)
        if failing == "text":
            monkeypatch.setattr(OutputProcessor, "chunk", failing_chunk)
        else:
            monkeypatch.setattr(Reply, "report_prefill", failing_report)
        outcomes = dict(client_of(model).gather(enumerate(prepare(model, each, **LENGTH) for each in prompts)))
        kept = kept_prefixes(model)
    assert isinstance(outcomes[1], RecursionError)
    assert [outcomes[0].text, outcomes[2].text] == [expected[0], expected[2]]
    assert all(any(prefix[:4] == prompt[:4] for prefix in map(list, kept)) for prompt in prompts[::2])


@every_backend
def test_a_stop_string_ends_the_work_at_its_token_and_a_recurrent_state_is_kept(tmp_path, monkeypatch, backend):
    passes = record_passes(monkeypatch)
    options = {"regex": "[0-9]{9}x[0-9]{50}", "speculate": False} | UNSEEDED
    with mlxmoe.load(tiny.write_model(tmp_path, "qwen3_next"), backend=backend, dtype="float32") as model:
        (reply,) = mlxmoe.batch_generate(model, [tiny.IDS], stop="x", details=True, **options)
        assert len(reply.tokens) == reply.stats.generated_tokens == 10
        assert len(steps(passes)) <= 11  # a GPU has the next step queued
        (after,) = mlxmoe.batch_generate(model, [[*tiny.IDS, *reply.tokens, 7]], max_tokens=1, details=True, **UNSEEDED)
    assert after.stats.cached_tokens >= len(tiny.IDS) + 9
