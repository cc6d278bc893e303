"""The shim runs kernels that are known to work on Metal, and rejects what Metal would."""

import re
from pathlib import Path

import mlx.core as mx
import numpy as np
import pytest

from mlxmoe import machine
from mlxmoe.kernels.samples import relative_error
from tests.support.metal_shim import generate

pytestmark = pytest.mark.skip("this machine has Metal itself") if machine.has_gpu() else pytest.mark.metal_source

MLX_KERNELS = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"


@pytest.fixture
def run(shim):
    """Runs a kernel from x to y, which has an element for each thread. `i` is the thread's."""

    def run(source, x, threads=32, group=32, dtype=mx.float32, header="", **options):
        kernel = shim.metal_kernel("test", ["x"], ["y"], f"uint i = thread_position_in_grid.x;\n{source}", header)
        sizes = dict(output_shapes=[(threads,)], grid=(threads, 1, 1), threadgroup=(group, 1, 1))
        return np.array(kernel(inputs=[x], output_dtypes=[dtype], **sizes, **options)[0].astype(mx.float32))

    return run


def normal(*shape):
    return mx.array(np.random.default_rng(0).standard_normal(shape, np.float32))


def mlx_functions(file, *names):
    """Function templates from the installed MLX. The rest of their file needs more of Metal than the shim has."""
    templates = re.findall(r"^template <.*?^}$", (MLX_KERNELS / file).read_text(), re.MULTILINE | re.DOTALL)
    return "".join(next(each for each in templates if f" {name}(" in each) + "\n" for name in names)


@pytest.mark.parametrize(
    ("bits", "dtype", "bound"),
    [*((bits, mx.float32, 2e-6) for bits in (2, 3, 4, 5, 6, 8)), (4, mx.float16, 1e-3), (4, mx.bfloat16, 8e-3)],
    ids=str,
)
def test_mlxs_own_quantized_product(shim, bits, dtype, bound):
    functions = ("get_pack_factor", "get_bytes_per_pack", "load_vector", "qdot", "qmv_fast_impl")
    header = "constant int SIMD_SIZE = 32;\n" + mlx_functions("quantized.h", *functions)
    source = """qmv_fast_impl<T, 64, BITS>(w, scales, biases, x, y, inputs, outputs,
        threadgroup_position_in_grid, simdgroup_index_in_threadgroup, thread_index_in_simdgroup);"""
    kernel = shim.metal_kernel("qmv", ["w", "scales", "biases", "x", "inputs", "outputs"], ["y"], source, header)
    matrix, x = mx.split(normal(64 + 3, 1024).astype(dtype), [64])
    w, scales, biases = mx.quantize(matrix, 64, bits)
    (y,) = kernel(
        inputs=[w, scales, biases, x, 1024, 64],
        template=[("T", dtype), ("BITS", bits)],
        output_shapes=[(3, 64)],
        output_dtypes=[dtype],
        grid=(3 * 32, 64 // 8 * 2, 1),  # a threadgroup is two SIMD groups, and makes 8 outputs
        threadgroup=(32, 2, 1),
    )
    x, scales, biases, y = (each.astype(mx.float32) for each in (x, scales, biases, y))
    assert relative_error(y, np.array(mx.quantized_matmul(x, w, scales, biases, group_size=64, bits=bits))) < bound


def test_mlxs_own_softmax_works_only_with_its_barriers(shim):
    header = """enum { SOFTMAX_N_READS = 4 };
        template <typename T> struct Limits { static constexpr T min = -INFINITY, finite_min = -1e38f; };
        """ + mlx_functions("softmax.h", "softmax_exp", "softmax_single_row")
    source = """softmax_single_row<float>(x, y, width, threadgroup_position_in_grid.x,
        thread_position_in_threadgroup.x, thread_index_in_simdgroup, simdgroup_index_in_threadgroup);"""
    x = normal(4, 500)

    def error(header, x):
        kernel = shim.metal_kernel("softmax", ["x", "width"], ["y"], source, header)
        sizes = dict(output_shapes=[x.shape], output_dtypes=[x.dtype], grid=(4 * 128, 1, 1), threadgroup=(128, 1, 1))
        return relative_error(kernel(inputs=[x, 500], **sizes)[0], np.array(mx.softmax(x, axis=-1)))

    assert error(header, x) < 1e-6
    x *= 1000  # so that a wrong maximum overflows
    assert error(header, x) < 1e-6
    barriers = list(re.finditer(r"threadgroup_barrier\(.*\);", header))
    assert barriers
    for barrier in barriers:
        assert not error(header[: barrier.start()] + header[barrier.end() :], x) < 1e-3  # NaN counts


def test_the_source_is_what_mlx_prints(capfd):
    kernel = mx.fast.metal_kernel("test", ["x"], ["y"], "y[0] = x[0];")
    sizes = dict(output_shapes=[(1,)], output_dtypes=[mx.float32], grid=(1, 1, 1), threadgroup=(1, 1, 1))
    _, source = generate(kernel, [mx.ones(7)], **sizes, verbose=True)
    assert capfd.readouterr().out.split("```")[1].strip() == source.strip()


@pytest.mark.parametrize(
    ("template", "right", "wrong", "complaint"),
    [
        ("y[i] = *(const @ float *)x;", "constant", "device", "another address space"),
        ("y[i] = *reinterpret_cast<const @ float *>(x);", "constant", "device", "reinterpret_cast .* not allowed"),
        ("float v = 1; y[i] = *(@ float *)&v;", "thread", "threadgroup", "another address space"),
        ("threadgroup float v[1]; @ float *p = v; y[i] = *p = 1;", "threadgroup", "device", "cannot initialize"),
        ("@ v = x[0]; y[i] = v;", "float", "double", "poisoned"),
        ("bfloat16_t v = @(x[0]); y[i] = v;", "bfloat16_t", "float", "only explicitly"),
        ("y[i] = float4(x[0], @).x;", "0, float2(0)", "float2(0)", "wrong number of elements"),
        ("threadgroup float v[@]; v[i] = 1; simdgroup_barrier(mem_flags::mem_none); y[i] = v[0];", 8192, 8193, "KiB"),
        ("y[i] = 1; if (i == 31) y[i + @] = 1;", 0, 1, "out of bounds"),
        ("y[i] = x[i / @];", 32, 31, "out of bounds"),
        ("threadgroup float v[32]; v[i + @] = 1; y[i] = v[i];", 0, 1, "out of bounds"),
        ("y[i] = 1 + *(const constant ushort *)((const constant uchar *)x + @);", 0, 1, "misaligned"),
        ("if (i < @) y[i] = simd_max(1);\nelse y[i] = simd_min(1);", 32, 16, "diverged"),
    ],
    ids=["C cast", "C++ cast", "local", "threadgroup", "double", "bfloat", "vector", "memory",
         "store", "load", "shared store", "alignment", "divergence"],
)  # fmt: skip
def test_a_planted_error_is_rejected(run, template, right, wrong, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        run(template.replace("@", str(wrong)), mx.ones(1))
    np.testing.assert_array_equal(run(template.replace("@", str(right)), mx.ones(1)), 1)


def test_an_input_of_under_8_elements_is_not_in_device_memory(run):
    source = "const device float *p = x; y[i] = p[0];"
    np.testing.assert_array_equal(run(source, mx.ones(8)), 1)
    with pytest.raises(RuntimeError, match="cannot initialize a variable of type 'device"):
        run(source, mx.ones(7))


def test_a_threadgroup_has_at_most_1024_threads(run):
    np.testing.assert_array_equal(run("y[i] = x;", mx.array(1.0), 2048, 1024), 1)
    with pytest.raises(RuntimeError, match="1024 threads"):
        run("y[i] = x;", mx.array(1.0), 2048, 1025)


def test_what_is_never_written_is_nan(run):
    assert np.isnan(run("", mx.ones(1))).all()
    assert np.isnan(run("threadgroup float v[32]; if (i < 32) v[i] = 1; y[i] = v[i % 32];", mx.ones(1), 64)[32:]).all()
    np.testing.assert_array_equal(run("", mx.ones(1), init_value=3), 3)


def test_simd_operations_in_a_threadgroup_that_is_cut_short(run):
    x = np.random.default_rng(0).permutation(80).astype(np.float32)
    groups = np.split(x, [32, 64])
    for call, expected in {
        "simd_sum(x[i])": lambda lanes: np.full_like(lanes, lanes.sum()),
        "simd_min(x[i])": lambda lanes: np.full_like(lanes, lanes.min()),
        "simd_broadcast(x[i], 3)": lambda lanes: np.full_like(lanes, lanes[3]),
        "simd_shuffle(x[i], i % 32 ^ 15)": lambda lanes: lanes.reshape(-1, 16)[:, ::-1].ravel(),
        "simd_shuffle_down(x[i], 1)": lambda lanes: np.append(lanes[1:], lanes[-1] if len(lanes) == 32 else np.nan),
    }.items():
        y = run(f"y[i] = {call};", mx.array(x), 80, 64)
        np.testing.assert_array_equal(y, np.concatenate([expected(lanes) for lanes in groups]), call)


def test_vectors_and_blocks(run):
    blocks = np.zeros(32, [("scale", np.float16), ("codes", np.uint8, 4)])
    blocks["scale"], blocks["codes"] = np.arange(32) / 4, np.random.default_rng(0).integers(0, 256, (32, 4))
    header = "struct Block { half scale; packed_uchar4 codes; };\nconstant float STEPS[] = {1, 2, 3, 4};\n"
    source = """const device Block &block = ((const device Block *)x)[i];
        float4 steps = float4(float2(STEPS[1], STEPS[0]).yx, STEPS[2], STEPS[3]);
        y[i] = dot(float4(uchar4(block.codes) >> 4) - 8.0f, steps) * (block.scale * 0.5h);"""
    expected = ((blocks["codes"] >> 4) - 8.0) @ [1, 2, 3, 4] * blocks["scale"] / 2
    np.testing.assert_array_equal(run(source, mx.array(blocks.view(np.uint8)), header=header), expected)


@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16], ids=str)
def test_each_operation_rounds_to_its_type(run, dtype):
    x = normal(32).astype(dtype)
    y = run("y[i] = x[i] * x[i] + x[i];", x, dtype=dtype)
    np.testing.assert_array_equal(y, np.array((x * x + x).astype(mx.float32)))


def test_literals_are_floats(run):
    x = normal(32)
    np.testing.assert_array_equal(run("y[i] = x[i] * 0.1;", x), np.array(x) * np.float32(0.1))


@pytest.mark.parametrize(("copies", "strides"), [(True, [3, 1]), (False, [1, 4])])
def test_strided_inputs(shim, copies, strides):
    source = """uint3 at = thread_position_in_grid;
        y[at.y * x_shape[1] + at.x] = x[at.y * x_strides[0] + at.x * x_strides[1]];
        steps[at.y % x_ndim] = x_strides[at.y % x_ndim];"""
    kernel = shim.metal_kernel("copy", ["x"], ["y", "steps"], source, ensure_row_contiguous=copies)
    x = normal(3, 4).T
    outputs = dict(output_shapes=[x.shape, (2,)], output_dtypes=[x.dtype, mx.int32])
    y, steps = kernel(inputs=[x], **outputs, grid=(3, 4, 1), threadgroup=(2, 3, 1))
    np.testing.assert_array_equal(y, x)
    assert steps.tolist() == strides
