"""Programs on each instruction set, against MLX and NumPy: here, and (marked `toolchain`) under emulators."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.gated_delta import gated_delta_ops

from mlxmoe.kernels import reference
from mlxmoe.kernels.dtypes import FLOAT_TYPES
from mlxmoe.kernels.samples import relative_error
from mlxmoe.kv.host import HostCache
from tests.kernels.test_native import start  # noqa: F401

from mlxmoe.kernels.native.processor import Processor  # isort: skip
from mlxmoe.kernels.native.program import Frame, Program, Segment
from mlxmoe.kernels.recording.layout import BufferLayout
from mlxmoe.kernels.recording.steps import CachedShape, Steps, Unrecordable, Value, fresh
from mlxmoe.kernels.recording.tape import Tape
from tests.support.small_operations import FUNCTIONS

# ruff: noqa: F811


def run(cpu, steps, inputs, output, arrays, segments=None, dtype="float32", groups=None):
    """`arrays` has [token, ...] for each input."""
    buffers, result = [x.buffer for x in inputs], steps.whole(output)
    layout = BufferLayout(steps.steps, buffers, [result])
    segments = segments or [Segment(len(arrays[0]), [], None, None)]
    frame = Frame(cpu, Program(steps, layout), segments, layout.width(), dtype)
    for buffer, array in zip(buffers, arrays, strict=True):
        frame[buffer][:] = array.reshape(len(array), -1)
    frame.run(0, len(steps.steps), groups)
    return frame[result].reshape(-1, *output.shape)


def replayed(cpu, function, *arrays):
    tape, inputs, kept = Tape(), [fresh(array.shape[1:]) for array in arrays], []
    tape.record(lambda: kept.append(tape.keep(function(*[tape.promise(x.shape, partial(Value, *x)) for x in inputs]))))
    return run(cpu, tape.steps, inputs, tape.value(*kept), arrays)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_recording_does_what_mlx_does(start, name):
    a, b = np.random.default_rng(0).standard_normal((2, 9, 3, 301), np.float32)
    expected = np.array([FUNCTIONS[name](mx.array(x), mx.array(y)) for x, y in zip(a, b, strict=True)])
    np.testing.assert_allclose(replayed(start(True), FUNCTIONS[name], a, b), expected, rtol=2e-5, atol=3e-4)


@pytest.mark.parametrize(
    ("function", "reason"),
    [(mx.cumsum, "Scan"), (lambda x: x if x[0] > 0 else -x, "traced"), (lambda x: x.astype(mx.int32) * 3, "integers")],
)
def test_what_a_program_cannot_do_is_refused(function, reason):
    with pytest.raises(Unrecordable, match=reason):
        replayed(None, function, np.ones((1, 4)))


@pytest.mark.parametrize("by_channel", [False, True])
def test_the_gated_delta_rule_in_pieces(start, by_channel):
    rng, steps = np.random.default_rng(1), Steps()
    shapes = (2, 19), (2, 19), (4, 41), (4, 19) if by_channel else (4,), (4,)
    arrays = [rng.uniform(-0.3 * (number < 3), 0.3 + 0.7 * (number > 1), (9, *s)) for number, s in enumerate(shapes)]
    inputs = list(map(fresh, shapes))
    y = steps.add("recur", inputs, (4, 41), numbers=(steps.keep_state(4 * 19 * 64), 4, 2))
    state, between = np.zeros((2, steps.state_size), np.float32)
    segments = [Segment(4, [], state, between), Segment(5, [], between, state)]
    expected, _ = gated_delta_ops(*[mx.array(array[None]) for array in arrays])
    np.testing.assert_allclose(run(start(True), steps, inputs, y, arrays, segments), expected[0], atol=1e-5)


def test_a_convolution_in_pieces(start):
    rng, steps, x = np.random.default_rng(2), Steps(), fresh((515,))
    weights, inputs = rng.standard_normal((4, 515), np.float32), rng.standard_normal((7, 515), np.float32)
    y = steps.add("convolve", [x], x.shape, numbers=(steps.keep_state(3 * 515), 4, weights))
    state = np.zeros(steps.state_size, np.float32)
    segments = [Segment(count, [], state, state) for count in (2, 1, 4)]
    expected = sum(np.pad(inputs, ((3, 0), (0, 0)))[tap : tap + 7] * weights[tap] for tap in range(4))
    np.testing.assert_allclose(run(start(True), steps, [x], y, [inputs], segments), expected, atol=1e-5)


def attend(cpu, q, k, v, bits=0, window=0, dtype="float32", held=0, groups=None, sinks=-1):
    """Of [token, head, channel]. It also gives the cache."""
    steps, inputs = Steps(), [fresh(array.shape[1:]) for array in (q, k, v)]
    steps.cached += [CachedShape(*array.shape[1:], bits, 32) for array in (k, v)]
    for number in (0, 1):
        steps.add("append", [inputs[1 + number]], numbers=[number])
    y = steps.add("attend", inputs[:1], (q.shape[1], v.shape[2]), numbers=(0, 1, window, sinks))
    cache = HostCache(steps.cached, dtype)
    cache.make_room(len(q))
    segment = Segment(len(q), [(layer, held) for layer in cache.layers], None, None)
    return run(cpu, steps, inputs, y, [q, k, v], [segment], dtype, groups), cache


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
def test_attention(start, dtype):
    rng, cpu = np.random.default_rng(4), start(False)
    for tokens, key_size, value_size in [(1, 64, 64), (151, 128, 128), (10, 13, 5), (100, 80, 72)]:
        key_heads, sharing = map(int, rng.integers(1, 4, 2))
        shapes = (key_heads * sharing, key_size), (key_heads, key_size), (key_heads, value_size)
        arrays = [mx.array(rng.normal(size=(tokens, *shape))).astype(getattr(mx, dtype)) for shape in shapes]
        q, k, v = (np.array(array.astype(mx.float32)) for array in arrays)
        sinks = rng.standard_normal(q.shape[1], np.float32) if tokens % 2 == 0 else None
        options = {"dtype": dtype} | ({} if sinks is None else {"sinks": sinks})
        y, _ = attend(cpu, q / 4, k, v, **options)
        mask = np.triu(np.full((tokens, tokens), -np.inf), 1)
        expected = reference.attention(*(x.swapaxes(0, 1)[None] for x in (q, k, v)), 0.25, mask, sinks)
        assert relative_error(y.swapaxes(0, 1), expected[0]) < 1e-5
        np.testing.assert_array_equal(attend(cpu, q[:3] / 4, k[:3], v[:3], **options)[0], y[:3])


@pytest.mark.parametrize(("bits", "window"), [(0, 5), (0, 70), (2, 0), (3, 9), (4, 0), (5, 0), (6, 0), (8, 0)])
def test_windows_and_quantized_caches(start, bits, window):
    rng = np.random.default_rng(3)
    q, k, v = (rng.standard_normal((90, *shape), np.float32) for shape in ((6, 32), (2, 32), (2, 64)))
    y, _ = attend(start(True), q / 4, k, v, bits, window)
    if bits:
        k, v = (np.array(mx.dequantize(*mx.quantize(mx.array(x), 32, bits), 32, bits)) for x in (k, v))
    ago = np.subtract.outer(np.arange(90), np.arange(90))
    mask = np.where((ago >= 0) & (ago < (window or 90)), 0, -np.inf)
    expected = reference.attention(*(x.swapaxes(0, 1)[None] for x in (q, k, v)), 0.25, mask, None)
    np.testing.assert_allclose(y.swapaxes(0, 1), expected[0], atol=1e-4)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_cache_holds_values_rounded_to_nearest(dtype):
    rng, ones = np.random.default_rng(0), np.ones((1, 1, 8))
    edges = [0, 65504, 65519.9, 65520, 1e30, np.inf, np.nan, 2**-24, 2**-25, 3 * 2**-25, 2**-14, 1 + 2**-11, 1 + 2**-8]
    values = np.array([*edges, *rng.standard_normal(499) * 10 ** rng.uniform(-9, 5, 499)], np.float32)
    _, cache = attend(Processor(1, False), ones, ones, values[None, None], dtype=dtype)
    expected = np.array(mx.array(values).astype(getattr(mx, dtype)).astype(mx.float32))
    np.testing.assert_array_equal(reference.widen(cache.layers[1][0, 0, 0], dtype), expected)


def test_sizes_that_disagree_are_refused():
    cpu, ones = Processor(1, False), np.ones((1, 2, 8))
    for held in (-1, 256):
        with pytest.raises(ValueError, match="no room"):
            attend(cpu, ones, ones, ones, held=held)
    with pytest.raises(ValueError, match="do not match"):
        attend(cpu, np.ones((1, 3, 8)), ones, ones)
    for group in (-1, 2):
        with pytest.raises(ValueError, match="no such key head"):
            attend(cpu, ones, ones, ones, groups=np.array([[group]], np.int32))
    steps, x = Steps(), fresh((8,))
    beyond = x.viewed(np.lib.stride_tricks.as_strided(x.array, (9,)))
    with pytest.raises(ValueError, match="do not match"):
        run(cpu, steps, [x], steps.map("exp", beyond), [np.ones((1, 8))])
