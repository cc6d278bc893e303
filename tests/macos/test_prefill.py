"""Prefill on the stand-in Mac: how long its chunks are, and that the plan holds what they take."""

import gc
import random
from dataclasses import replace

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.kernels import mlx_backend
from mlxmoe.memory import chunks
from mlxmoe.memory.chunks import CHUNK
from mlxmoe.memory.footprint import Footprint
from mlxmoe.memory.plan import Memory, make_plan
from mlxmoe.options import LoadOptions
from tests.support import tiny
from tests.support.device import watching
from tests.support.families import EXPERTS, VOCABULARY
from tests.support.macos import GB
from tests.support.prefixes import UNSEEDED
from tests.support.running import smallest_cache

LONG = np.random.default_rng(1).integers(6, VOCABULARY, 1400).tolist()
NEEDS = Footprint(
    2 * GB, 100 * GB, 10**7, GB // 2, 10**5, 262144, working_per_token=10**6, longest_chunk=4096, on_gpu=True
)


def after_prefill(model, ids=LONG):
    cache = model.new_cache()
    model.prefill(ids[:-2], cache)
    return np.concatenate([np.array(model.forward([token], cache)) for token in ids[-2:]])


@pytest.mark.parametrize("family", ["olmoe", "qwen3_next", "gpt_oss", "nemotron_h"])
def test_a_streamed_prompt_reads_each_expert_once_with_any_kind_of_cache(mac, tmp_path, family):
    folder = tiny.write_model(tmp_path, family)
    with mlxmoe.load(folder, cache=2 * smallest_cache(folder), prefetch=False) as model:
        logits, stats = after_prefill(model), model.stats()
    tiny.assert_close(logits, tiny.reference_logits(folder, LONG)[-2:])
    assert stats.expert_misses <= len(stats.expert_map) * (EXPERTS + 2 * 2)


def test_a_sliding_window_keeps_no_more_of_a_long_chunk_than_it_needs(mac, tmp_path):
    folder = tiny.write_model(
        tmp_path, "gpt_oss", layer_types=["sliding_attention"] * 3 + ["full_attention"], num_hidden_layers=4
    )
    with mlxmoe.load(folder) as model:
        cache = model.new_cache()
        model.prefill(LONG, cache)
        assert model.stats().kv_bytes < 1.2 * len(LONG) * mlxmoe.describe(folder).kv_bytes_per_token


def test_too_many_rows_for_the_sorted_kernel_are_multiplied_in_parts(mac, tmp_path, monkeypatch):
    folder, rows, gather = tiny.write_model(tmp_path, settings=tiny.mixed_widths), [], mx.gather_qmm
    expected = tiny.reference_logits(folder, LONG[:300])
    monkeypatch.setattr(mlx_backend, "MOST_SORTED_ROWS", 200)
    monkeypatch.setattr(mx, "gather_qmm", lambda *given, **more: rows.append(given[5].size) or gather(*given, **more))
    for experts in ("mapped", "streamed"):
        with mlxmoe.load(folder, experts=experts) as model:
            tiny.assert_close(tiny.logits_of(model, LONG[:300]), expected)
    assert 100 < max(rows) <= 200


def test_a_mapped_prefill_has_two_layers_under_way(mac, tmp_path):
    with mlxmoe.load(tiny.write_model(tmp_path, num_hidden_layers=6)) as model, watching() as device:
        model.prefill(LONG[:100], model.new_cache())
    assert max(graph["GatherMM"] for graph in device.graphs) == 2  # one layer's
    assert device.waits[:4] == [1] * 4


def test_the_pool_pays_for_longer_chunks_and_gets_its_memory_back(mac, tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, num_experts=32)
    one, sizes = smallest_cache(folder), []
    monkeypatch.setattr(chunks, "next_chunk", lambda plan, *_: 1024 if plan.lent_bytes else 128)
    with mlxmoe.load(folder, cache=8 * one, prefetch=False) as model:
        options = {"max_tokens": 3, "on_progress": lambda _: sizes.append(model.stats().expert_bytes)}
        *_, last = mlxmoe.stream_generate(model, LONG, **options)
        assert (min(sizes), last.stats.expert_bytes) == (4 * one, 8 * one)
        assert last.stats.expert_misses <= 2 * (2 * 32 + 3 * 2)
        tiny.assert_close(after_prefill(model), tiny.reference_logits(folder, LONG)[-2:])


def test_a_model_of_only_sliding_windows_keeps_its_prefix(mac, tmp_path):
    """Its cache does not grow, though its scores are counted for each token."""
    sizes = dict(layer_types=["sliding_attention"] * 2, sliding_window=1024, max_position_embeddings=10**6)
    folder = tiny.write_model(tmp_path, "gemma4_text", **sizes)
    mac.vm_stat = mac.pages() | {"free": 0, "purgeable": 0, "file-backed": 6000}
    with mlxmoe.load(folder) as model:
        mlxmoe.batch_generate(model, [LONG[:300], LONG[:300]], max_tokens=8, min_tokens=8, **UNSEEDED)
        *_, last = mlxmoe.stream_generate(model, LONG[:301], max_tokens=1, **UNSEEDED)
        cache = model.new_cache()
        model.prefill(LONG[:300], cache)
        assert cache.nbytes < 500 * model._runner.plan.needs.window_per_token
    assert last.stats.cached_tokens >= 299


def test_pieces_shrink_with_depth_and_never_cross_a_block():
    needs = replace(NEEDS, score_bytes=128, piece_scores=GB // 2)
    position, sizes = 0, []
    while position < 50_000:
        sizes.append(needs.piece_size(position))
        assert position % sizes[-1] == 0
        position += sizes[-1]
        assert 128 * sizes[-1] * position <= needs.piece_scores + needs.attention_bytes(512, position, in_pieces=True)
    assert list(dict.fromkeys(sizes)) == [256, 128, 64]
    assert NEEDS.piece_size(200_000) == 256


@pytest.mark.parametrize("family", ["olmoe", "llama"])
def test_two_pieces_are_under_way_at_once(mac, tmp_path, monkeypatch, family):
    """Each holds its own scores, and its own copy of a layer's keys."""
    monkeypatch.setattr("mlxmoe.loader.footprint.can_slice_all", lambda *_: False)  # so that the pieces are short
    with mlxmoe.load(tiny.write_model(tmp_path, family)) as model, watching() as device:
        mlxmoe.generate(model, LONG[:385], max_tokens=1)
    prefill = device.graphs[:12]  # six pieces in two layers
    assert max(graph["Softmax"] for graph in prefill) <= 1 + 6 * (family == "olmoe")  # attention, and the routers
    assert max(device.unfinished[:12]) == 1


def test_a_loan_is_made_only_where_it_saves_reads():
    plan = make_plan(NEEDS, LoadOptions(memory="20GB"), Memory(64 * GB))
    assert chunks.with_loan(plan, 0, 0, chunks.next_chunk(plan, 0, 0)) is plan
    lent = chunks.with_loan(plan, 0, 0, 32768)
    assert chunks.next_chunk(plan, 0, 0) < 4096 < chunks.next_chunk(lent, 0, 0) == 8192
    assert (lent.fixed_bytes, lent.without_loan()) == (plan.fixed_bytes, plan)


def test_pressure_during_a_loan_never_enlarges_the_pool():
    plan = make_plan(NEEDS, LoadOptions(cache="8GB", memory="14GB"), Memory(64 * GB))
    shrunk = chunks.with_loan(plan, 0, 0, 32768).resized(6 * GB)
    assert (shrunk.expert_bytes, shrunk.without_loan()) == (3 * GB, plan.resized(6 * GB))


def test_a_chunk_always_fits_in_the_plan():
    rng, sizes = random.Random(0), set()
    for _ in range(300):
        needs = replace(NEEDS, experts=rng.choice([5, 100]) * GB, score_bytes=rng.choice([0, 128, 1024]))
        available = rng.randrange(8 * GB, 64 * GB)
        plan = make_plan(needs, LoadOptions(), Memory(available))
        position = rng.randrange(plan.context - CHUNK)
        held = rng.randrange(position, plan.kv_tokens - CHUNK + 1)
        plan = chunks.with_loan(
            plan.rebalanced((held + CHUNK) * needs.per_token),
            position,
            held * needs.kv_per_token,
            plan.context - position,
        )
        sizes.add(chunk := chunks.next_chunk(plan, position, held * needs.kv_per_token))
        fixed = needs.shared + plan.expert_bytes + needs.working + max(0, chunk - CHUNK) * needs.working_per_token
        in_pieces = chunks.needs_pieces(plan, chunk, position + chunk, (held + chunk) * needs.kv_per_token)
        scores = needs.score_bytes * (64 if in_pieces else chunk) * (position + chunk)
        assert fixed + scores + (held + chunk) * needs.kv_per_token <= 0.9 * available
    assert {512, 2048, 8192} <= sizes
    assert min(sizes) == 512


@pytest.mark.parametrize(
    ("family", "changes", "holds_scores"),
    [
        ("qwen3_moe", dict(head_dim=128), False),
        ("gpt_oss", dict(head_dim=64), False),
        ("qwen3_next", dict(head_dim=256), "sliced"),
        ("gemma4_text", dict(head_dim=128, global_head_dim=512), "sliced"),
        ("deepseek_v3", {}, "own"),
        ("llama", dict(model_type="gemma2", head_dim=64), "own"),  # which attends by hand
    ],
)
def test_scores_are_counted_where_metal_does_not_fuse_attention(mac, tmp_path, family, changes, holds_scores):
    with mlxmoe.load(tiny.write_model(tmp_path, family, **changes)) as model:
        needs = model._runner.plan.needs
    assert (needs.score_bytes > 0, needs.slice_scores > 0) == (holds_scores == "own", holds_scores == "sliced")


@pytest.mark.parametrize(
    ("family", "in_pieces"),
    [("olmoe", False), ("gpt_oss", False), ("deepseek_v3", False), ("deepseek_v3", True), ("llama", True)],
)
def test_the_plan_holds_a_prefills_scores(mac, tmp_path, family, in_pieces):
    """A CPU fuses no attention, so its peak is that of a head size that Metal does not fuse."""
    heads = dict(num_attention_heads=16, num_key_value_heads=16 if family == "deepseek_v3" else 2)
    folder = tiny.write_model(
        tmp_path, family, **heads, **(dict(qk_nope_head_dim=16, v_head_dim=16) if family == "deepseek_v3" else {})
    )
    mac.vm_stat = mac.pages() | {"free": 0, "purgeable": 0, "file-backed": 6000}  # 98 MB; whole, the scores take 125
    gc.collect()
    before = mx.get_active_memory()
    with mlxmoe.load(folder) as model:
        mx.reset_peak_memory()
        if in_pieces:
            mlxmoe.generate(model, LONG, max_tokens=1)
        else:
            model.prefill(LONG, model.new_cache())
        assert 10**7 < mx.get_peak_memory() - before + model._runner.plan.needs.freed_buffers < 0.9 * 98e6
