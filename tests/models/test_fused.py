"""The fused step's Metal kernels against the library's layers, for every family that has the step."""

import json

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.kv import slab
from tests.engine.test_speculation import guess_from
from tests.models.test_recorded import FALLBACKS, RECORDED
from tests.models.test_vlm import CASES as VLM_CASES
from tests.support import tiny
from tests.support.families import DENSE, MAIN, OTHERS
from tests.support.fused import TEXTS, Passes, logits_of_every_pass, row_errors
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.metal_shim import metal_source
from tests.support.prefixes import UNSEEDED
from tests.support.running import smallest_cache

pytestmark = [metal_source, pytest.mark.usefixtures("metal_kernel")]

TYPES = ("float32", "float16", "bfloat16")
FAMILIES = [family for family in (*MAIN, *OTHERS, *DENSE, "opt") if FALLBACKS.get(family) != "whole"]
IN_EVERY_TYPE = ("qwen3_5_moe", "gpt_oss")
# Compiling each family's kernels takes a few seconds, so most have their narrow types among the `long` tests.
CASES = [
    pytest.param(family, dtype, marks=() if dtype == "float32" or family in IN_EVERY_TYPE else pytest.mark.long)
    for family in FAMILIES
    for dtype in TYPES
]


@pytest.fixture(autouse=True)
def small_slabs(monkeypatch):
    """So that a batch outgrows its slab."""
    monkeypatch.setattr(slab, "ROOM", 3)


def assert_agrees(folder, dtype="float32", **options):
    exact = logits_of_every_pass(folder, fused_step="off", dtype="float32", **options)
    fused = logits_of_every_pass(folder, fused_step="on", dtype=dtype, **options)
    if dtype == "float32":
        tiny.assert_close(fused, exact)
    elif json.loads((folder / "config.json").read_text())["model_type"] == "phixtral":
        # The library's layers compute most of it in float32, so the yardstick is the type's last digit.
        assert np.median(row_errors(fused, exact)) < mx.finfo(getattr(mx, dtype)).eps / 2
    else:  # rounding gives some tokens other experts, so this is by the typical token
        rounded = logits_of_every_pass(folder, fused_step="off", dtype=dtype, **options)
        assert np.median(row_errors(fused, exact)) < 1.5 * np.median(row_errors(rounded, exact))
    return fused


@pytest.mark.parametrize(("family", "dtype"), CASES)
def test_a_family_mapped_and_streamed(tmp_path, family, dtype):
    seed = 1 if family == "Klear" else 0  # with 0, three experts score within 0.001 at its first step
    folder = tiny.write_model(tmp_path, family, tiny.mixed_widths, getattr(mx, dtype), seed=seed)
    mapped = assert_agrees(folder, dtype)
    if family not in (*DENSE, "opt"):
        streamed = logits_of_every_pass(folder, fused_step="on", dtype=dtype, cache=smallest_cache(folder))
        tiny.assert_same(streamed, mapped)


@pytest.mark.parametrize(("family", "changes"), [RECORDED[n] for n in (0, 1, 2, 9, 10)])
def test_biases_tied_heads_odd_sizes_and_shared_keys(tmp_path, family, changes):
    assert_agrees(tiny.write_model(tmp_path, family, **changes))


def test_a_quantized_cache(tmp_path):
    assert_agrees(tiny.write_model(tmp_path, "lfm2_moe", num_attention_heads=2), kv_bits=8)


def test_gguf_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr("mlxmoe.kernels.metal.check.problem", lambda *_: None)  # they have their own tests
    contents = tiny_gguf(tmp_path / "source", kind_of=lambda name: "F32" if "gate_inp" in name else "Q8_0")
    assert_agrees(write_gguf(tmp_path / "model.gguf", *contents))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss", "deepseek_v3", "nemotron_h"])
def test_a_draft_that_must_repeat_has_the_bits_of_steps(tmp_path, family):
    dtype = mx.bfloat16 if family in IN_EVERY_TYPE else mx.float32
    folder = tiny.write_model(tmp_path, family, tiny.mixed_widths, dtype)
    with mlxmoe.load(folder, backend="mlx", fused_step="on") as model:
        by_steps, by_drafts = Passes(model, must_repeat=True), Passes(model, must_repeat=True)
        by_steps.prefill(0, 5)
        by_steps.steps([0], 9)
        by_drafts.prefill(0, 5)
        assert model._runner.model.decoder.can_drop_draft(by_drafts.caches[0])
        for right in (1, 3, 4):
            by_drafts.draft(0, right)
        by_drafts.steps([0], 1)
    np.testing.assert_array_equal(by_drafts.logits, by_steps.logits)


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gpt_oss"])
def test_replies_that_leave_a_batch_keep_their_prefixes(tmp_path, monkeypatch, family):
    """The second turn begins from what was in the slab, and guesses its reply in part."""
    folder = tiny.write_model(tmp_path, family, tiny.mixed_widths)
    prompts = [text[:length] for text, length in zip(TEXTS, (33, 40, 36), strict=True)]

    def two_turns(fused_step, guess=None):
        with mlxmoe.load(folder, backend="mlx", dtype="float32", fused_step=fused_step) as model:
            replies = [reply.tokens for reply in mlxmoe.batch_generate(model, prompts, details=True, **lasting(7))]
            history = [*prompts[1], *replies[1], 7]
            if guess:
                guess_from(monkeypatch, history + guess)
            chunks = list(mlxmoe.stream_generate(model, history, **lasting(12)))
        return replies, [chunk.token for chunk in chunks], chunks[-1].stats

    *expected, _ = two_turns("off")
    *found, stats = two_turns("on", guess=expected[1])
    assert found == expected
    assert stats.cached_tokens >= len(prompts[1]) + 6
    assert 0 < stats.accepted_tokens < stats.drafted_tokens


def lasting(tokens):
    return {"max_tokens": tokens, "min_tokens": tokens, **UNSEEDED}


@pytest.mark.torch
@pytest.mark.parametrize("name", VLM_CASES)
def test_families_whose_attention_falls_back(tmp_path, name):
    from tests.support.published_files import Published

    folder, _ = Published(tmp_path, VLM_CASES[name], seed=4, ids=tiny.IDS).original()
    mapped = assert_agrees(folder)
    streamed = logits_of_every_pass(folder, fused_step="on", dtype="float32", cache=4 * smallest_cache(folder))
    tiny.assert_same(streamed, mapped)
