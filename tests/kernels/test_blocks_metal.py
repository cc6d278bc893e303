"""The Metal kernels for GGUF's blocks, against the `gguf` package: on a GPU if there is one, or else on the shim."""

import re

import gguf
import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.mla import MultiLinear
from mlx_lm.models.switch_layers import SwiGLU

import mlxmoe
from mlxmoe import machine
from mlxmoe.bench import kernels as timing
from mlxmoe.cli import selftest
from mlxmoe.kernels.encodings import BLOCKS, Encoding
from mlxmoe.kernels.interface import ExpertMlp, ForwardContext, Projection
from mlxmoe.kernels.metal import blocks as block_kernels
from mlxmoe.kernels.metal import check, library
from mlxmoe.kernels.metal.blocks import KINDS, Blocks
from mlxmoe.kernels.mlx_backend import MlxBackend
from mlxmoe.kernels.samples import Sample, relative_error
from tests.support import llama_cpp, tiny
from tests.support.gguf_files import tiny_gguf, write_gguf
from tests.support.metal_shim import _metal_kernel, metal_source
from tests.support.real import GRANITE
from tests.support.running import needs_native, placements

pytestmark = [metal_source, pytest.mark.usefixtures("metal_kernel")]
on_the_shim = pytest.mark.skipif(machine.has_gpu(), reason="only the shim counts bytes")

WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_experts": 4, "num_hidden_layers": 1}


def sample(kind, shape, seed=0):
    """And the weights that it stands for."""
    encoding, rng = Encoding.of_blocks(kind), np.random.default_rng(seed)
    some = Sample.random(encoding, (512, encoding.block.weights), rng).parts["weight"]  # finding sound ones is slow
    data = some[rng.integers(0, 512, (*shape[:-1], shape[-1] // encoding.block.weights))].reshape(*shape[:-1], -1)
    decoded = gguf.dequantize(data, gguf.GGMLQuantizationType[kind]).astype(np.float64)
    return Sample(encoding, shape, {"weight": data}), decoded


def normal(*shape):
    return np.random.default_rng(1).standard_normal(shape, np.float32)


def floats(array):
    return np.array(array.astype(mx.float32))


@pytest.fixture
def dispatches(shim, monkeypatch):
    monkeypatch.setattr(shim, "dispatches", [])
    return shim.dispatches


def test_every_type_that_gguf_quantizes_to_has_a_decoder():
    assert {kind for kind in BLOCKS if re.fullmatch(r"Q[4-8]_[01]|Q._K|IQ.*|MXFP4", kind)} == set(KINDS)


@pytest.mark.parametrize("kind", KINDS)
def test_each_type(kind):
    """An odd number of blocks to a row leaves rows, and matrices, no better aligned than a block is."""
    weights, decoded = sample(kind, (3, 67, 3 * BLOCKS[kind].weights))
    blocks, dtype = Blocks(weights), (mx.float16, mx.bfloat16)[KINDS.index(kind) % 2]
    assert relative_error(blocks.decoded(mx.float32), decoded) < 1e-6

    x, slots = mx.array(normal(9, decoded.shape[-1]) / 8).astype(dtype), np.array([0, 0, 0, 1, 2, 2, 2, 2, 2])
    expected = np.einsum("ri,roi->ro", floats(x), decoded[slots])[:, None]
    for multiply in (blocks.by_vectors, blocks.by_rows):
        assert relative_error(floats(multiply(x, mx.array(slots))), expected) < (5e-4 if dtype == mx.float16 else 4e-3)


@pytest.mark.parametrize(("kind", "dtype"), [("Q4_K", "float32"), ("MXFP4", "bfloat16")])
def test_the_check_passes(kind, dtype):
    assert check.problem([Encoding.of_blocks(kind)], dtype) is None


@on_the_shim
def test_the_first_load_compiles_seven_kernels_for_a_type_and_running_compiles_no_more(tmp_path, shim, monkeypatch):
    programs, launch = set(), shim._run
    monkeypatch.setattr(shim, "_run", lambda name, *more: programs.add(name) or launch(name, *more))
    with mlxmoe.load(write(tmp_path, lambda _: "MXFP4"), backend="mlx", dtype="bfloat16") as model:
        assert len(programs) == 7
        for count in (1, 2, 9):
            model.forward(tiny.IDS[:count], model.new_cache())
    assert len(programs) == 7


@on_the_shim
@pytest.mark.parametrize("counts", [[49], [16, 16, 1], [1, 32, 0, 15, 17], [5, 1, 1, 1, 14, 2]], ids=str)
def test_a_matrix_is_decoded_once_for_each_16_of_its_rows(dispatches, counts):
    weights, decoded = sample("MXFP4", (len(counts), 16, 1024))
    slots = np.repeat(np.arange(len(counts)), counts)
    x = normal(len(slots), 1024)
    y = Blocks(weights).by_rows(mx.array(x), mx.array(slots))
    assert relative_error(y[:, 0], np.einsum("ri,roi->ro", x, decoded[slots])) < 1e-6
    tiles = sum(-(-count // 16) for count in counts)
    assert dispatches == [("mlxmoe_blocks_rows_MXFP4", tiles * weights.encoding.nbytes((16, 1024)))]


@on_the_shim
@pytest.mark.parametrize("rows", [2, 7, 8, 9, 16])
def test_a_few_rows_read_a_matrix_once_with_many_threadgroups(dispatches, shim, monkeypatch, rows):
    """The rows have a real model's length. One of 2,048 outputs has 16 times the threadgroups: 128."""
    launches, launch = [], shim._run
    monkeypatch.setattr(shim, "_run", lambda *given: launches.append(given[-1]) or launch(*given))
    weights, decoded = sample("Q4_K", (128, 2048))
    x = normal(1, rows, 2048)
    y = MlxBackend("float32").layer(None, weights, is_head=False)(mx.array(x))
    assert relative_error(y, x @ decoded.T) < 1e-5
    assert dispatches == [("mlxmoe_blocks_rows_Q4_K", weights.encoding.nbytes(weights.shape))]
    (sizes,) = launches
    assert np.prod(sizes[:3]) // np.prod(sizes[3:]) >= 128 // 16
    assert np.prod(sizes[3:]) >= 4 * 32


@pytest.mark.parametrize("slots", ["dense", "mapped", "pooled"])
def test_a_prefill_decodes_each_weight_once_into_a_bounded_buffer(monkeypatch, slots):
    buffers, submitted, lookup = [], [], Blocks.lookup
    monkeypatch.setattr(Blocks, "lookup", lambda *given: buffers.append(lookup(*given)) or buffers[-1])
    monkeypatch.setattr(block_kernels, "BUFFER_BYTES", 2 * 64 * 64 * 4)
    monkeypatch.delattr(Blocks, "by_rows")
    context = ForwardContext()
    context.submit = lambda tokens, arrays: submitted.append(len(buffers))
    backend, x = MlxBackend("float32", context), normal(150, 64)
    if slots == "dense":
        weights, decoded = sample("MXFP4", (300, 64))
        y, expected, used = backend.layer(None, weights, is_head=False)(mx.array(x)), x @ decoded.T, decoded.size
    else:
        count = 2 if slots == "mapped" else 5
        (wide, first), (narrow, second) = sample("MXFP4", (count, 64, 64)), sample("MXFP4", (count, 200, 64))
        kernel = backend.experts(ExpertMlp([Projection(wide)], mx.abs, Projection(narrow)))
        chosen = np.random.default_rng(0).integers(0, 2, (150, 1), np.uint32)
        places = chosen if slots == "mapped" else 4 - 3 * chosen
        y = kernel(mx.array(x), mx.array(chosen), None if slots == "mapped" else places)
        expected = np.einsum("tkf,tkdf->tkd", np.abs(np.einsum("td,tkfd->tkf", x, first[places])), second[places])
        used = 2 * (64 + 200) * 64
    assert relative_error(y, expected) < 1e-5
    assert sum(each.size for each in buffers) == used
    assert max(each.nbytes for each in buffers) <= block_kernels.BUFFER_BYTES
    assert submitted == list(range(1, len(buffers) + 1))


def test_a_prefill_without_logits_does_not_submit_the_head():
    context = ForwardContext()
    context.wants_logits = False
    context.submit = lambda tokens, arrays: pytest.fail("the head was submitted")
    MlxBackend("float32", context).layer(None, sample("MXFP4", (16, 64))[0], is_head=True)(mx.array(normal(64, 64)))


@pytest.mark.parametrize("tokens", [1, 32], ids=["vectors", "rows"])
@pytest.mark.parametrize("variant", ["bare", "biases", "mixed types"])
def test_experts(tokens, variant):
    kinds = ("MXFP4", "Q4_K" if variant == "mixed types" else "MXFP4", "MXFP4")
    stacks, (up, gate, down) = zip(*(sample(kind, (12, 256, 256), n) for n, kind in enumerate(kinds)), strict=True)
    biases = normal(3, 12, 256) * (variant == "biases")
    *gate_up, last = (Projection(w, mx.array(b) if b.any() else None) for w, b in zip(stacks, biases, strict=True))
    x, chosen = normal(tokens, 256) / 16, np.random.default_rng(0).integers(0, 12, (tokens, 2), np.uint32)
    y = MlxBackend("float32").experts(ExpertMlp(gate_up, SwiGLU(), last))(mx.array(x), mx.array(chosen))
    u, g = (np.einsum("td,tkfd->tkf", x, w[chosen]) + b[chosen] for w, b in zip((up, gate), biases, strict=False))
    expected = np.einsum("tkf,tkdf->tkd", u * g / (1 + np.exp(-g)), down[chosen]) + biases[2][chosen]
    assert relative_error(y, expected) < 1e-5


@pytest.mark.parametrize("is_decoding", [False, True], ids=["prefill", "decoding"])
def test_a_token_that_must_repeat_gets_the_same_bits_among_any_others(is_decoding):
    context = ForwardContext()
    context.must_repeat = True
    context.is_decoding = is_decoding
    up, gate, down = (Projection(sample("MXFP4", (3, 64, 64), seed)[0]) for seed in range(3))
    kernel = MlxBackend("float32", context).experts(ExpertMlp([up, gate], SwiGLU(), down))
    x, chosen = mx.array(normal(100, 64)), mx.array(np.random.default_rng(0).integers(0, 3, (100, 2), np.uint32))
    np.testing.assert_array_equal(kernel(x[7:8], chosen[7:8]), kernel(x, chosen)[7:8])


@pytest.mark.parametrize("shape", [(2, 3, 1, 64), (2, 1, 2, 64), (1, 3, 9, 64)], ids=str)
def test_latent_attentions_matrices(shape):
    weights, decoded = sample("MXFP4", (3, 64, 64))
    theirs, x = MultiLinear(64, 64, 3), mx.array(normal(*shape))
    theirs.weight = mx.array(decoded.astype(np.float32))
    ours = MlxBackend("float32").layer(theirs, weights, is_head=False)
    for transpose in (True, False):
        tiny.assert_close(np.array(ours(x, transpose)), np.array(theirs(x, transpose)), 1e-5)


def test_decoding_experts_is_two_kernels_that_mlx_can_trace(monkeypatch):
    """As `mx.compile` does on a GPU, where nothing may be evaluated."""
    monkeypatch.setattr(mx.fast, "metal_kernel", _metal_kernel)
    up, gate, down = (Projection(sample("Q8_0", (4, 32, 32))[0]) for _ in range(3))
    kernel, records = MlxBackend("float32").experts(ExpertMlp([up, gate], SwiGLU(), down)), []
    mx.export_function(records.append, lambda x, at: kernel(x, at), mx.ones((1, 32)), mx.array([[3, 1]], mx.uint32))
    names = [each["name"] for each in records if each["type"] == "primitive"]
    assert [name for name in names if name not in ("Reshape", "Squeeze")] == ["CustomKernel"] * 2


def mixed(name):
    """Q4_K's blocks are random and large, which in attention would magnify every rounding."""
    return "MXFP4" if re.search("down|attn|token_embd", name) else "Q4_K"


def write(folder, kind_of=mixed, family="olmoe", **changes):
    return write_gguf(folder / "model.gguf", *tiny_gguf(folder / "mlx", family, kind_of, **WIDE | changes))


def run(path, backend="mlx", **options):
    reports = []
    with mlxmoe.load(path, backend=backend, dtype="float32", on_progress=reports.append, **options) as model:
        return tiny.logits_of(model), [report.message for report in reports if report.stage == "warning"]


@needs_native
@pytest.mark.parametrize("family", ["olmoe", "llama"])
def test_a_whole_model_in_every_placement(tmp_path, home, monkeypatch, family):
    path = write(tmp_path, family=family)
    expected, _ = run(path, "native")
    for name in ("gather_qmm", "gather_mm", "quantized_matmul", "dequantize"):
        monkeypatch.delattr(mx, name)
    for placement in placements(path, backend="mlx") if family == "olmoe" else [{}]:
        logits, warnings = run(path, **placement)
        tiny.assert_close(logits, expected)
        assert not warnings
    assert not (home / "models").exists()
    assert mlxmoe.describe(path, backend="mlx").copy_bytes == 0


@on_the_shim
@pytest.mark.parametrize("experts", ["mapped", "streamed"])
def test_a_long_prefill_on_a_mac_multiplies_with_mlxs_kernels(mac, tmp_path, dispatches, experts):
    path = write(tmp_path, lambda _: "MXFP4")
    ids = np.random.default_rng(0).integers(6, 100, 400).tolist()
    expected = tiny.reference_logits(tmp_path / "mlx", [*ids, 7, 7])[:-2]
    with mlxmoe.load(path, dtype="float32", experts=experts) as model:
        dispatches.clear()
        tiny.assert_close(np.array(model.forward(ids, model.new_cache())), expected)
    assert {name for name, _ in dispatches if "blocks" in name} == {"mlxmoe_blocks_lookup_MXFP4"}


def test_a_whole_model_with_16_bit_activations(tmp_path):
    path = write(tmp_path, lambda _: "MXFP4")
    expected = tiny.reference_logits(tmp_path / "mlx")
    with mlxmoe.load(path, backend="mlx", dtype="bfloat16") as model:
        errors = np.abs(tiny.logits_of(model) - expected).max(axis=1) / np.abs(expected).max()
    assert np.median(errors) < 0.03  # rounding may send a token to another expert


@on_the_shim
@pytest.mark.parametrize("experts", ["mapped", "streamed"])
def test_a_decode_step_reads_each_active_weight_once(tmp_path, dispatches, experts):
    path = write(tmp_path)
    with mlxmoe.load(path, backend="mlx", dtype="float32", experts=experts) as model:
        model.forward(tiny.IDS, model.new_cache())
        model.forward([7], model.new_cache())  # so that its experts are there, and make one wave
        dispatches.clear()
        model.forward([7], model.new_cache())
    reader, expected = gguf.GGUFReader(path), 0
    for tensor in reader.tensors:
        if "_exps" in tensor.name:
            expected += tensor.data[0].nbytes * int(reader.fields["olmoe.expert_used_count"].contents())
        elif tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            expected += tensor.data[0].nbytes if "token_embd" in tensor.name else tensor.data.nbytes
    assert sum(fetched for _, fetched in dispatches) == expected
    assert len(dispatches) == 1 + 4 + 2 + 1  # the embedding, attention, the experts and the head


def test_a_verdict_is_remembered_for_one_system(tmp_path, monkeypatch):
    checked, measure, encodings = [], check.kernel_error, [Encoding.of_blocks("MXFP4")]
    monkeypatch.setattr(check, "kernel_error", lambda *case: checked.append(case) or measure(*case))
    monkeypatch.setattr(check, "setting", check.setting.__wrapped__)
    assert [check.problem(encodings, "float32") for _ in range(2)] == [None, None]
    assert len(checked) == 1
    monkeypatch.setattr(machine, "chip", lambda: "another")
    assert check.problem(encodings, "float32") is None
    assert len(checked) == 2
    (tmp_path / "file").touch()
    monkeypatch.setenv("MLXMOE_HOME", str(tmp_path / "file"))  # where nothing can be written
    assert check.problem(encodings, "float32") is None


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [("exponent - 1", "exponent - 2", "disagrees with the reference"), ("uint exp", "unit exp", "cannot run here")],
    ids=["wrong", "does not compile"],
)
def test_only_the_type_with_a_bad_kernel_is_converted(tmp_path, home, monkeypatch, metal_kernel, old, new, complaint):
    def spoilt(name, inputs, outputs, source, header):
        return metal_kernel(
            name, inputs, outputs, source, header=header.replace(old, new) if "MXFP4" in name else header
        )

    monkeypatch.setattr(mx.fast, "metal_kernel", spoilt)
    library.kernel.cache_clear()
    path = write(tmp_path)
    logits, (warning,) = run(path)
    assert re.match(f"NOT RUNNING MXFP4 AS STORED: the Metal kernel {complaint}", warning)
    tiny.assert_close(logits, tiny.reference_logits(tmp_path / "mlx"), 1e-3)
    (shard,) = home.glob("models/*/*.safetensors")
    converted = {name.split(".")[-2].removesuffix("_proj") for name in mx.load(str(shard))}
    assert converted == {"embed_tokens", *"qkvo", "down"}


def test_doctor_gives_errors_and_speeds_and_renews_the_verdict(home, monkeypatch):
    for name, value in {"EXPERTS": 8, "WIDTH": 64, "LAYERS": 1, "ROUNDS": 1}.items():
        monkeypatch.setattr(timing, name, value)
    (result,) = selftest.block_checks(["MXFP4"])
    assert result.passed
    assert re.fullmatch(r"errors (\S+e-0\d[,;] ){3}\S+ GB/s, and MLX's 4-bit affine \S+", result.detail)
    for record in home.glob("kernels/*"):
        record.write_text("nan")
    assert "disagrees" in check.problem([Encoding.of_blocks("MXFP4")], "float16")
    list(selftest.block_checks(["MXFP4"]))
    assert check.problem([Encoding.of_blocks("MXFP4")], "float16") is None
    monkeypatch.setitem(check.BOUNDS, "float16", 1e-9)
    assert not next(selftest.block_checks(["MXFP4"])).passed


@pytest.mark.long
def test_a_step_of_granite(made):
    path, results = llama_cpp.real_gguf(GRANITE, "Q4_K_M", made), []
    for backend in ("native", "mlx"):
        with mlxmoe.load(path, backend=backend, dtype="float32", experts="streamed", cache="300MB") as model:
            results.append(np.array(model.forward([1318], model.new_cache())))
    print(f"an error of {relative_error(*results):.1e}")
    tiny.assert_close(*results)
    assert mlxmoe.describe(path, backend="mlx").copy_bytes == 0
