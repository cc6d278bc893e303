"""Every MoE family gives mlx-lm's logits, wherever its experts are."""

import re
from pathlib import Path

import mlx.core as mx
import mlx_lm.models
import pytest

import mlxmoe
from mlxmoe.convert.copies import convert
from mlxmoe.convert.recipe import Recipe
from tests.support import layouts, tiny
from tests.support.families import MAIN, OTHERS
from tests.support.running import BACKENDS, placements, refuses


def check_everywhere(folder, expected):
    for backend in BACKENDS:
        results = []
        for placement in placements(folder):
            with mlxmoe.load(folder, backend=backend, dtype="float32", **placement) as model:
                results.append(tiny.logits_of(model))
                assert bool(model.stats().bytes_read) == ("mapped" not in placement.values())
        tiny.assert_close(results[0], expected)
        tiny.assert_same(results[1], results[0])
        tiny.assert_same(results[2], results[0])


def without_tokenizer(folder):
    (folder / "tokenizer.json").unlink()  # loading it is most of a tiny model's time
    return folder


@pytest.mark.parametrize("quantized", [False, True], ids=["plain", "quantized"])
@pytest.mark.parametrize("family", MAIN)
def test_mlx_layout(tmp_path, family, quantized):
    settings = tiny.mxfp4_experts if family == "gpt_oss" else tiny.mixed_widths
    folder = without_tokenizer(tiny.write_model(tmp_path, family, settings if quantized else None, mx.bfloat16))
    check_everywhere(folder, tiny.reference_logits(folder))


@pytest.mark.parametrize("family", MAIN)
def test_original_layout_is_read_in_place(tmp_path, home, family):
    settings = tiny.mxfp4_experts if family == "gpt_oss" else None
    stacked = tiny.write_model(tmp_path / "mlx", family, settings)
    original = without_tokenizer(tiny.write_model(tmp_path / "hf", family, settings, relayout=layouts.ORIGINAL[family]))
    expected = tiny.reference_logits(stacked)
    tiny.assert_close(tiny.reference_logits(original), expected)
    check_everywhere(original, expected)
    assert not (home / "models").exists()


@pytest.mark.parametrize("family", MAIN)
def test_original_layout_converts_to_what_mlx_lm_loads(tmp_path, family):
    settings = tiny.mxfp4_experts if family == "gpt_oss" else None
    original = without_tokenizer(tiny.write_model(tmp_path / "hf", family, settings, relayout=layouts.ORIGINAL[family]))
    convert(original, tmp_path / "plain", Recipe(), overwrite=False, report=lambda _: None)
    tiny.assert_close(tiny.reference_logits(tmp_path / "plain"), tiny.reference_logits(original))
    convert(original, tmp_path / "quantized", Recipe(8, 4), overwrite=False, report=lambda _: None)
    with mlxmoe.load(original, bits=8, expert_bits=4, dtype="float32", experts="streamed") as model:
        tiny.assert_close(tiny.logits_of(model), tiny.reference_logits(tmp_path / "quantized"))


@pytest.mark.parametrize(
    ("family", "relayout"),
    [
        ("olmoe", layouts.fused),
        ("mixtral", lambda w: {k.replace("block_sparse_moe", "mlp"): v for k, v in layouts.fused(w).items()}),
        ("qwen3_next", lambda w: layouts.fused(layouts.zero_centred_norms(layouts.torch_convolutions(w)))),
        ("qwen3_5_moe", lambda w: layouts.one_tensor_each(layouts.qwen3_5(w))),
    ],
)
def test_layouts_that_mlx_lm_does_not_open(tmp_path, home, family, relayout):
    expected = tiny.reference_logits(tiny.write_model(tmp_path / "mlx", family))
    check_everywhere(without_tokenizer(tiny.write_model(tmp_path / "hf", family, relayout=relayout)), expected)
    assert not (home / "models").exists()


@pytest.mark.parametrize("family", OTHERS)
def test_other_families(tmp_path, family):
    folder = without_tokenizer(tiny.write_model(tmp_path, family))
    if family == "muse_spark" and not mx.metal.is_available():
        with refuses("No Metal"):
            mlxmoe.load(folder)
        pytest.skip("mlx-lm runs this family only on Metal")
    check_everywhere(folder, tiny.reference_logits(folder))


def test_no_family_is_left_out():
    files = Path(mlx_lm.models.__file__).parent.glob("*.py")
    with_experts = {path.stem for path in files if re.search(r"= Switch(GLU|MLP)\(", path.read_text("utf-8"))}
    assert with_experts
    assert with_experts <= {*MAIN, *OTHERS}
