"""Recorded models, against mlx-lm's own graph. The MoE families' plain configs are in test_families.py."""

import os

import numpy as np
import pytest

import mlxmoe
from mlxmoe.architectures.skeleton import build_skeleton, expert_layers
from mlxmoe.decoders.recorded.recorder import record, recorded_sizes
from mlxmoe.kernels.recording.steps import Unrecordable
from tests.support import tiny
from tests.support.families import DENSE, MAIN, OTHERS, VOCABULARY, config_of
from tests.support.running import is_recorded, needs_native, smallest_cache, until_asleep

pytestmark = needs_native

# docs/models.md names these.
FALLBACKS = {
    "deepseek_v32": ["DeepseekV32Attention"],
    "glm_moe_dsa": ["DeepseekV32Attention"],
    "jamba": ["JambaMambaMixer"],
    "longcat_flash_ngram": ["NgramEmbedding"],
    "deepseek_v41": "whole",
    "llama4": "whole",
    "muse_spark": "whole",
}
UNRECORDED = set(FALLBACKS)  # in part or whole
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
SHARED_KEYS = {
    "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2,
    "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY,
}  # fmt: skip
RECORDED = [
    ("llama", {"attention_bias": True, "rope_traditional": True, "head_dim": 40, "rope_scaling": LLAMA3}),
    ("llama", {"tie_word_embeddings": True, "mlp_bias": True, "rope_scaling": {"type": "linear", "factor": 2.0}}),
    ("llama", {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 8}),
    ("granite", {"attention_bias": True, "mlp_bias": False}),
    ("mixtral", {"num_experts_per_tok": 8}),
    ("olmoe", {"norm_topk_prob": True, "num_experts_per_tok": 3, "num_key_value_heads": 1, "mlp_bias": True}),
    ("qwen2", {}),
    ("qwen3", {"head_dim": 32, "rope_scaling": YARN}),
    ("qwen3_moe", {"norm_topk_prob": False, "num_hidden_layers": 4, "mlp_only_layers": [0, 2]}),
    ("qwen3_next", {"linear_value_head_dim": 40, "linear_key_head_dim": 24, "linear_conv_kernel_dim": 2}),
    ("gemma4_text", SHARED_KEYS),
    ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2.0}, "max_position_embeddings": 64}),
]
LONG = np.random.default_rng(2).integers(VOCABULARY, size=1400).tolist()


def test_every_family_is_recorded_but_a_known_few():
    found = {}
    for family in (*MAIN, *OTHERS, *DENSE, "opt"):
        model = build_skeleton(config_of(family))
        try:
            sizes = recorded_sizes(model, list(expert_layers(model)), may_fall_back=True)
            found[family] = [each.kind for each in sizes.fallbacks]
        except Unrecordable:
            found[family] = "whole"
    assert {family: kinds for family, kinds in found.items() if kinds} == FALLBACKS


@pytest.mark.parametrize(("family", "count"), [("llama4", 1), ("olmoe", 0)])
def test_loading_says_why_a_model_is_not_recorded(tmp_path, family, count):
    reports = []
    mlxmoe.load(tiny.write_model(tmp_path, family), backend="native", on_progress=reports.append).close()
    assert sum("slower, because it has a ChunkedKVCache" in report.message for report in reports) == count


def test_a_family_whose_prefill_sees_more_than_its_decoding_is_not_recorded():
    config = config_of("llama", sliding_window=8) | {"model_type": "plamo3"}  # before we correct it
    with pytest.raises(Unrecordable, match="longer window"):
        record(tiny.random_model(config), [], None, is_skeleton=True)


@pytest.mark.parametrize(("family", "changes"), RECORDED)
def test_each_variant_gives_mlx_lms_logits(tmp_path, family, changes):
    folder = tiny.write_model(tmp_path, family, tiny.mixed_widths, **changes)
    (folder / "tokenizer.json").unlink()
    expected = tiny.reference_logits(folder)
    with mlxmoe.load(folder, backend="native", dtype="float32") as model:
        assert is_recorded(model) == ((family, changes) in RECORDED)
        tiny.assert_close(tiny.logits_of(model), expected)
    # Gemma's attention is not scaled, so with random weights any rounding changes which keys it picks.
    for dtype in (None, "bfloat16") if (family, changes) in RECORDED and family != "gemma4_text" else ():
        with mlxmoe.load(folder, backend="native", dtype=dtype) as model:
            assert np.median(np.abs(tiny.logits_of(model) - expected)) < 0.06 * expected.std()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt_oss", {}),
        ("qwen3_next", {}),
        ("nemotron_h", {}),
        ("bailing_hybrid", {}),
        ("glm4_moe_lite", {}),
        ("lfm2_moe", {"kv_bits": 5}),
    ],
)
def test_any_passes_give_the_bits_of_decoding(tmp_path, family, options):
    """The text is long enough for a window's rows to be moved."""
    heads = {"num_attention_heads": 2} if options else {}
    folder, ids = tiny.write_model(tmp_path, family, tiny.mixed_widths, **heads), LONG[:300]

    def logits(cuts, threads):
        with mlxmoe.load(folder, backend="native", threads=threads, **options) as model:
            cache = model.new_cache()
            return np.concatenate([model.forward(part.tolist(), cache) for part in np.split(np.array(ids), cuts)])

    decoded = logits(range(1, len(ids)), threads=1)
    np.testing.assert_array_equal(logits([2, 10, 13, 14, 200, 255, 259], threads=3), decoded)
    if not options:
        expected = tiny.reference_logits(folder, ids)
        assert np.median(np.abs(decoded - expected)[-30:]) < 0.06 * expected.std()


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


def test_an_idle_models_threads_sleep(olmoe):
    with mlxmoe.load(olmoe, backend="native", threads=4) as model:
        mlxmoe.generate(model, tiny.IDS, max_tokens=2)
        until_asleep(os.getpid())
