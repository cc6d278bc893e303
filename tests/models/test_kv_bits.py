import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import KVCache, make_prompt_cache
from mlx_lm.utils import load_model

import mlxmoe
from mlxmoe import machine
from tests.engine.test_prefix_reuse import SetAfter, fresh_reply, reply
from tests.support import tiny
from tests.support.running import every_backend, needs_native, refuses

LONG = tiny.IDS * 6  # longer than the cache's first allocation
PARTS = [LONG[:5], LONG[5:-2], LONG[-2:-1], LONG[-1:]]


def load(folder, backend="mlx", **options):
    return mlxmoe.load(folder, backend=backend, dtype="float32", **options)


def reference_logits(folder, bits, group_size):
    """mlx-lm's, with its caches quantized once they hold something, as it does itself."""
    model, _ = load_model(folder)
    caches, results = make_prompt_cache(model), []
    model(mx.array([[0]]), cache=caches)
    caches = [
        used.to_quantized(group_size, bits) if type(used) is KVCache and used.trim(1) else fresh
        for used, fresh in zip(caches, make_prompt_cache(model), strict=True)
    ]
    for part in PARTS:
        results.append(np.array(model(mx.array([part]), cache=caches)[0]))
    return np.concatenate(results)


@every_backend
@pytest.mark.parametrize(
    ("family", "head_dim", "bits"),
    [("qwen3_moe", 32, 8), ("qwen3_moe", 128, 5), ("qwen3_next", 64, 4), ("exaone_moe", 32, 3)],
)
def test_logits_are_those_of_mlx_lms_quantized_cache(tmp_path, backend, family, head_dim, bits):
    """The last two families also have recurrent and sliding layers, which must stay as they are."""
    folder = tiny.write_model(tmp_path, family, head_dim=head_dim)
    expected = reference_logits(folder, bits, min(head_dim, 64))
    with load(folder, backend, kv_bits=bits) as model:
        cache = model.new_cache()
        errors = np.abs(np.concatenate([model.forward(part, cache) for part in PARTS]) - expected).max(axis=1)
    # Rounding may move a value to the next code, so some tokens differ by more; but by far less than quantizing costs.
    cost = np.median(np.abs(tiny.reference_logits(folder, LONG) - expected).max(axis=1))
    assert np.median(errors) < cost / 10
    assert errors[-2:].min() < cost / 2


def test_the_plan_knows_the_size_of_the_cache(tmp_path, monkeypatch):
    folder = tiny.write_model(tmp_path, "qwen3_moe", head_dim=64, num_hidden_layers=8, max_position_embeddings=10**6)
    monkeypatch.setattr(machine, "available_memory", lambda for_gpu: 200 << 20)
    found = {}
    for bits in (None, 4):
        with load(folder, kv_bits=bits, experts="mapped") as model:
            cache = model.new_cache()
            model.prefill(tiny.IDS, cache)
            found[bits] = model.stats()
    layer = 2 * 2 * 64  # numbers a token
    plain, quantized = 8 * layer * 4, 8 * (layer // 2 + layer // 64 * 2 * 4)
    assert (found[None].kv_bytes, found[4].kv_bytes) == (256 * plain, 256 * quantized)

    def room(bits, stored, decoded):
        """A token also costs its id, and two of the eight layers are copied as a cache grows by its 256 tokens."""
        return found[bits].context_limit * (stored + decoded + 64 + stored // 4) + 256 * (stored + decoded)

    assert room(4, quantized, decoded=layer * 4) == pytest.approx(room(None, plain, decoded=0), rel=1e-3)


@pytest.mark.parametrize(
    ("family", "changes", "reason"),
    [
        ("deepseek_v3", {"qk_rope_head_dim": 32}, "kind of attention"),
        ("gpt_oss", {"head_dim": 32}, "attention sinks"),
        ("olmoe", {"head_dim": 48}, "48 channels.*multiples of 32"),
        ("deepseek_v41", {}, "no plain key/value cache"),
    ],
)
def test_a_family_that_cannot_take_it_is_refused_at_load(tmp_path, family, changes, reason):
    with refuses(f"kv_bits.*{reason}.*Leave"):
        mlxmoe.load(tiny.write_model(tmp_path, family, **changes), kv_bits=8)


@every_backend
@pytest.mark.parametrize(("family", "reused"), [("olmoe", 30), ("qwen3_next", 0)])
def test_prefixes_are_reused(tmp_path, backend, family, reused):
    with load(tiny.write_model(tmp_path, family, head_dim=32), backend, kv_bits=8) as model:
        longer, edited = [*tiny.IDS, *reply(model, tiny.IDS)[0], 7, 8], [*tiny.IDS[:30], 7, 8]
        results = [reply(model, prompt) for prompt in (longer, edited)]
        assert [stats.cached_tokens for _, stats in results] == [len(tiny.IDS) + 11, reused]
        assert [tokens for tokens, _ in results] == [fresh_reply(model, prompt) for prompt in (longer, edited)]


@needs_native
def test_cancelling_between_two_layers_leaves_a_sound_cache(tmp_path):
    with load(tiny.write_model(tmp_path, head_dim=32), "native", kv_bits=4) as model:
        prompt = [*tiny.IDS, *reply(model, tiny.IDS)[0], *LONG]
        assert list(mlxmoe.stream_generate(model, prompt, cancel=SetAfter(4))) == []
        tokens, stats = reply(model, prompt)
        assert stats.cached_tokens == len(tiny.IDS) + 11
        assert tokens == fresh_reply(model, prompt)
