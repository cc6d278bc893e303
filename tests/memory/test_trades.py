"""The experts give their memory to a long context, and take it back."""

import json
import subprocess
import sys

import numpy as np
import pytest

import mlxmoe
from mlxmoe import machine
from mlxmoe.memory import budget
from tests.support import tiny
from tests.support.macos import CRITICAL
from tests.support.prefixes import answer, assert_as_computed, limit_caches, text
from tests.support.running import every_backend, needs_native, refuses, smallest_cache, until


@pytest.fixture(scope="module")
def many_experts(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("many"), num_experts=32, intermediate_size=512)


def in_memory(stats):
    return np.array([[cell != "." for cell in layer] for layer in stats.expert_map])


@every_backend
def test_a_mapped_model_streams_for_a_long_conversation_and_is_mapped_again(many_experts, backend):
    options = dict(backend=backend, dtype="float32")
    with mlxmoe.load(many_experts, **options) as model, mlxmoe.load(many_experts, **options) as reference:
        limit_caches(model, 280, may_trade=True)
        long, placements = text(0, 310), []
        for turn in (long[:20], long[:290], text(2, 9), long, text(3, 9), text(4, 9)):
            assert_as_computed(reference, turn, result := answer(model, turn))
            placements.append((result[2].placement, result[2].cached_tokens))
        # One short request does not cost the long conversation its prefix.
        assert [each for each, _ in placements] == ["mapped", *["streamed"] * 4, "mapped"]
        assert placements[3][1] == 290


@every_backend
def test_a_trade_in_mid_reply_changes_no_token(many_experts, backend):
    with mlxmoe.load(many_experts, backend=backend, dtype="float32") as model:
        expected = answer(model, text(0, 250), 20)[0]
        limit_caches(model, 260, may_trade=True)
        chunks = list(mlxmoe.stream_generate(model, text(0, 250), max_tokens=20, min_tokens=20))
    assert [chunk.token for chunk in chunks] == expected
    assert (chunks[0].stats.placement, chunks[-1].stats.placement) == ("mapped", "streamed")


@every_backend
@pytest.mark.parametrize("direct_io", [False, True])
def test_a_pool_keeps_its_hottest_experts_without_reading_them_again(many_experts, backend, direct_io):
    options = dict(backend=backend, dtype="float32", experts="streamed", prefetch=False, direct_io=direct_io)
    with mlxmoe.load(many_experts, **options) as model:
        limit_caches(model, 300, may_trade=True)
        expected, experts = tiny.logits_of(model), model._runner.model.manager
        before, rates = model.stats(), experts._usage.rates[..., -1].copy()
        model._thread.call(experts.memory.rebalance, experts.plan.kv_bytes + before.expert_bytes // 2)
        after = model.stats()
        kept, lost = in_memory(after), in_memory(before) & ~in_memory(after)
        assert after.bytes_read == before.bytes_read
        assert 0.3 < kept.sum() / 64 <= after.expert_bytes / before.expert_bytes < 0.6
        assert rates[kept].min() >= rates[lost].max()
        tiny.assert_same(tiny.logits_of(model), expected)
        until(lambda: model.stats().expert_bytes == before.expert_bytes)  # when idle, as no cache is open
        tiny.assert_same(tiny.logits_of(model), expected)


def test_a_prefix_that_is_on_disk_gives_the_memory_back_when_idle(many_experts, monkeypatch):
    monkeypatch.setattr(budget, "IDLE_SHRINK_SECONDS", 0)
    with mlxmoe.load(many_experts, disk_cache="1GB") as model:
        limit_caches(model, 100, may_trade=True)
        assert answer(model, text(0, 600), 1)[2].placement == "streamed"
        until(lambda: model.stats().placement == "mapped")
        stats = answer(model, text(0, 600), 1)[2]
        assert stats.cached_tokens == 599
        assert stats.disk_cached_tokens > 300


def test_a_context_error_names_what_would_help(olmoe):
    with mlxmoe.load(olmoe, context=20) as model, refuses("raise the context option"):
        model.prefill(tiny.IDS, model.new_cache())
    with mlxmoe.load(olmoe, cache=2 * smallest_cache(olmoe), memory=machine.memory_in_use()[0] + 10**9) as model:
        limit_caches(model, 20)
        with refuses("raise the memory option, or give the experts less with the cache option, or .* kv_bits"):
            model.prefill(tiny.IDS, model.new_cache())


def test_prefixes_go_when_the_system_is_short_of_memory(mac, olmoe):
    with mlxmoe.load(olmoe) as model:
        before = answer(model, text(0, 600), 1)[2].prefix_bytes
        mac.pressure = CRITICAL
        until(lambda: model.stats().prefix_bytes <= before / 2)


def test_a_second_model_counts_what_the_first_has_been_promised(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, max_position_embeddings=10**8)
    monkeypatch.setattr(machine, "memory_in_use", lambda: (0, 0))
    monkeypatch.setattr("mlxmoe.memory.promises._promises", {})
    with mlxmoe.load(folder, memory="300MB") as first:
        alone = first.stats().context_limit
        with mlxmoe.load(folder, memory="300MB") as second:
            until(lambda: first.stats().context_limit < alone * 0.6)
            plans = [each._runner.plan for each in (first, second)]
            assert sum(plan.fixed_bytes + plan.kv_bytes for plan in plans) <= 300e6
        until(lambda: first.stats().context_limit == alone)


GROWING = """
import json, sys, mlxmoe
from mlxmoe import machine
folder, backend = sys.argv[1:]
needs = mlxmoe.describe(folder, backend=backend, dtype="float32")
memory = int((machine.memory_in_use()[0] + needs.expert_bytes + 90e6) / 0.95)
with mlxmoe.load(folder, backend=backend, dtype="float32", memory=memory, disk_cache="1GB") as model:
    sizes = []
    for start, length in ((0, 300), (0, 1500), (1, 1400), (0, 1900), (2, 20)):
        prompt = [6 + (start + n * n) % 300 for n in range(length)]
        *_, last = mlxmoe.stream_generate(model, prompt, max_tokens=2)
        sizes.append((last.stats.expert_bytes, last.stats.cached_tokens))
print(json.dumps([memory, machine.memory_in_use()[1], sizes]))
"""


@needs_native
@pytest.mark.toolchain
def test_the_process_stays_within_memory_through_trades(tmp_path):
    sizes = dict(num_experts=32, intermediate_size=512, num_hidden_layers=16, head_dim=64, num_attention_heads=8)
    folder = tiny.write_model(
        tmp_path / "model", "qwen3_moe", moe_intermediate_size=512, num_key_value_heads=8, **sizes
    )
    printed = subprocess.run([sys.executable, "-c", GROWING, folder, "native"], capture_output=True, text=True)
    assert printed.returncode == 0, printed.stderr
    memory, peak, turns = json.loads(printed.stdout)
    (rest, _), (traded, _), _, (_, reused), (back, _) = turns
    assert peak <= memory
    assert traded < rest == back
    assert reused >= 1499
