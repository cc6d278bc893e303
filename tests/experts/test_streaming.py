"""The faults that users of other streaming engines have reported. Layouts are in models/test_families.py."""

import gc
import sys
import threading

import mlx.core as mx
import numpy as np
import psutil
import pytest

import mlxmoe
from mlxmoe import machine
from mlxmoe.memory.chunks import CHUNK
from tests.support import layouts, tiny
from tests.support.families import EXPERTS, LAYERS, VOCABULARY
from tests.support.running import every_backend, refuses, smallest_cache, until

LONG = np.random.default_rng(1).integers(0, VOCABULARY, CHUNK + 2).tolist()


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("quantized"), "olmoe", tiny.mixed_widths, num_attention_heads=2)


def load(folder, backend, **options):
    return mlxmoe.load(folder, backend=backend, dtype="float32" if backend == "mlx" else None, **options)


@every_backend
def test_no_slot_is_refilled_while_a_pass_needs_it(quantized, backend):
    with load(quantized, backend) as mapped, load(quantized, backend, cache=smallest_cache(quantized)) as streamed:
        tiny.assert_same(tiny.logits_of(streamed, LONG), tiny.logits_of(mapped, LONG))


@every_backend
def test_every_cache_size_gives_the_same_logits(quantized, backend):
    with load(quantized, backend) as mapped:
        expected, reply = tiny.logits_of(mapped), mlxmoe.generate(mapped, "Hello", max_tokens=12)
    one = smallest_cache(quantized)
    for slots in range(1, LAYERS * EXPERTS + 1):
        with load(quantized, backend, cache=slots * one, experts="streamed", io_threads=1 + slots % 3) as streamed:
            tiny.assert_same(tiny.logits_of(streamed), expected)
            assert mlxmoe.generate(streamed, "Hello", max_tokens=12) == reply
            assert sum(len(row) - row.count(".") - row.count("#") for row in streamed.stats().expert_map) <= slots


@every_backend
def test_every_prompt_length_works(quantized, backend):
    cache = 3 * smallest_cache(quantized)
    with load(quantized, backend) as mapped, load(quantized, backend, cache=cache) as streamed:
        expected = np.array(mapped.forward(LONG, mapped.new_cache()))
        for length in [*range(1, 131), *range(CHUNK - 2, CHUNK + 3)]:
            tiny.assert_close(streamed.forward(LONG[:length], streamed.new_cache()), expected[:length])


@every_backend
def test_a_token_may_name_an_expert_twice(tmp_path, backend):
    folder = tiny.write_model(tmp_path, "longcat_flash", zero_expert_num=24, moe_topk=4)  # all stand for the first
    with load(folder, backend) as mapped, load(folder, backend, cache=2 * smallest_cache(folder)) as streamed:
        for token in tiny.IDS[:8]:
            tiny.assert_same(*(np.array(model.forward([token], model.new_cache())) for model in (streamed, mapped)))


@every_backend
def test_a_layer_with_other_bits_streams_like_the_rest(tmp_path, backend):
    def settings(path):
        return {"group_size": 32, "bits": 3 if ".1." in path else 6} if "switch_mlp" in path else None

    folder = tiny.write_model(tmp_path, "olmoe", settings)
    with mlxmoe.load(folder, backend=backend, dtype="float32", cache=smallest_cache(folder)) as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(folder))
        assert all(row.count(".") >= EXPERTS - 3 for row in model.stats().expert_map)


@pytest.mark.parametrize("family", ["olmoe", "granitemoe", "gpt_oss"])
def test_a_chunk_reads_each_expert_at_most_once(tmp_path, family):
    settings = tiny.mxfp4_experts if family == "gpt_oss" else None
    folder = tiny.write_model(tmp_path, family, settings, relayout=layouts.ORIGINAL[family])
    one = smallest_cache(folder)
    with mlxmoe.load(folder, cache=one, prefetch=False) as model:
        model.forward(LONG[:CHUNK], model.new_cache())
        stats = model.stats()
    assert EXPERTS < stats.expert_misses <= LAYERS * EXPERTS
    assert stats.bytes_read == stats.expert_misses * one


@every_backend
@pytest.mark.parametrize("experts", ["mapped", "streamed"])
def test_loads_and_closes_leave_nothing_behind(folder, backend, experts):
    process, kept = psutil.Process(), []

    def cycle():
        with mlxmoe.load(folder, backend=backend, experts=experts) as model:
            unfinished = mlxmoe.stream_generate(model, "Hi", min_tokens=5)
            next(unfinished)
            kept.append((model, unfinished, model.new_cache()))  # closing must not depend on these going

    def held():
        mappings = [m for m in process.memory_maps() if str(folder) in m.path] if sys.platform == "linux" else []
        return process.num_fds(), threading.active_count(), len(mappings)

    cycle()
    gc.collect()
    (descriptors, threads, _), native_threads = held(), process.num_threads()
    for _ in range(10):
        cycle()
    assert held() == (descriptors, threads, 0)
    # A joined thread takes a moment to leave the system's list, and Metal's come and go.
    until(lambda: process.num_threads() <= native_threads + (4 if machine.has_gpu() else 0))


def test_a_dropped_model_closes_itself(olmoe):
    before = threading.active_count()
    model = mlxmoe.load(olmoe)
    mlxmoe.generate(model, "Hi", max_tokens=2)
    del model
    assert threading.active_count() == before


@every_backend
def test_loading_stays_within_the_plan(tmp_path, backend):
    folder = tiny.write_model(tmp_path, "olmoe", relayout=layouts.one_tensor_each, intermediate_size=2048)
    experts = mlxmoe.describe(folder).expert_bytes
    for placement, allowed in (({"cache": experts // 8}, experts // 8), ({}, experts if backend == "mlx" else 0)):
        gc.collect()
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        with mlxmoe.load(folder, backend=backend, **placement):
            assert mx.get_peak_memory() - before < allowed + experts // 16


def test_a_long_chat_meets_a_clear_error_rather_than_swap(olmoe, monkeypatch):
    found = mlxmoe.describe(olmoe)
    low, high = 0, 10**9  # the least memory that it loads in
    while high - low > 1000:
        middle = (low + high) // 2
        monkeypatch.setattr(machine, "available_memory", lambda for_gpu, middle=middle: middle)
        low, high = (low, middle) if mlxmoe.describe(olmoe).placement else (middle, high)
    monkeypatch.setattr(machine, "available_memory", lambda for_gpu: high)
    with mlxmoe.load(olmoe) as model:
        limit = model.stats().context_limit
        assert model.stats().placement == "streamed"
        assert limit < CHUNK
        *_, last = mlxmoe.stream_generate(model, LONG[: limit - 3], min_tokens=50)
        assert (last.finish_reason, last.stats.generated_tokens) == ("length", 3)
        assert last.stats.kv_bytes <= (limit + 256) * found.kv_bytes_per_token
        with refuses("memory available"):
            mlxmoe.generate(model, LONG[:limit])
        first, second = model.new_cache(), model.new_cache()
        model.prefill(LONG[: limit - 3], first)
        with refuses("there is memory for"):
            model.prefill(LONG[:10], second)
    monkeypatch.setattr(machine, "available_memory", lambda for_gpu: low)
    monkeypatch.setattr("mlxmoe.memory.reloads._planned_with", {})  # or so small a change would keep its last plan
    with refuses("of memory.*is available"):
        mlxmoe.load(olmoe)


@every_backend
def test_experts_whose_input_is_narrower_than_their_routers(tmp_path, backend):
    folder = tiny.write_model(tmp_path, "nemotron_h", moe_latent_size=32)
    with mlxmoe.load(folder, backend=backend, dtype="float32", cache=2 * smallest_cache(folder)) as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(folder))
