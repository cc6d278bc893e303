"""Where mlx-lm departs from transformers, we do not."""

import numpy as np
import pytest

import mlxmoe
from mlxmoe.formats import safetensors
from mlxmoe.formats.copies import convert
from mlxmoe.formats.recipe import Recipe
from tests.support import tiny
from tests.support.published import FAMILIES, QWEN, plain
from tests.support.running import BACKENDS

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
