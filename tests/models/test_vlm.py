"""The families that come from mlx-vlm, at lengths where their sparse attention and their tables are at work."""

import json
import re
import subprocess
import sys

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.kv.cache import REWIND_MARKS
from tests.support import tiny
from tests.support.decode_steps import decode, gpu
from tests.support.prefixes import UNSEEDED
from tests.support.published import FAMILIES, VOCABULARY, YARN, needs_vlm
from tests.support.running import BACKENDS, refuses

IDS = np.random.default_rng(5).integers(2, VOCABULARY, 150).tolist()
IDS[40] = 2  # the end of a text, across which no n-gram reaches
CHUNKS = (3, 1, 1, 37, 2, 7, 1, 1, 1, 1, 70, 1, 1, 1, 1, 1, 20)


def changed(family, **changes):
    config = FAMILIES[family].config
    return config | ({"text_config": config["text_config"] | changes} if "text_config" in config else changes)


CASES = {
    "qwen3.8-flash": changed("qwen3.8-flash", indexer_budget=16, indexer_n_heads=16),
    "deepseek-v4": changed(
        "deepseek-v4", compress_ratios=[128, 4, 0, 4], rope_scaling=YARN, swiglu_limit=1.0, index_block=2, index_keep=8
    ),
    "glm5.2": changed("glm5.2", indexer_types=None, index_topk_freq=2, index_skip_topk_offset=1),
    "glm5.3-flash": changed(
        "glm5.3-flash",
        layer_types=["linear_attention", "full_attention"] * 2,
        swiglu_limit=1.0,
    ),
}


@pytest.fixture(scope="module", params=CASES)
def published(request, tmp_path_factory):
    from tests.support.published_files import Published

    return Published(tmp_path_factory.mktemp("vlm"), CASES[request.param], seed=4, ids=IDS)


@pytest.mark.torch
def test_any_chunks_give_the_logits_of_one_pass(published):
    for backend, (folder, expected) in zip(BACKENDS, (published.original(), published.resaved()), strict=False):
        with mlxmoe.load(folder, backend=backend, experts="streamed", dtype="float32") as model:
            cache, chunks = model.new_cache(), np.split(IDS, np.cumsum(CHUNKS)[:-1])
            tiny.assert_close(np.concatenate([model.forward(chunk.tolist(), cache) for chunk in chunks]), expected)


@pytest.mark.torch
def test_prefixes_and_batches_do_not_change_replies(published):
    folder, _ = published.original()
    first = [{"role": "user", "content": "the first thing in the world"}]
    second = [*first, {"role": "assistant", "content": "rewritten"}, {"role": "user", "content": "more"}]
    options = dict(max_tokens=5, min_tokens=5, logprobs=0, **UNSEEDED)

    def logprobs(chunks):
        return np.array([chunk.logprob for chunk in chunks])

    with mlxmoe.load(folder, backend="mlx", dtype="float32") as model:
        fresh = logprobs(mlxmoe.stream_generate(model, second, **options))
        alone = logprobs(mlxmoe.stream_generate(model, IDS[:21], **options))
    with mlxmoe.load(folder, backend="mlx", dtype="float32") as model:
        mlxmoe.generate(model, first, **options)
        streams = [mlxmoe.stream_generate(model, prompt, **options) for prompt in (second, IDS[:21])]
        reused, beside = zip(*zip(*streams, strict=True), strict=True)
    assert reused[-1].stats.cached_tokens > 20
    tiny.assert_close(logprobs(reused), fresh)
    tiny.assert_close(logprobs(beside), alone)


@pytest.mark.torch
def test_streamed_steps_that_are_built_ahead_change_no_bit(published):
    """These families submit and read arrays in mid-pass."""
    folder, _ = published.original()
    options = {"backend": "mlx", "dtype": "float32", "compile": False}
    cache = mlxmoe.describe(folder, **options).expert_bytes * 2 // 3
    with mlxmoe.load(folder, **options) as mapped, mlxmoe.load(folder, cache=cache, **options) as streamed, gpu("fast"):
        for work in ("reply", "batch", "draft"):
            tiny.assert_same(decode(streamed, work, steps=2), decode(mapped, work, steps=2))


@pytest.mark.torch
def test_a_table_that_mlx_vlm_would_open_by_itself_is_refused(folder):
    (folder / "config.json").write_text(json.dumps(changed("qwen4", ple_storage={"manifest": "table.json"})))
    with refuses("'qwen4_moe' is not supported with its n-gram table in mlx-vlm's ple_storage"):
        mlxmoe.describe(folder)


@pytest.mark.torch
@pytest.mark.parametrize("published", ["deepseek-v4"], indirect=True)
def test_a_library_that_overlaps_windows_itself_is_not_corrected(published, monkeypatch, request):
    from mlxmoe.architectures.vlm import deepseek_v4

    call = deepseek_v4.Compressor.__call__

    def mended(layer, x, cache, offset):
        """Pools all the inputs so far."""
        cache.inputs = mx.concatenate([cache.inputs, x], axis=1) if hasattr(cache, "inputs") else x
        pooled = call(layer, cache.inputs, None, 0)
        return cache.update_and_fetch(pooled[:, cache.offset :])

    assert deepseek_v4.library_forgets_last_window()
    deepseek_v4.library_forgets_last_window.cache_clear()
    request.addfinalizer(deepseek_v4.library_forgets_last_window.cache_clear)
    monkeypatch.setattr(deepseek_v4.Compressor, "__call__", mended)
    folder, expected = published.original()
    with mlxmoe.load(folder, backend="mlx", dtype="float32") as model:
        cache = model.new_cache()
        logits = [model.forward(IDS[start : start + 5], cache) for start in range(0, 30, 5)]
    tiny.assert_close(np.concatenate(logits), expected[:30])


WITHOUT_THE_EXTRA = """
import sys
sys.modules["mlx_vlm"] = None
import mlxmoe
for folder in sys.argv[1:]:
    try:
        mlxmoe.describe(folder)
    except mlxmoe.Error as error:
        print(error)
"""


def test_without_the_extra_the_error_gives_the_commands(tmp_path):
    families = list(filter(needs_vlm, FAMILIES))
    assert families == ["qwen3.8-flash", "qwen4", "glm5.2", "glm5.3-flash", "deepseek-v4"]
    folders = [tiny.save(tmp_path / family, FAMILIES[family].config, {}) for family in families]
    lines = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_EXTRA, *folders], text=True).splitlines()
    for family, line in zip(families, lines, strict=True):
        assert repr(FAMILIES[family].config["model_type"]) in line
        assert "`pip install 'mlxmoe[vlm]'`" in line
        assert "`uv tool install --python 3." in line
        assert "'mlxmoe[vlm] @ file://" in line


@pytest.mark.torch
def test_the_plan_knows_how_the_caches_grow(published):
    folder, _ = published.original()
    planned = mlxmoe.describe(folder, dtype="float32").kv_bytes_per_token
    with mlxmoe.load(folder, dtype="float32") as model:
        cache, sizes = model.new_cache(), []
        for _ in range(2):
            model.prefill((IDS * 2)[:256], cache)
            sizes.append(cache.measure())
    grown = (sizes[1] - sizes[0]) / 256
    assert grown <= planned <= 1.5 * (1 + REWIND_MARKS) * grown


@pytest.mark.torch
@pytest.mark.parametrize("published", ["qwen3.8-flash"], indirect=True)
def test_an_fp8_table_with_one_scale_for_all_its_shards(published, tmp_path):
    folder, _ = published.original()
    config, weights = json.loads((folder / "config.json").read_text()), {}
    for path in folder.glob("*.safetensors"):
        weights |= mx.load(str(path))
    codes = {name: mx.to_fp8(array * 256) for name, array in weights.items() if ".shard_" in name}
    scale = {re.sub(r"shard_.*", "weight_scale", min(codes)): mx.array([1 / 256], mx.bfloat16)}
    decoded = {name: mx.from_fp8(array, mx.bfloat16) / 256 for name, array in codes.items()}
    results = []
    for name, table in {"fp8": codes | scale, "decoded": decoded}.items():
        with mlxmoe.load(tiny.save(tmp_path / name, config, weights | table), dtype="float32") as model:
            results.append(tiny.logits_of(model))
    tiny.assert_same(*results)
