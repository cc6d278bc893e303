"""`dtype="float16"` for a bfloat16 checkpoint, which M1 and M2 run faster."""

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.utils import load_model

import mlxmoe
from mlxmoe.errors import ComputeError
from mlxmoe.kernels.dtypes import bfloat16_to_float16
from tests.support import tiny

PLACEMENTS = ["mapped", "streamed"]


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("quantized"), settings=tiny.mixed_widths, dtype=mx.bfloat16)


def test_every_bfloat16_is_converted_as_mlx_converts_it():
    bits = np.arange(1 << 16, dtype=np.uint16)
    ours = np.empty(len(bits), np.float16)
    bfloat16_to_float16(bits, ours)
    np.testing.assert_array_equal(ours, np.array(mx.array(bits).view(mx.bfloat16).astype(mx.float16)))


@pytest.mark.parametrize("experts", PLACEMENTS)
def test_a_step_takes_the_stacks_as_they_lie_in_large_command_buffers(mac, quantized, monkeypatch, experts):
    library, _ = load_model(quantized)
    library.set_dtype(mx.float16)
    expected = np.array(library(mx.array([[7]]))[0].astype(mx.float32))
    stacks, limits, gather, submit = [], set(), mx.gather_qmm, mx.async_eval

    def watched(x, *arrays, **options):
        stacks.append(arrays[:3])
        assert x.dtype == arrays[1].dtype == arrays[2].dtype == mx.float16
        return gather(x, *arrays, **options)

    monkeypatch.setattr(mx, "gather_qmm", watched)
    with mlxmoe.load(quantized, dtype="float16", experts=experts) as model:
        monkeypatch.setattr(
            mx, "async_eval", lambda *a: limits.add(mx.config.get("MLX_MAX_OPS_PER_BUFFER", 40)) or submit(*a)
        )
        tiny.assert_close(np.array(model.forward([7], model.new_cache())), expected, 2e-3)
    assert min(len(array) for arrays in stacks for array in arrays) >= 8  # not a copy of the two that were chosen
    assert limits == {400}


@pytest.mark.parametrize("experts", PLACEMENTS)
def test_a_scale_beyond_float16_is_an_error_and_only_if_float16_is_asked_for(mac, tmp_path, experts):
    def enlarged(weights):
        return {name: each * 1e8 if name.endswith("down_proj.scales") else each for name, each in weights.items()}

    folder = tiny.write_model(tmp_path, settings=tiny.mixed_widths, dtype=mx.bfloat16, relayout=enlarged)
    with mlxmoe.load(folder, experts=experts) as model:
        mlxmoe.generate(model, [7], max_tokens=1)
    with mlxmoe.load(folder, dtype="float16", experts=experts) as model, pytest.raises(ComputeError, match="float16"):
        mlxmoe.generate(model, [7], max_tokens=1)
