"""Where mlx-lm departs from transformers, we do not."""

import numpy as np
import pytest

import mlxmoe
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from mlxmoe.formats import safetensors
from tests.support import tiny
from tests.support.published import FAMILIES, QWEN, plain
from tests.support.running import BACKENDS, every_backend, is_recorded

pytestmark = pytest.mark.torch

YARN = dict(rope_type="yarn", factor=8.0, original_max_position_embeddings=64)
QWEN2 = plain("qwen2_moe", "Qwen2Moe", QWEN, shared_expert_intermediate_size=64, decoder_sparse_step=1, rope_theta=1e4)
del QWEN2["head_dim"]
CASES = {
    "qwen2_moe with norm_topk_prob": QWEN2 | dict(norm_topk_prob=True),
    "qwen2_moe without it": QWEN2 | dict(norm_topk_prob=False),
    "YaRN that is not truncated": FAMILIES["gpt-oss"].config | dict(rope_scaling=YARN | dict(truncate=False)),
    "YaRN that is": FAMILIES["gpt-oss"].config | dict(rope_scaling=YARN | dict(truncate=True)),
    "YaRN in fused layers": FAMILIES["qwen3"].config
    | dict(rope_scaling=YARN | dict(truncate=False, attention_factor=1.5)),
}


def make(root, config):
    from tests.support.published_files import Published

    return Published(root, config, seed=2)


@pytest.mark.parametrize("case", CASES)
def test_logits(tmp_path, case):
    folder, expected = make(tmp_path, CASES[case]).original()
    for backend in BACKENDS:
        with mlxmoe.load(folder, backend=backend, dtype="float32") as model:
            tiny.assert_close(tiny.logits_of(model), expected)


LLAMA4_SCOUT_ROPE = dict(
    rope_type="llama3", rope_theta=1e4, factor=16.0, low_freq_factor=1.0, high_freq_factor=1.0,
    original_max_position_embeddings=32,
)  # fmt: skip
# What we add to the library's layers. Each has to work in every way that a model is run.
ADDED = {
    "a window in every layer": ("mixtral", dict(sliding_window=5)),
    "a window in later layers": (
        "qwen3",
        dict(use_sliding_window=True, sliding_window=5, layer_types=["full_attention", "sliding_attention"] * 2)
    ),
    "a window in attention by hand": ("gemma2", {}),
    "clipping": ("olmoe", dict(clip_qkv=0.5)),
    "YaRN in part of a head": (
        "glm4_moe", dict(rope_parameters=YARN | dict(rope_theta=1e4, partial_rotary_factor=0.5))
    ),
    "Llama 3's scaling as a step": ("llama", dict(rope_parameters=LLAMA4_SCOUT_ROPE)),
    "router biases": ("ernie4_5_moe", {}),
    "shares that do not sum to one": ("jamba", {}),
    "a norm for each group": ("mamba2", {}),
}  # fmt: skip
NOT_RECORDED = ("gemma2", "jamba", "mamba2")


@every_backend
@pytest.mark.parametrize("addition", ADDED)
def test_additions_in_each_placement_and_in_a_batch(tmp_path, addition, backend):
    from tests.support import sweep

    family, changes = ADDED[addition]
    case = sweep.Sweep(tmp_path, family).case(addition, changes)
    tiny.write_tokenizer(case.folder)
    prompts = [sweep.IDS[:length] for length in (3, 12, 22)]
    expected = [case.logits[len(prompt) - 1] for prompt in prompts]
    for experts in ("mapped", "streamed") if mlxmoe.describe(case.folder).experts else ("mapped",):
        with mlxmoe.load(case.folder, backend=backend, experts=experts, dtype="float32") as model:
            assert is_recorded(model) or backend == "mlx" or family in NOT_RECORDED
            tiny.assert_close(tiny.logits_of(model, sweep.IDS), case.logits, sweep.TOLERANCE)
            seen = {}

            def note(ids, logits, seen=seen):
                seen[len(ids)] = np.array(logits).ravel()
                return logits

            mlxmoe.batch_generate(model, prompts, max_tokens=1, logits_processors=[note], details=True)
            tiny.assert_close([seen[len(prompt)] for prompt in prompts], expected, sweep.TOLERANCE)


def test_norms_that_are_exact_in_float32_do_not_widen_16_bit_activations(tmp_path):
    """That they are exact, test_published.py shows."""
    published = make(tmp_path, "qwen3-next")
    for folder, _ in (published.original(), published.release("fp8")):
        convert(folder, tmp_path / "for mlx-lm", Recipe(), overwrite=True, report=lambda _: None)
        header = safetensors.read_header(tmp_path / "for mlx-lm" / "model.safetensors")
        assert {region.dtype for region in header.values()} == {"bfloat16"}
        results = []
        for source in (folder, tmp_path / "for mlx-lm"):
            with mlxmoe.load(source, backend="mlx") as model:
                results.append(np.array(model.forward(tiny.IDS[:5], model.new_cache()).tolist()))
        np.testing.assert_array_equal(*results)
