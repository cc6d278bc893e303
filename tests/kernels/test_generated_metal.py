"""The fused step's kernels, from their Metal source, against MLX's operations and mlx-lm's."""

from functools import partial

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models import gated_delta, ssm

from mlxmoe.kernels import reference
from mlxmoe.kernels.metal.generated import GeneratedKernel, columns_of
from mlxmoe.kernels.metal.sequences import Recurrence, ragged_attention
from mlxmoe.kernels.metal.stages import RunPlan
from mlxmoe.kernels.recording.steps import Value, fresh
from mlxmoe.kernels.recording.tape import Tape
from tests.support.metal_shim import metal_source
from tests.support.small_operations import FUNCTIONS

pytestmark = [metal_source, pytest.mark.usefixtures("metal_kernel")]


def recorded(function, *shapes):
    tape, inputs, kept = Tape(), list(map(fresh, shapes)), []
    tape.record(lambda: kept.append(tape.keep(function(*[tape.promise(x.shape, partial(Value, *x)) for x in inputs]))))
    output = tape.steps.whole(tape.value(*kept))
    return [operation for step in tape.steps.steps for operation in step.operations], inputs, output


def assert_kernel_does(function, *arrays):
    """Each array is [token, ...]. Returns the kernel's plan."""
    operations, inputs, output = recorded(function, *[array.shape[1:] for array in arrays])
    sources = {x.buffer: columns_of(number, x.buffer.size) for number, x in enumerate(inputs)}
    kernel = GeneratedKernel(operations, sources, [(output, mx.float32)], mx.bfloat16)
    (result,) = kernel(len(arrays[0]), [mx.array(arrays[number]) for number in kernel.inputs])
    expected = np.array([function(*map(mx.array, own)) for own in zip(*arrays, strict=True)])
    np.testing.assert_allclose(np.array(result).reshape(expected.shape), expected, rtol=2e-5, atol=3e-4)
    return RunPlan(operations, [output])


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("name", [name for name in FUNCTIONS if name != "rows"])  # whose product is not small
def test_a_kernel_does_what_mlx_does(name):
    assert_kernel_does(FUNCTIONS[name], *normal(2, 2, 3, 301))


@pytest.mark.parametrize("heads", [32, 40])
def test_heads_are_shared_between_threadgroups(heads):
    weights = mx.array(normal(128)).astype(mx.bfloat16).astype(mx.float32)
    mx.eval(weights)

    def norm_and_rope(q, position):
        q = mx.fast.rms_norm(q, weights, 1e-6)[:, None]
        return mx.fast.rope(q, 128, traditional=False, base=1e6, scale=1, offset=position[0].astype(mx.int32)) / 11

    plan = assert_kernel_does(norm_and_rope, normal(2, heads, 128), np.array([[3], [90]], np.float32))
    assert plan.threadgroups >= 8 and max(stage.turns(plan.threadgroups) for stage in plan.stages) <= heads * 128 / 8


def test_buffers_that_outgrow_threadgroup_memory():
    """The experts' weighted sum, the residual and the norm, twice over at the width of DeepSeek V3."""

    def layer_end(y, weights, x):
        x = mx.fast.rms_norm(x + (y * weights[:, None]).sum(0), None, 1e-6)
        return mx.fast.rms_norm(x + (y * x).sum(0), None, 1e-6)

    plan = assert_kernel_does(layer_end, normal(2, 8, 7168), normal(2, 8), normal(2, 7168))
    assert sum(buffer.size for buffer in plan.kept) > 8192


@pytest.mark.parametrize(("by_channel", "keys_first"), [(False, False), (True, True)])
def test_the_gated_delta_rule(by_channel, keys_first):
    rng = np.random.default_rng(1)
    shapes = (2, 45), (2, 45), (4, 7), (4, 45) if by_channel else (4,), (4,)
    arrays = [mx.array(rng.uniform(-0.3 * (n < 3), 0.3 + 0.7 * (n > 1), (2, 3, *s))) for n, s in enumerate(shapes)]
    state = mx.array(normal(2, 4, 7, 45))
    expected, expected_state = gated_delta.gated_delta_ops(*arrays, state)
    turned = (lambda x: x.swapaxes(2, 3)) if keys_first else (lambda x: x)
    y, next_state = Recurrence(4, 2, keys_first)(turned(state), *[array.reshape(6, -1) for array in arrays])
    np.testing.assert_allclose(y.reshape(expected.shape), expected, atol=1e-5)
    np.testing.assert_allclose(turned(next_state), expected_state, atol=1e-5)


@pytest.mark.parametrize(("is_latent", "has_sinks"), [(False, True), (True, False)])
def test_attention_for_unlike_lengths(is_latent, has_sinks):
    rng = np.random.default_rng(2)
    keys, values = (rng.standard_normal((120, 2, size), np.float32) for size in (72, 40))
    q = rng.standard_normal((3, 6, 1, 112 if is_latent else 72), np.float32) / 4
    sinks = rng.standard_normal(6, np.float32) if has_sinks else None
    spans = [[3, 4], [10, 27], [40, 117]]
    arrays = [mx.array(q), mx.array(keys), mx.array(values), mx.array(spans, mx.uint32)]
    y = ragged_attention(*arrays, mx.array(sinks) if has_sinks else None, is_latent)
    if is_latent:
        keys, values = np.concatenate([keys, values], axis=-1), keys
    for row, (start, end) in enumerate(spans):
        own = [x[start:end].swapaxes(0, 1)[None] for x in (keys, values)]
        expected = reference.attention(q[row : row + 1], *own, 1.0, np.zeros((1, end - start)), sinks)
        np.testing.assert_allclose(y[row], expected.reshape(-1), atol=1e-5)


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16])
def test_the_recurrence_against_mlx_lms_own_kernels(monkeypatch, dtype):
    monkeypatch.setattr(mx.metal, "is_available", lambda: True)
    monkeypatch.setattr(gated_delta, "_gated_delta_kernel", gated_delta._make_gated_delta_kernel())
    monkeypatch.setattr(ssm, "_ssm_kernel", ssm.make_ssm_kernel())
    rng = np.random.default_rng(3)
    q, k, v = (mx.array(rng.uniform(-0.3, 0.3, (2, 1, *shape))) for shape in ((2, 64), (2, 64), (4, 8)))
    decay, beta = mx.array(rng.uniform(0.1, 1, (2, 2, 1, 4)))
    state = mx.array(normal(2, 4, 8, 64)).astype(dtype)

    def assert_ours_gives(expected, *inputs):
        results = Recurrence(4, 2, False)(state, *[x.reshape(2, -1) for x in inputs])
        for result, right in zip(results, expected, strict=True):
            step = 0 if right.dtype == mx.float32 else 2**-7
            np.testing.assert_allclose(result.reshape(right.shape).tolist(), right.tolist(), rtol=step, atol=1e-5)

    assert_ours_gives(gated_delta.gated_delta_kernel(q, k, v, decay, beta, state), q, k, v, decay, beta)
    zeros = mx.zeros(4)
    step = ssm.compute_dt(beta, zeros, (0, 9))
    expected = ssm.ssm_update_kernel(v, zeros, k, q, zeros, beta, zeros, state, (0, 9))
    assert_ours_gives(expected, q, k, step[..., None] * v, mx.exp(-step))
