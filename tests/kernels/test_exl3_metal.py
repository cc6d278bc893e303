"""The Metal kernels' own source: on a GPU if there is one, and otherwise (marked `metal_source`) on the shim."""

import mlx.core as mx
import numpy as np
import pytest

import mlxmoe
from mlxmoe.kernels.exl3 import MIXED, Exl3
from mlxmoe.kernels.metal import check, trellis
from mlxmoe.kernels.samples import Sample, relative_error
from tests.support import exl3_files, exl3_vectors, tiny
from tests.support.metal_shim import metal_source
from tests.support.running import placements

pytestmark = [metal_source, pytest.mark.usefixtures("metal_kernel")]


def test_every_vector(shared_data):
    for weights, x, y, *_ in exl3_vectors.cases(shared_data):
        assert relative_error(trellis.TrellisLinear(weights)(mx.array(x)), y) < 1e-5, weights.encoding


def test_a_row_is_exactly_what_it_would_be_alone():
    rng = np.random.default_rng(0)
    weights = Sample.random(Exl3.of(16, MIXED), (12, 130, 300), rng)
    multiply, x = trellis.Trellises(weights), rng.standard_normal((37, 300), np.float32)
    slots = np.sort(rng.integers(0, 12, 37))
    y = np.array(multiply(mx.array(x), None, mx.array(slots), shares=True))
    assert relative_error(y, np.einsum("ri,roi->ro", x, weights.decoded()[slots])) < 1e-5
    np.testing.assert_array_equal(multiply(mx.array(x), None, mx.array(slots), shares=False), y)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_check_passes(dtype):
    assert check.problem([Exl3.of(8, "mul1"), Exl3.of(16, MIXED)], dtype) is None


def _loaded(pair, **options):
    reports = []
    with mlxmoe.load(pair.coded, backend="mlx", dtype="float32", on_progress=reports.append, **options) as model:
        return tiny.logits_of(model), [report.message for report in reports if report.stage == "warning"]


def test_experts_of_every_rate_in_every_placement(tmp_path):
    def encoding_of(name, rng):  # each that is known beforehand has to be compiled
        return (exl3_files.any_encoding if ".experts." in name else exl3_files.four_bits)(name, rng)

    pair = exl3_files.write_pair(tmp_path, "qwen3_moe", encoding_of, packs_signs=0.3, num_hidden_layers=1)
    for placement in placements(pair.coded, backend="mlx"):
        logits, warnings = _loaded(pair, **placement)
        tiny.assert_close(logits, tiny.reference_logits(pair.decoded))
        assert not warnings


def test_slices_and_biases(tmp_path):
    sizes = dict(intermediate_size=300, attention_bias=True, mlp_bias=True, slice_width=128, num_hidden_layers=1)
    pair = exl3_files.write_pair(tmp_path, "llama", exl3_files.four_bits, **sizes)
    logits, warnings = _loaded(pair)
    tiny.assert_close(logits, tiny.reference_logits(pair.decoded))
    assert not warnings


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("window >> spare", "window >> 0", "disagrees with the reference"), ("int spare", "nit spare", "cannot run here")],
    ids=["wrong", "does not compile"],
)
def test_a_bad_kernel_is_announced_and_not_used(tmp_path, monkeypatch, metal_kernel, old, new, complaint):
    def spoilt(name, inputs, outputs, source, header):
        return metal_kernel(name, inputs, outputs, source.replace(old, new), header=header)

    monkeypatch.setattr(mx.fast, "metal_kernel", spoilt)
    pair = exl3_files.write_pair(tmp_path, "llama", exl3_files.four_bits)
    logits, warnings = _loaded(pair)
    assert complaint in warnings[0]
    tiny.assert_close(logits, tiny.reference_logits(pair.decoded), 0.06)
