"""Modules that run as the library's code within a recorded model, against mlx-lm's own model."""

from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from mlx_lm.models import gpt_oss
from mlx_lm.models.cache import KVCache

import mlxmoe
from mlxmoe.architectures.skeleton import build_skeleton, expert_layers
from mlxmoe.decoders.recorded.probe import probe
from mlxmoe.decoders.recorded.recorder import recorded_sizes
from tests.engine.test_repeating import assert_same, reply
from tests.engine.test_speculation import guess_from
from tests.models.test_vlm import CASES
from tests.support import tiny
from tests.support.fallbacks import fallbacks_of, force_attention, force_recurrence
from tests.support.prefixes import forget_all, text
from tests.support.running import is_recorded, needs_native, smallest_cache

pytestmark = needs_native

# Between them they have every kind of cache on each side of a pause, windows, sinks and keys that layers share.
FORCED = [
    ("gpt_oss", force_attention, "AttentionBlock"),
    ("qwen3_next", force_attention, "Qwen3NextAttention"),
    ("qwen3_next", force_recurrence, "Qwen3NextGatedDeltaNet"),
]


@pytest.mark.parametrize(("family", "force", "kind"), FORCED)
def test_a_module_that_falls_back_gives_the_same_reply_after_any_passes(tmp_path, monkeypatch, family, force, kind):
    force(monkeypatch)
    folder = tiny.write_model(tmp_path, family, tiny.mixed_widths)
    options = {"backend": "native", "dtype": "float32", "threads": 1}
    prompt = text(1, 90)
    with mlxmoe.load(folder, disk_cache="1GB", **options) as model:
        assert is_recorded(model)
        assert fallbacks_of(model) == [kind]
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(folder))
        fresh = reply(model, prompt, speculate=False)
        forget_all(model)
    with mlxmoe.load(folder, disk_cache="1GB", cache=3 * smallest_cache(folder), **options) as model:
        from_disk = reply(model, prompt, speculate=False)
    with mlxmoe.load(folder, **options) as model:
        reply(model, [*prompt[:70], *text(2, 9)], 1)
        reply(model, [*prompt[:70], *text(3, 9)], 1)  # this takes a snapshot in mid-pass, where the two prompts part
        from_snapshot = reply(model, prompt, speculate=False)
        forget_all(model)
        lengths = {"max_tokens": 14, "min_tokens": 14}
        batched = mlxmoe.batch_generate(model, [prompt[:5], prompt], details=True, logprobs=0, **lengths)[1]
        guess_from(monkeypatch, prompt + fresh.tokens)
        drafted = reply(model, prompt)
    assert from_disk.stats.disk_cached_tokens == len(prompt) - 1
    assert from_snapshot.stats.cached_tokens == 70
    assert 0 < drafted.stats.accepted_tokens < drafted.stats.drafted_tokens
    for found in (from_disk, from_snapshot, batched, drafted):
        assert_same(found, fresh)


@pytest.mark.torch  # it needs only mlx-vlm, which comes with the tests that compare these families' logits
@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_of_mlx_vlms_families_only_attention_and_n_grams_fall_back(dtype):
    found = {}
    for name, config in CASES.items():
        model = build_skeleton(config)
        model.set_dtype(dtype)
        sizes = recorded_sizes(model, list(expert_layers(model)), may_fall_back=True)
        found[name] = {path.rpartition(".")[2] for fallback in sizes.fallbacks for path in fallback.paths}
        assert bool(sizes.state) == (name in ("qwen3.8-flash", "glm5.3-flash"))  # their linear layers are recorded
    assert found == {
        "qwen3.8-flash": {"ple", "self_attn"},
        "deepseek-v4": {"attn"},
        "glm5.2": {"self_attn"},
        "glm5.3-flash": {"self_attn"},
    }


def test_a_module_has_its_window_over_a_cache_that_is_longer(tmp_path, monkeypatch):
    force_attention(monkeypatch)
    folder = tiny.write_model(tmp_path, "gpt_oss")
    expected = tiny.reference_logits(folder)
    monkeypatch.setattr(gpt_oss.Model, "make_cache", lambda model: [KVCache() for _ in model.layers])
    with mlxmoe.load(folder, backend="native", dtype="float32", threads=1) as model:
        assert fallbacks_of(model)
        tiny.assert_close(tiny.logits_of(model), expected)


def test_a_modules_products_are_left_to_the_program(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, "deepseek_v32", index_topk=64)
    reports = []
    with mlxmoe.load(folder, backend="native", dtype="float32", threads=1, on_progress=reports.append) as model:
        monkeypatch.delattr("mlxmoe.kernels.native.layers.Linear.as_linear")
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(folder))
    said = "DeepseekV32Attention (2 of them), because it reads its cache in a way of its own"
    assert sum(said in report.message for report in reports) == 1
    assert mlxmoe.describe(folder, backend="native").fallbacks == [said]
    monkeypatch.setattr("mlxmoe.loader.footprint.machine", SimpleNamespace(has_gpu=lambda: True))
    assert mlxmoe.describe(folder, backend="mlx").fallbacks == [said]


def test_a_product_whose_input_or_result_is_altered_in_place_stays_in_its_module():
    class Altering(nn.Module):
        def __init__(self):
            super().__init__()
            self.before, self.after, self.last = (nn.Linear(4, 4) for _ in range(3))

        def __call__(self, x):
            first = self.before(x)
            x *= 2
            y = self.last(first + self.after(x))
            y += 1
            return y

    found = probe(Altering(), ["before", "after", "last"], [mx.ones(4)], lambda module, inputs: module(*inputs))
    assert [shortcut.path for shortcut in found.shortcuts] == ["before"]
    assert found.last_product is None


def test_the_memory_plan_counts_a_modules_cache_as_the_library_keeps_it(olmoe, monkeypatch):
    recorded = mlxmoe.describe(olmoe, backend="native").kv_bytes_per_token
    force_attention(monkeypatch)
    with mlxmoe.load(olmoe, backend="native", threads=1) as model:
        cache = model.new_cache()
        model.prefill(np.arange(256).tolist(), cache)
        assert mlxmoe.describe(olmoe, backend="native").kv_bytes_per_token == cache.nbytes // 256 > recorded
