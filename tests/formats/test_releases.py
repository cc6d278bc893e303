"""The makers' quantized releases: each encoding, what is read in place, and what is refused."""

import json

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from mlxmoe.formats.huggingface import check_quantization
from tests.support import layouts, tiny
from tests.support.running import BACKENDS, refuses

# release: (what the experts run as, whether that is from the release's own files)
ENCODINGS = {
    "fp8": ("bfloat16", False),
    "fp8-static": ("bfloat16", False),
    "ct-fp8": ("bfloat16", False),
    "ct-int8": ("bfloat16", False),
    "ct-int4": ("4-bit affine, groups of 32", False),
    "ct-asymmetric": ("4-bit affine, groups of 64", False),
    "ct-packed-int8": ("8-bit affine, groups of 64", False),
    "nvfp4": ("nvfp4", True),
    "ct-nvfp4": ("nvfp4", True),
    "ct-mxfp4": ("mxfp4", True),
    "fp8-fp4": ("mxfp4", True),
}


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    from tests.support.published_files import Published

    return Published(tmp_path_factory.mktemp("releases"), "glm4.7-flash", seed=3)


@pytest.mark.torch
@pytest.mark.parametrize("release", ENCODINGS)
def test_encoding(published, release, home, tmp_path):
    from mlxmoe.hub.source import open_checkpoint

    folder, expected = published.release(release)
    encoding, is_in_place = ENCODINGS[release]
    assert str(open_checkpoint(folder).matrices["model.layers.1.mlp.switch_mlp.up_proj"].encoding) == encoding
    for backend in BACKENDS:
        with mlxmoe.load(folder, backend=backend, experts="streamed", dtype="float32") as model:
            tiny.assert_close(tiny.logits_of(model), expected)
    assert (home / "models").exists() != is_in_place
    if "nvfp4" not in release or mx.metal.is_available():  # MLX takes global scales only on a GPU
        convert(folder, tmp_path / "for mlx-lm", Recipe(), overwrite=False, report=lambda _: None)
        tiny.assert_close(tiny.reference_logits(tmp_path / "for mlx-lm"), expected)


def write_fp8(folder, relayout, block=128, **changes):
    def quantize(weights):
        weights = relayout(weights)
        for name in [name for name in weights if ".experts." in name]:
            *stack, rows, columns = weights[name].shape
            weights[name] = mx.to_fp8(weights[name] * 64)
            weights[f"{name}_scale_inv"] = mx.full((*stack, -(-rows // block), -(-columns // block)), 1 / 64)
        return weights

    tiny.write_model(folder, "qwen3_moe", dtype=mx.bfloat16, relayout=quantize, **changes)


@pytest.mark.parametrize("relayout", [layouts.one_tensor_each, layouts.fused])
def test_fp8_is_decoded_an_expert_at_a_time(tmp_path, relayout):
    experts, width = 64, 512
    write_fp8(tmp_path / "fp8", relayout, num_experts=experts, moe_intermediate_size=width, num_hidden_layers=1)
    said, before = [], mx.get_active_memory()
    mx.reset_peak_memory()
    convert(tmp_path / "fp8", tmp_path / "copy", Recipe(), overwrite=False, report=said.append)
    one_stack = experts * width * 64 * 2
    assert mx.get_peak_memory() - before < one_stack / 2
    assert any("decoded to bfloat16" in each.message for each in said if each.stage == "warning")
    assert np.isfinite(tiny.reference_logits(tmp_path / "copy")).all()


def test_scales_that_fit_no_blocks(tmp_path):
    write_fp8(tmp_path, layouts.one_tensor_each, block=24)
    with refuses(r"encoding of model.layers.0.mlp.experts.* is not supported: uint8 codes \[64, 64\] with float32"):
        mlxmoe.describe(tmp_path)


def compressed(**scheme):
    weights = dict(num_bits=4, type="int", symmetric=True) | scheme
    return dict(quant_method="compressed-tensors", format="pack-quantized", config_groups={"a": {"weights": weights}})


UNSUPPORTED = {
    "gptq": dict(quant_method="gptq"),
    "FP8 e5m2": dict(quant_method="fp8", fmt="e5m2"),
    "ModelOpt's W4A8_AWQ": dict(quant_method="modelopt", quant_algo="W4A8_AWQ"),
    "format marlin-24": compressed() | dict(format="marlin-24"),
    "format sparse-bitmask": compressed() | dict(sparsity_config={"format": "sparse-bitmask"}),
    "rotations": compressed() | dict(transform_config={"config_groups": {"u": {"type": "hadamard"}}}),
    "3-bit codes": compressed(num_bits=3),
    "asymmetric codes": compressed(symmetric=False) | dict(format="int-quantized"),
    "activation order": compressed(actorder="group"),
}


@pytest.mark.parametrize("encoding", UNSUPPORTED)
def test_the_config_alone_refuses_an_encoding_by_name(folder, encoding):
    config, settings = json.loads((folder / "config.json").read_text()), {"quantization_config": UNSUPPORTED[encoding]}
    with refuses(f"{encoding}.* not supported"):
        check_quantization({"model_type": "kimi_k25", "text_config": settings})
    (folder / "config.json").write_text(json.dumps(config | settings))
    with refuses(f"{encoding}.* not supported"):
        mlxmoe.load(folder)


def test_a_variant_of_a_family_is_not_called_damaged(tmp_path):
    tiny.write_model(tmp_path, relayout=lambda weights: {k: v for k, v in weights.items() if "q_norm" not in k})
    with refuses("lacks the tensor .*q_norm.weight. It is a variant of olmoe that is not supported"):
        mlxmoe.describe(tmp_path)
