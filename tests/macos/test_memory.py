"""Memory on the stand-in Mac: what is available, what is wired, and what happens under pressure."""

import json
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import psutil
import pytest
from mlx.utils import tree_flatten

import mlxmoe
from mlxmoe import machine, macos
from mlxmoe.architectures.skeleton import build_skeleton
from mlxmoe.memory import pressure, wired_limit
from mlxmoe.memory.wired_limit import MemoryLimits
from tests.support import tiny
from tests.support.families import EXPERTS, config_of
from tests.support.macos import CRITICAL, GB, GIB, NORMAL, PAGE, WARNING
from tests.support.running import refuses, smallest_cache, until

# A 16 GB Mac's `vm_stat`, as published in HMCL-dev/HMCL#4876.
PUBLISHED = {
    "free": 3857, "active": 446206, "inactive": 443760, "speculative": 1075, "wired down": 181483,
    "purgeable": 17340, "file-backed": 294894, "anonymous": 596147,
}  # fmt: skip


def test_available_memory_is_free_purgeable_and_file_backed_pages(mac):
    mac.vm_stat = PUBLISHED
    assert machine.available_memory(for_gpu=False) == (3857 + 17340 + 294894) * PAGE


def test_a_system_that_will_not_say_is_an_error(mac, monkeypatch):
    monkeypatch.setattr(macos, "_host", lambda: 0)
    with refuses("how much memory is free"):
        machine.available_memory(for_gpu=False)


@pytest.fixture(scope="module")
def qwen3_30b(tmp_path_factory):
    """Qwen3-30B-A3B's shapes at 4 bits, in a file that is all one hole."""
    sizes = dict(
        vocab_size=151936, hidden_size=2048, intermediate_size=6144, moe_intermediate_size=768, num_hidden_layers=48,
        num_attention_heads=32, num_key_value_heads=4, head_dim=128, num_experts=128, num_experts_per_tok=8,
        max_position_embeddings=40960, quantization={"group_size": 64, "bits": 4},
    )  # fmt: skip
    config, folder = config_of("qwen3_moe", **sizes), tmp_path_factory.mktemp("qwen3")
    model = build_skeleton(config)
    model.set_dtype(mx.bfloat16)
    nn.quantize(model, 64, 4)
    header, end = {}, 0
    for name, array in tree_flatten(model.parameters()):
        start, end = end, end + array.nbytes
        kind = "U32" if array.dtype == mx.uint32 else "BF16"
        header[name] = {"dtype": kind, "shape": array.shape, "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text)
    os.truncate(folder / "model.safetensors", 8 + len(text) + end)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("memory", [32 * GIB, 32 * GB, 36 * GIB])
def test_a_17_gb_model_is_mapped_beside_8_gb_of_other_programs(mac, qwen3_30b, memory):
    mac.memory = memory
    found = mlxmoe.describe(qwen3_30b)
    assert psutil.virtual_memory().available < 17.2 * GB + 2 * GB  # too little, had it been believed
    assert (round(found.size_bytes / GB, 1), found.backend, found.placement) == (17.2, "mlx", "mapped")
    assert found.context_limit >= 8192


@pytest.mark.parametrize("memory", ["10GB", "20GB", "21GB"])
def test_a_30b_model_has_a_long_context_in_little_memory(mac, qwen3_30b, memory):
    assert mlxmoe.describe(qwen3_30b, memory=memory).context_limit >= 32768


def test_the_user_may_insist_on_mapping_whatever_fits_the_working_set(mac, qwen3_30b):
    mac.held = 20 * GB
    assert mlxmoe.describe(qwen3_30b).placement == "streamed"
    found = mlxmoe.describe(qwen3_30b, experts="mapped")
    assert (found.placement, found.context_limit) == ("mapped", 8192)
    assert "may be compressed or swapped" in found.plan
    assert "raise it" in mlxmoe.describe(qwen3_30b, experts="mapped", memory="12GB").plan
    mac.memory, mac.held = 24 * GIB, 3 * GB
    assert mlxmoe.describe(qwen3_30b, experts="mapped").placement is None


@pytest.mark.parametrize(("pages", "count"), [(100_000, 0), (100, 1)])
def test_insisting_comes_with_a_warning(mac, olmoe, pages, count):
    mac.vm_stat, reports = mac.pages() | {"free": 0, "purgeable": 0, "file-backed": pages}, []
    with mlxmoe.load(olmoe, experts="mapped", on_progress=reports.append) as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(olmoe))
    assert sum(each.stage == "warning" and "compressed or swapped" in each.message for each in reports) == count


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=1000.0)
    monkeypatch.setattr(pressure, "time", SimpleNamespace(monotonic=lambda: now.seconds))
    return now


def sizes_over(seconds, guard, size, clock):
    sizes = []
    for _ in range(seconds):
        clock.seconds += 1
        sizes.append(size := guard.better_size(size))
    return sizes


def test_each_level_of_pressure_has_its_pace_and_its_floor(mac, clock):
    guard = pressure.Pressure(20 * GB, smallest=10, wanted=1600)
    assert set(sizes_over(60, guard, 1600, clock)) == {1600}
    mac.pressure = WARNING  # though the page counts show plenty
    sizes = sizes_over(60, guard, 1600, clock)
    assert (sizes[:6], sizes[-1]) == ([1200] * 5 + [900], 400)
    mac.pressure = CRITICAL
    assert sizes_over(7, guard, 400, clock) == [200, 100, 50, 25, 12, 10, 10]
    mac.pressure = NORMAL
    assert sizes_over(31, guard, 10, clock)[-2:] == [10, 1600]


def test_growing_back_into_pressure_makes_the_next_wait_longer(mac, clock):
    guard, waits = pressure.Pressure(20 * GB, smallest=10, wanted=1600), []
    for _ in range(3):
        mac.pressure = WARNING
        assert sizes_over(1, guard, 1600, clock) == [1200]
        mac.pressure = NORMAL
        waits.append(next(wait for wait in range(1, 999) if sizes_over(1, guard, 1200, clock) == [1600]))
    assert waits == [31, 61, 121]


def test_an_idle_model_shrinks_on_the_systems_signal(mac, olmoe, monkeypatch):
    monkeypatch.setattr("mlxmoe.engine.thread.IDLE_SECONDS", 0.01)
    reports, one = [], smallest_cache(olmoe)
    with mlxmoe.load(olmoe, cache=8 * one, on_progress=reports.append) as model:
        mac.pressure = CRITICAL
        until(lambda: model.stats().expert_bytes <= 4 * one)
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(olmoe))
    assert any("running short" in report.message for report in reports)


def test_only_what_is_in_use_is_wired(mac, tmp_path, monkeypatch):
    monkeypatch.setattr(wired_limit, "WIRED_STEP", 100_000)
    folder = tiny.write_model(tmp_path, max_position_embeddings=10**9)
    with mlxmoe.load(folder) as model:
        stats, empty = model.stats(), mac.wired_limits[-1]
        assert stats.context_limit > 100_000  # memory sets it
        assert stats.shared_bytes + stats.expert_bytes < empty < 50_000_000
        cache = model.new_cache()
        model.prefill(tiny.IDS * 20, cache)
        model.forward([7], cache)
        assert 0 <= mac.wired_limits[-1] - empty - model.stats().kv_bytes < 200_000 < model.stats().kv_bytes
        del cache
        for _ in range(2):
            model.forward([7], model.new_cache())
        assert mac.wired_limits[-1] - empty < 400_000
    assert mac.wired_limits[-1] == 0


@pytest.mark.parametrize("cause", ["pressure", "time"])
def test_an_idle_model_is_unwired_until_it_is_next_used(mac, olmoe, monkeypatch, cause):
    monkeypatch.setattr("mlxmoe.engine.thread.IDLE_SECONDS", 0.01)
    with mlxmoe.load(olmoe) as model:
        assert mac.wired_limits[-1] > 0
        mac.pressure = WARNING if cause == "pressure" else NORMAL
        monkeypatch.setattr(wired_limit, "UNWIRE_AFTER", 0 if cause == "time" else math.inf)
        until(lambda: mac.wired_limits[-1] == 0)
        count = len(mac.wired_limits)
        model.forward([7], model.new_cache())
        assert mac.wired_limits[count] > 0


def cache_limit():
    mx.set_cache_limit(limit := mx.set_cache_limit(0))
    return limit


def test_the_limits_of_open_models_add_up_and_are_put_back(mac):
    mx.set_wired_limit(5)
    mx.set_cache_limit(100)
    first, second = MemoryLimits(30, on_gpu=True), MemoryLimits(90, on_gpu=True)
    first.use(10 * GB, 0)
    second.use(20 * GB, 0)
    assert cache_limit() == 100  # the program's own is lower than theirs together
    second.close()
    assert cache_limit() == 30
    first.close()
    assert (cache_limit(), mac.wired_limits[2:]) == (100, [10 * GB, mac.working_set, 10 * GB, 5])


def test_freed_buffers_stay_within_the_plan(mac, tmp_path, monkeypatch):
    monkeypatch.setattr(mx, "clear_cache", lambda: None)  # so that the end shows what was kept along the way
    folder = tiny.write_model(tmp_path, intermediate_size=512)
    with mlxmoe.load(folder, cache=3 * smallest_cache(folder)) as model:
        for length in range(300, 1200, 150):
            model.forward((tiny.IDS * 30)[:length], model.new_cache())
        mx.eval(mx.ones(1 << 10))  # MLX trims them as it allocates
        plan = model._runner.plan
        assert (
            0
            < mx.get_cache_memory()
            <= plan.needs.freed_buffers + 4096
            < plan.fixed_bytes - plan.needs.shared - plan.expert_bytes
        )


@pytest.mark.parametrize(("slots", "most"), [(4 * EXPERTS, 20), (4 * EXPERTS, 3), (20, 19), (20, 6)])
def test_no_pool_exceeds_the_longest_buffer(mac, tmp_path, slots, most):
    folder = tiny.write_model(tmp_path, num_hidden_layers=4, intermediate_size=512)
    expected, one = tiny.reference_logits(folder), smallest_cache(folder)
    mac.max_buffer_length = most * one * 2 // 3  # gate and up share a buffer
    with mlxmoe.load(folder, experts="streamed", cache=slots * one) as model:
        tiny.assert_close(tiny.logits_of(model), expected)
        pools = set(model._runner.model.manager.store.cache.pools)
        assert min(slots, 4 * most) - len(pools) < sum(pool.slots for pool in pools) <= slots


@pytest.mark.parametrize(("given", "expected"), [(None, "1000"), ("0", "0")])
def test_wired_weights_are_kept_resident_unless_the_user_says_otherwise(given, expected):
    name = "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"
    program = (
        f"import os, sys; sys.platform = 'darwin'; import mlxmoe; print(os.environ[{name!r}], 'mlx' in sys.modules)"
    )
    environment = {key: value for key, value in (os.environ | {name: given}).items() if value is not None}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.stdout.split() == [expected, "False"]
