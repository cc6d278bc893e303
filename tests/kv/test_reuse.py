"""What is reused, and that reuse never changes an answer."""

import json
import os
import random
import threading
from pathlib import Path

import numpy as np
import pytest

import mlxmoe
from mlxmoe.tokens import common_length
from tests.support import tiny
from tests.support.families import MAIN, OTHERS
from tests.support.passes import prefills, record_passes
from tests.support.prefixes import UNSEEDED, answer, assert_as_computed, kept_prefixes, limit_caches, text
from tests.support.running import BACKENDS, every_backend, smallest_cache

QUICK = BACKENDS[-1]
# Plain, sliding, recurrent, quantized, listed and unfamiliar caches.
KINDS = {
    "plain": ("olmoe", {}),
    "sliding": ("gpt_oss", {}),
    "recurrent": ("qwen3_next", {}),
    "quantized": ("qwen3_moe", {"kv_bits": 8}),
    "listed": ("deepseek_v32", {}),
    "chunked": ("llama4", {}),
}


@pytest.fixture
def short_intervals(monkeypatch):
    """So that short prompts have many snapshots."""
    for module in ("snapshots", "manager"):
        monkeypatch.setattr(f"mlxmoe.kv.{module}.INTERVAL", 16)


@pytest.mark.parametrize("family", [name for name in (*MAIN, *OTHERS) if name != "muse_spark"])  # no tiny tokenizer
def test_every_family_resumes_within_a_prompt_and_after_a_restart(tmp_path, family, short_intervals):
    folder, prompt = tiny.write_model(tmp_path / "model", family), text(0, 70)
    edited, options = [*prompt[:40], 7, 8, 9], dict(backend="mlx", dtype="float32", disk_cache="1GB")
    with mlxmoe.load(folder, **options) as model:
        first = answer(model, prompt, 2)
        result = answer(model, edited, 2)
        assert result[2].cached_tokens >= (32 if model._runner.kv._has_small_snapshots else 0)
    with mlxmoe.load(folder, **options) as model:
        again = answer(model, prompt, 2)
    assert again[2].disk_cached_tokens == 69
    logits = tiny.reference_logits(folder, edited)[-1]
    assert result[1][0] == pytest.approx(logits[result[0][0]] - np.logaddexp.reduce(logits), abs=2e-4)
    assert (again[0], again[1]) == (first[0], pytest.approx(first[1], abs=2e-4))


@every_backend
@pytest.mark.parametrize("kind", KINDS)
def test_random_histories_give_the_answers_of_fresh_computation(tmp_path, kind, backend, monkeypatch, short_intervals):
    for module in ("keys", "reuse"):
        monkeypatch.setattr(f"mlxmoe.kv.{module}.BLOCK", 32)
    monkeypatch.setattr("mlxmoe.memory.footprint.GROWTH_STEP", 8)
    (family, own), seed = KINDS[kind], int(os.environ.get("SEED", 0))
    rng, prompts, seen = random.Random(f"{kind} {backend} {seed}"), [text(0, 70)], set()
    folder = tiny.write_model(tmp_path / "model", family, **{"head_dim": 32} if own else {})
    options = dict(backend=backend, dtype="float32", threads=1, **own)
    with mlxmoe.load(folder, **options) as reference:
        for placement in ("auto", "streamed"):  # and so a restart
            with mlxmoe.load(folder, experts=placement, disk_cache="1GB", **options) as model:
                limit_caches(model, 120, may_trade=True)
                for _ in range(6):
                    old = rng.choice(prompts)
                    kept = rng.choice([len(old), rng.randrange(len(old))])
                    prompt = (old[:kept] + text(rng.randrange(999), rng.randrange(1, 50)))[
                        : model.stats().context_limit - 4
                    ]
                    if rng.random() < 0.3:
                        cancel = threading.Event()
                        stop = dict(cancel=cancel, on_progress=lambda done, event=cancel: done.done and event.set())
                        mlxmoe.generate(model, prompt, max_tokens=3, **stop, **UNSEEDED)
                    result = answer(model, prompt, 3)
                    assert_as_computed(reference, prompt, result)
                    prompts.append(prompt + result[0])
                    seen |= {"reuse"} if result[2].cached_tokens else set()
    assert seen == {"reuse"}


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4_text", "gpt_oss", "nemotron_h"])
def test_snapshots_cost_no_passes(tmp_path, family, monkeypatch):
    folder, prompt = tiny.write_model(tmp_path, family), text(1, 513)
    with mlxmoe.load(folder, backend=QUICK, cache=2 * smallest_cache(folder)) as model:
        passes = record_passes(monkeypatch)
        answer(model, prompt, 1)
        assert prefills(passes) == [[512]]
        assert answer(model, [*prompt[:300], 7], 1)[2].cached_tokens == 256
        assert answer(model, [*prompt[:300], 8], 1)[2].cached_tokens == 300  # where the last one parted


@pytest.mark.llama_cpp
@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("qwen3_5_moe", "Qwen3.5-4B"),
        ("gemma4_text", "google-gemma-4-31B-it"),
        ("gpt_oss", "openai-gpt-oss-120b"),
        ("nemotron_h", "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16"),
    ],
)
def test_an_agents_turns_compute_little_again_with_real_templates(tmp_path, family, template):
    folder = tiny.write_model(tmp_path, family)
    config = folder / "config.json"
    config.write_text(config.read_text().replace('embeddings": 2048', 'embeddings": 8192'))
    tiny.write_tokenizer(folder, Path(os.environ["LLAMA_CPP"], "models/templates", f"{template}.jinja").read_text())
    path = {"type": "object", "properties": {"path": {"type": "string", "description": "Its path"}}}
    tools = [{"type": "function", "function": {"name": "read", "description": "Reads a file", "parameters": path}}]
    system, question = {"role": "system", "content": "Keep to the rules. " * 30}, "Please mend the build. " * 30
    turns = [[system, {"role": "user", "content": question}]]
    for number in map(str, range(3)):
        function = {"name": "read", "arguments": json.dumps({"path": number})}
        calls = [{"id": number, "type": "function", "function": function}]
        call = {"role": "assistant", "content": "", "reasoning_content": "Let me see. " * 9, "tool_calls": calls}
        turns.append([*turns[-1], call, {"role": "tool", "tool_call_id": number, "content": f"line {number}\n" * 50}])
    turns.append([*turns[-1], {"role": "assistant", "content": "Done."}, {"role": "user", "content": "Thanks."}])
    turns.append([system, {"role": "user", "content": question[:500] + "Or not."}, *turns[-1][2:4]])
    turns.append([system, {"role": "user", "content": "Something else."}])
    with mlxmoe.load(folder, backend=QUICK) as model:
        for messages in turns:
            earlier = kept_prefixes(model)
            stats = answer(model, messages, 2, tools=tools)[2]
            prompt = kept_prefixes(model)[-1][: stats.prompt_tokens]
            shared = max((common_length(prompt, other) for other in earlier), default=0)
            assert shared - stats.cached_tokens <= 256
            assert shared > 400 or not earlier


@pytest.mark.parametrize("family", ["olmoe", "qwen3_next"])
def test_prompts_that_arrive_together_compute_what_they_share_once(tmp_path, family, monkeypatch):
    shared = text(2, 200)
    prompts = [shared, shared, [*shared[:150], 7, 8], [*shared, 9, 10]]
    with mlxmoe.load(tiny.write_model(tmp_path, family), backend=QUICK, dtype="float32") as model:
        passes = record_passes(monkeypatch)
        replies = mlxmoe.batch_generate(
            model, prompts, max_tokens=3, min_tokens=3, logprobs=0, details=True, **UNSEEDED
        )
        assert sum(map(sum, prefills(passes))) < 210
        for prompt, reply in zip(prompts, replies, strict=True):
            assert_as_computed(model, prompt, (reply.tokens, reply.logprobs))


def test_common_beginnings_are_kept_once(model):
    shared = text(3, 512)
    for ending in range(6, 12):
        answer(model, [*shared, ending], 2)
    stats = model.stats()
    assert len(kept_prefixes(model)) == 6
    kept = sum(entry.blob.nbytes for entry in model._runner.kv.prefixes.memory.entries.values())
    assert kept < 540 * model._runner.plan.needs.kv_per_token
    assert kept < stats.prefix_bytes == stats.kv_bytes


def test_small_requests_do_not_evict_a_long_document(model):
    limit_caches(model, 700)
    answer(model, document := text(4, 500), 1)
    for seed in range(40):
        answer(model, text(100 + seed, 16), 1)
        assert model.stats().kv_bytes <= model._runner.plan.kv_bytes
    assert len(kept_prefixes(model)) < 30
    assert answer(model, document, 1)[2].cached_tokens == 499


def test_an_old_document_gives_way_in_the_end(model):
    limit_caches(model, 900)
    for seed in range(6):
        answer(model, text(seed, 300), 1)
    assert [answer(model, text(seed, 300), 1)[2].cached_tokens for seed in (5, 0)] == [299, 0]


def test_conversations_is_an_upper_bound(olmoe):
    with mlxmoe.load(olmoe, conversations=2) as model:
        for seed in (0, 1, 0, 2):
            answer(model, text(seed, 300), 1)
        assert [tokens[:300] for tokens in kept_prefixes(model)] == [text(0, 300), text(2, 300)]


def test_snapshots_are_thinned_before_a_conversation_is_lost(tmp_path, short_intervals):
    with mlxmoe.load(tiny.write_model(tmp_path, "qwen3_next"), backend=QUICK, dtype="float32") as model:
        needs, prompt = model._runner.plan.needs, text(5, 300)
        limit_caches(model, 600 + 6 * needs.snapshot_bytes // needs.per_token)
        answer(model, prompt, 1)
        assert 3 < sum(key.is_snapshot for key in model._runner.kv.prefixes.memory.entries) < 300 // 16
        assert answer(model, [*prompt, 7], 1)[2].cached_tokens == 300
        assert answer(model, [*prompt[:200], 7], 1)[2].cached_tokens > 100
