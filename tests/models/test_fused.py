"""The fused native layers, against mlx-lm's graph. The MoE families' plain configs are in test_families.py."""

import os

import numpy as np
import pytest

import mlxmoe
from mlxmoe.kernels import reference
from mlxmoe.models.fused.structure import FAMILIES
from tests.support import tiny
from tests.support.families import VOCABULARY
from tests.support.running import needs_native, smallest_cache, until_asleep

pytestmark = needs_native

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
FUSED = [
    ("llama", {"attention_bias": True, "rope_traditional": True, "head_dim": 40, "rope_scaling": LLAMA3}),
    ("llama", {"tie_word_embeddings": True, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("granite", {"attention_bias": True, "mlp_bias": False}),
    ("granitemoe", {"attention_bias": True, "tie_word_embeddings": False}),
    ("mixtral", {"num_experts_per_tok": 8}),
    ("olmoe", {"norm_topk_prob": True, "num_experts_per_tok": 3, "num_key_value_heads": 1}),
    ("qwen2", {}),
    ("qwen2_moe", {}),
    ("qwen3", {"head_dim": 32, "rope_scaling": YARN}),
    ("qwen3_moe", {"norm_topk_prob": False, "num_hidden_layers": 4, "mlp_only_layers": [0, 2]}),
]
GENERAL = [
    ("llama", {"mlp_bias": True}),
    ("llama", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64}),
    ("olmoe", {"mlp_bias": True}),
]
LONG = np.random.default_rng(2).integers(VOCABULARY, size=1400).tolist()


def is_fused(model):
    return type(model._runner.model.decoder).__name__ == "FusedDecoder"


@pytest.mark.parametrize(("family", "changes"), FUSED + GENERAL)
def test_each_variant_gives_mlx_lms_logits(tmp_path, family, changes):
    folder = tiny.write_model(tmp_path, family, tiny.mixed_widths, **changes)
    (folder / "tokenizer.json").unlink()
    expected = tiny.reference_logits(folder)
    with mlxmoe.load(folder, backend="native", dtype="float32") as model:
        assert is_fused(model) == ((family, changes) in FUSED)
        tiny.assert_close(tiny.logits_of(model), expected)
    for dtype in (None, "bfloat16") if (family, changes) in FUSED else ():
        with mlxmoe.load(folder, backend="native", dtype=dtype) as model:
            assert np.median(np.abs(tiny.logits_of(model) - expected)) < 0.02 * expected.std()


def test_every_fused_family_is_covered():
    assert {family for family, _ in FUSED} == set(FAMILIES)


def test_a_token_does_not_depend_on_chunks_threads_or_placement(tmp_path):
    folder = tiny.write_model(tmp_path, "granitemoe", tiny.mixed_widths, num_local_experts=1024, intermediate_size=256)

    def last_logits(cuts, **options):
        with mlxmoe.load(folder, backend="native", **options) as model:
            cache = model.new_cache()
            for part in np.split(np.array(LONG[:-1]), cuts):
                model.prefill(part.tolist(), cache)
            return np.array(model.forward(LONG[-1:], cache)), model._runner.plan.chunk

    expected, _ = last_logits([])
    np.testing.assert_array_equal(last_logits([1, 2, 5, 255, 256, 257, 1398], threads=5)[0], expected)
    streamed, chunk = last_logits([], cache=2000 * smallest_cache(folder))
    assert chunk > len(LONG)
    np.testing.assert_array_equal(streamed, expected)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_cache_holds_values_rounded_to_nearest(dtype):
    import mlx.core as mx

    from mlxmoe.kernels.dtypes import numpy_type
    from mlxmoe.kernels.encodings import Encoding
    from mlxmoe.kernels.native.processor import Affine, AttentionBlock, Matrices, Norm, Processor

    rng = np.random.default_rng(0)
    edges = [0, 65504, 65519.9, 65520, 1e30, np.inf, np.nan, 2**-24, 2**-25, 3 * 2**-25, 2**-14, 1 + 2**-11, 1 + 2**-8]
    values = np.array([*edges, *rng.standard_normal(499) * 10 ** rng.uniform(-9, 5, 499)], np.float32)
    zeros = Matrices(Encoding.plain("float32"), (512, 512), [{"weight": np.zeros((512, 512), np.float32)}]).handles[0]
    ones, nothing = np.ones((1, 512), np.float32), Affine(zeros, None)
    block = AttentionBlock(nothing, nothing, Affine(zeros, values), nothing, Norm(ones, 0), None, None, 1, 1, False)
    cache, cpu = np.zeros((2, 1, 1, 512), numpy_type(dtype)), Processor(1, False)
    cpu.attention_block(block, [(cache, 0)], dtype, ones, None, True, ones)
    expected = np.array(mx.array(values).astype(getattr(mx, dtype)).astype(mx.float32))
    np.testing.assert_array_equal(reference.widen(cache[1, 0, 0], dtype), expected)
    for offset in (-1, 1):
        with pytest.raises(ValueError, match="no room"):
            cpu.attention_block(block, [(cache, offset)], dtype, ones, None, True, ones)
    with pytest.raises(ValueError, match="do not match"):
        cpu.attention_block(block._replace(q_norm=Norm(ones[0, :7], 0)), [(cache, 0)], dtype, ones, None, True, ones)
    for group in (-1, 1):
        with pytest.raises(ValueError, match="no such key head"):
            cpu.attention_block(block, [(cache, 0)], dtype, ones, np.array([[group]], np.int32), False, ones)


def test_an_idle_models_threads_sleep(olmoe):
    with mlxmoe.load(olmoe, backend="native", threads=4) as model:
        mlxmoe.generate(model, tiny.IDS, max_tokens=2)
        until_asleep(os.getpid())
