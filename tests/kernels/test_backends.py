import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest

import mlxmoe
from mlxmoe import machine
from mlxmoe.kernels import native
from tests.support import tiny
from tests.support.running import every_backend, needs_native, placements, refuses


def test_missing_kernels_are_never_silent(olmoe, monkeypatch):
    monkeypatch.setattr(native, "problem", lambda: "The native kernels were not built.")
    with refuses("not built"):
        mlxmoe.load(olmoe, backend="native")
    if not machine.has_gpu():
        with pytest.warns(RuntimeWarning, match="SLOWER"), mlxmoe.load(olmoe) as model:
            assert model.stats().backend == "mlx"


@needs_native
def test_the_native_back_end_leaves_mlx_lm_alone(olmoe):
    before = tiny.reference_logits(olmoe)
    originals = (mx.stack, mx.fast.rms_norm, nn.RMSNorm.__call__)
    with mlxmoe.load(olmoe, backend="native") as model:
        tiny.logits_of(model)
        np.testing.assert_array_equal(tiny.reference_logits(olmoe), before)
        assert originals == (mx.stack, mx.fast.rms_norm, nn.RMSNorm.__call__)


@every_backend
@pytest.mark.parametrize("dtype", [None, "bfloat16", "float16"])
@pytest.mark.parametrize("settings", [None, tiny.mixed_widths], ids=["plain", "quantized"])
def test_rounded_activations(tmp_path, backend, dtype, settings):
    folder = tiny.write_model(tmp_path, "qwen2_moe", settings, mx.bfloat16)
    expected, results = tiny.reference_logits(folder), []
    for placement in placements(folder):
        with mlxmoe.load(folder, backend=backend, dtype=dtype, **placement) as model:
            cache = model.new_cache()
            parts = [tiny.IDS[:32], *([token] for token in tiny.IDS[32:])]
            results.append(np.concatenate([model.forward(part, cache) for part in parts]))
        errors = np.abs(results[-1] - expected).max(axis=1) / np.abs(expected).max()
        # Medians, because rounding may send a token to another expert.
        assert np.median(errors[:32]) < 0.03
        assert np.median(errors[32:]) < 0.03
        assert machine.has_gpu() or np.array_equal(results[-1], results[0])


@needs_native
def test_native_logits_do_not_depend_on_threads_or_chunks(tmp_path):
    folder = tiny.write_model(tmp_path, "granitemoe", tiny.mixed_widths)
    with mlxmoe.load(folder, backend="native", threads=1) as model:
        whole = model.forward(tiny.IDS, model.new_cache())
    with mlxmoe.load(folder, backend="native", threads=3) as model:
        cache = model.new_cache()
        np.testing.assert_array_equal(np.concatenate([model.forward([token], cache) for token in tiny.IDS]), whole)


@every_backend
def test_nvfp4_global_scales(tmp_path, backend):
    """MLX has these only on a GPU, so the reference is the same weights dequantized."""
    weights, plain = mx.load(str(tiny.write_model(tmp_path / "source") / "model.safetensors")), {}
    for name in [name for name in weights if "switch_mlp" in name]:
        largest = mx.abs(weights[name]).max(axis=(1, 2))
        each = [mx.quantize(w, mode="nvfp4", global_scale=g) for w, g in zip(weights[name], largest, strict=True)]
        decoded = [
            mx.dequantize(*q, mode="nvfp4", global_scale=g, dtype=mx.float32)
            for q, g in zip(each, largest, strict=True)
        ]
        plain[name] = mx.stack(decoded)
        weights[name], weights[name.replace("weight", "scales")] = (
            mx.stack(list(part)) for part in zip(*each, strict=True)
        )
        weights[name.replace("weight", "global_scale")] = largest
    config = tiny.config_of("olmoe")
    floats = {name: plain.get(name, value) for name, value in weights.items() if "scale" not in name}
    expected = tiny.reference_logits(tiny.save(tmp_path / "plain", config, floats))
    with mlxmoe.load(
        tiny.save(tmp_path / "nvfp4", config, weights), backend=backend, dtype="float32", cache="20kB"
    ) as model:
        tiny.assert_close(tiny.logits_of(model), expected)
