import threading
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.engine.entries import split_entry
from mlxmoe.engine.runner import Network
from mlxmoe.engine.scheduler import MOST_UNREAD
from tests.support import tiny
from tests.support.families import MAIN, OTHERS
from tests.support.running import BACKENDS, every_backend, refuses, smallest_cache

# Shorter and longer than the tiny sliding windows, and ending at different times.
ENTRIES = [
    {"prompt": tiny.IDS[start : start + length], "max_tokens": count, "min_tokens": count}
    for start, length, count in [(0, 5, 9), (3, 21, 4), (30, 1, 12), (8, 2, 1), (10, 13, 7)]
]


def alone(model, entry):
    return list(mlxmoe.stream_generate(model, **entry))


def together(model, entries):
    outcomes = dict(model._gather([model._request(*split_entry(entry, {})) for entry in entries]))
    return [outcomes[number] for number in range(len(entries))]


def tokens(replies):
    return [[chunk.token for chunk in reply] for reply in replies]


@pytest.fixture
def passes(monkeypatch):
    """Each pass: how many tokens it prefilled, or the lengths of the sequences that it decoded."""
    seen, run, step = [], Network.run, Network.step
    monkeypatch.setattr(Network, "run", lambda self, ids, *more: seen.append(len(ids)) or run(self, ids, *more))
    monkeypatch.setattr(Network, "step", lambda *a: seen.append(list(map(len, a[2]))) or step(*a))
    return seen


def steps(passes):
    return [each for each in passes if isinstance(each, list)]


@pytest.mark.parametrize("family", [name for name in (*MAIN, *OTHERS) if name != "muse_spark"])
def test_each_prompt_gets_the_tokens_that_it_gets_alone(tmp_path, family):
    changes = {"mamba_expand": 1} if family == "granitemoehybrid" else {}  # which only transformers reads
    folder, entries = tiny.write_model(tmp_path, family, **changes), [entry | {"logprobs": 0} for entry in ENTRIES]
    for backend in BACKENDS if family in MAIN else ["mlx"]:
        with mlxmoe.load(folder, backend=backend, dtype="float32", batch_size=3, threads=1) as model:
            batched, expected = together(model, entries), [alone(model, entry) for entry in entries]
        assert tokens(batched) == tokens(expected)
        scores = [[chunk.logprob for reply in replies for chunk in reply] for replies in (batched, expected)]
        np.testing.assert_allclose(*scores, atol=1e-3)


@every_backend
@pytest.mark.parametrize("placement", ["mapped", "smallest"])
def test_each_has_its_own_stops_and_seed(olmoe, backend, placement):
    options = {"cache": smallest_cache(olmoe, backend=backend)} if placement == "smallest" else {}
    with mlxmoe.load(olmoe, backend=backend, dtype="float32", **options) as model:
        plain = alone(model, {"prompt": "Hello", "max_tokens": 9})
        own = [{}, {"stop": [plain[3].token]}, {"stop": plain[5].text or plain[6].text}]
        own += [{"temperature": 1.0, "seed": 1}, {"temperature": 1.0, "seed": 2}, {"system": "Be brief"}]
        expected = [mlxmoe.generate(model, "Hello", max_tokens=9, **each) for each in own]
        reports = []
        entries = [{"prompt": "Hello"} | each for each in own]
        assert mlxmoe.batch_generate(model, entries, max_tokens=9, on_progress=reports.append) == expected
        assert len(set(expected)) >= 5
        assert [(report.done, report.total) for report in reports] == [(n, 6) for n in range(1, 7)]
        prompts = [
            "Hello",
            [{"role": "user", "content": "Hello"}],
            {"messages": [{"role": "user", "content": "Hello"}]},
        ]
        assert mlxmoe.batch_generate(model, prompts, max_tokens=9) == [expected[0]] * 3
        assert mlxmoe.batch_generate(model, []) == []


@every_backend
def test_a_finished_reply_leaves_and_a_waiting_one_joins(olmoe, backend, passes):
    counts = [30, 3, 3, 3]
    with mlxmoe.load(olmoe, backend=backend, batch_size=2) as model:
        replies = together(
            model, [{"prompt": [7 + n, 9], "max_tokens": c, "min_tokens": c} for n, c in enumerate(counts)]
        )
    assert [reply[-1].stats.generated_tokens for reply in replies] == counts
    assert [len(lengths) for lengths in steps(passes)].count(2) == 9
    assert len(steps(passes)) == 30


@every_backend
def test_a_step_reads_each_expert_once(olmoe, backend):
    size = smallest_cache(olmoe, backend=backend)
    with mlxmoe.load(olmoe, backend=backend, cache=size, prefetch=False) as model:
        caches = [model.new_cache() for _ in range(32)]
        for number, cache in enumerate(caches):
            model.prefill([10 + number], cache)
        before = model.stats()
        model._step(range(100, 132), caches)
        after = model.stats()
    assert 8 < after.expert_misses - before.expert_misses <= 16  # of 2 layers of 8, for 128 choices
    assert after.bytes_read - before.bytes_read <= 16 * size


def test_interleaved_streams_share_their_passes(model, passes):
    streams = [mlxmoe.stream_generate(model, [7 + n, 9], max_tokens=20, min_tokens=20) for n in range(3)]
    assert len(list(zip(*streams, strict=True))) == 20
    assert len(steps(passes)) < 30


def test_a_long_prefill_stalls_neither_a_reply_nor_a_short_prompt(model, passes):
    long, short = ({"prompt": ids, "max_tokens": 1} for ids in (tiny.IDS * 30, tiny.IDS[5:]))
    entries = [{"prompt": [7], "max_tokens": 90, "min_tokens": 90}, long, short]
    expected = tokens(alone(model, entry) for entry in entries)
    passes.clear()
    assert tokens(together(model, entries)) == expected
    slices = [place for place, each in enumerate(passes) if each == 128]
    assert len(slices) == 10
    assert min(np.diff(slices)) > 1
    assert passes.index(len(short["prompt"]) - 1) < slices[2]


def test_a_reply_that_nobody_reads_rests_and_makes_way(olmoe):
    entry = {"prompt": [7], "max_tokens": 150, "min_tokens": 150}
    with mlxmoe.load(olmoe, dtype="float32", batch_size=1) as model:
        expected = alone(model, entry)
        unread = mlxmoe.stream_generate(model, **entry)
        first = next(unread)
        assert len(alone(model, entry | {"prompt": [8]})) == 150
        assert model._desk._batch._replies[0].remaining == 150 - 1 - MOST_UNREAD
        assert tokens([[first, *unread]]) == tokens([expected])


@every_backend
def test_the_batch_keeps_within_the_plan(olmoe, backend, passes):
    entries = [{"prompt": tiny.IDS[n:] * 5, "max_tokens": 320, "min_tokens": 320} for n in range(3)]
    entries = [entry | {"temperature": 0.5, "seed": 3} for entry in entries]
    with mlxmoe.load(olmoe, backend=backend, dtype="float32", threads=1) as model:
        expected = tokens(together(model, entries))
        assert max(map(len, steps(passes))) == 3
        passes.clear()
        experts = model._engine.network.experts
        experts.plan = replace(experts.plan, kv_tokens=1400)
        replies = together(model, entries)
    assert tokens(replies) == expected
    assert max(map(len, steps(passes))) == 2
    assert max(chunk.stats.kv_bytes for reply in replies for chunk in reply) <= 1400 * experts.plan.kv_per_token * 1.1
    assert sum(each for each in passes if isinstance(each, int)) > 700  # one gave way, and was computed again


@every_backend
@pytest.mark.parametrize("family", ["olmoe", "qwen3_next"])
def test_several_conversations_keep_their_prefixes(tmp_path, family, backend):
    system = {"role": "system", "content": "A rule that all of them share. " * 6}
    chats = [[system, {"role": "user", "content": f"{name} asks something"}] for name in ("one", "two", "six")]
    later = [[*chat, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "More"}] for chat in chats]
    folder = tiny.write_model(tmp_path, family)
    with mlxmoe.load(folder, backend=backend, dtype="float32") as model:
        expected = [alone(model, {"prompt": chat, "max_tokens": 6}) for chat in later]
    with mlxmoe.load(folder, backend=backend, dtype="float32", conversations=3) as model:
        firsts = [alone(model, {"prompt": chats[0], "max_tokens": 6})]
        firsts += together(model, [{"prompt": chat, "max_tokens": 6} for chat in chats[1:]])
        seconds = [alone(model, {"prompt": chat, "max_tokens": 6}) for chat in later]
        assert len(model._engine.prefixes.caches) == 3
    assert tokens(seconds) == tokens(expected)
    assert (firsts[1][0].stats.cached_tokens > 100) == (family == "olmoe")  # a recurrent state cannot be cut
    for first, second in zip(firsts, seconds, strict=True):
        assert second[0].stats.cached_tokens >= first[0].stats.prompt_tokens - 1


@every_backend
def test_one_replys_failure_or_cancelling_spares_the_others(tmp_path, backend):
    def poisoned(weights):
        weights["model.embed_tokens.weight"][3] = mx.nan
        return weights

    cancel = threading.Event()
    cancel.set()
    with mlxmoe.load(tiny.write_model(tmp_path, relayout=poisoned), backend=backend, dtype="float32") as model:
        good = [entry | {"stop": [3]} for entry in ENTRIES[:2]]
        bad, cancelled, *rest = together(model, [{"prompt": [9, 3]}, {"prompt": [9], "cancel": cancel}, *good])
        assert ("not a number" in str(bad), cancelled) == (True, [])
        assert tokens(rest) == tokens(alone(model, entry) for entry in good)


def test_a_model_that_cannot_share_passes_says_so(tmp_path):
    reports = []
    folder = tiny.write_model(tmp_path, head_dim=32)
    with mlxmoe.load(folder, kv_bits=8, dtype="float32", on_progress=reports.append) as model:
        assert tokens(together(model, ENTRIES)) == tokens(alone(model, entry) for entry in ENTRIES)
    (warning,) = [report.message for report in reports if report.stage == "warning"]
    assert "take turns" in warning
    assert "kv_bits" in warning


def test_bad_entries_are_named_before_any_work(model, passes):
    for bad, message in [([999], "out of range"), ({"seed": 1}, "either"), ({"prompt": "a", "sede": 1}, "seed")]:
        with refuses(rf"prompts\[1\]: .*{message}"):
            mlxmoe.batch_generate(model, ["fine", bad])
    with refuses("must be a list"):
        mlxmoe.batch_generate(model, "Hello")
    assert passes == []


@every_backend
def test_logprobs_and_penalties(olmoe, backend):
    with mlxmoe.load(olmoe, backend=backend, dtype="float32") as model:
        options = {"presence_penalty": 0.7, "frequency_penalty": -1.1, "repetition_penalty": 1.0, "logprobs": 3}
        chunks = alone(model, {"prompt": tiny.IDS, "max_tokens": 30} | options)
        picked = [chunk.token for chunk in chunks]
        logits = np.array(model.forward(tiny.IDS + picked, model.new_cache()))[len(tiny.IDS) - 1 :]
        assert alone(model, {"prompt": tiny.IDS, "max_tokens": 1})[0].logprob is None
        (penalized,) = alone(model, {"prompt": tiny.IDS, "max_tokens": 1, "logprobs": 3, "repetition_penalty": 9.0})
    assert len(set(picked)) < len(picked)
    np.testing.assert_allclose(penalized.top_logprobs, chunks[0].top_logprobs, atol=1e-4)
    for place, chunk in enumerate(chunks):
        counts, row = np.bincount(picked[:place], minlength=320), logits[place]
        assert chunk.token == (row + 1.1 * counts - 0.7 * (counts > 0)).argmax()
        logprobs, best = row - np.log(np.exp(row).sum()), np.argsort(-row)[:3]
        assert chunk.logprob == pytest.approx(logprobs[chunk.token], abs=1e-4)
        np.testing.assert_allclose(chunk.top_logprobs, np.stack([best, logprobs[best]], 1), atol=1e-4)
