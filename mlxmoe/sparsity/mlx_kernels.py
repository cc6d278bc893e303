"""Sparsity in MLX's operations. Choices stay on the device, so nothing waits for them."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from mlxmoe import machine
from mlxmoe.kernels.dtypes import HostArray, mlx_type
from mlxmoe.sparsity.hooks import Attention
from mlxmoe.sparsity.routers import Pair


def head_chooser(router: Pair, kept: int) -> Callable[[mx.array], mx.array]:
    """From the input of a layer's attention to the groups, [sequence, kept]."""
    weight, bias = map(mx.array, router)
    return lambda x: _best(mx.addmm(bias, x.reshape(len(x), -1), weight.T), kept)


def neuron_chooser(matrices: list[HostArray], dtype: str) -> Callable[[mx.array, int], mx.array]:
    """From that input and a count to the neurons that the batch shares. The matrices are kept in `dtype`."""
    weights = [mx.array(matrix).astype(mlx_type(dtype)) for matrix in matrices]
    mx.eval(weights)

    def choose(x: mx.array, count: int) -> mx.array:
        scores = x.reshape(len(x), -1).astype(weights[0].dtype)
        for weight in weights:
            scores = scores @ weight.T
        total = mx.maximum(scores.astype(mx.float32), 0).sum(axis=0)
        return _best(mx.where(total > 0, total, scores.max(axis=0)), count)  # as `choice.pooled`

    return choose


def attend(call: Attention, groups: mx.array) -> mx.array:
    """As `call.dense()`, with zeros for the other groups, whose keys and values are not touched."""
    # On a CPU gather_mm takes only float32, and a cast would copy the whole cache.
    if not isinstance(call.keys, mx.array) or not (machine.has_gpu() or call.keys.dtype == mx.float32):
        return _attend_to_copies(call, groups)
    places = groups + call.groups * mx.arange(len(groups), dtype=mx.uint32)[:, None]
    queries = (_by_group(call) * call.scale).astype(call.keys.dtype)
    scores = mx.gather_mm(queries, call.keys.swapaxes(-1, -2), places, places)
    if isinstance(call.mask, mx.array):
        is_boolean = call.mask.dtype == mx.bool_
        scores = mx.where(call.mask, scores, mx.finfo(scores.dtype).min) if is_boolean else scores + call.mask
    weights = mx.softmax(scores, axis=-1, precise=True).astype(call.values.dtype)
    return _among_zeros(call, groups, mx.gather_mm(weights, call.values, rhs_indices=places))


def mlp(up: Any, down: Any, dtype: str) -> Callable[[mx.array, mx.array], mx.array]:
    """down(relu(up(x))) with only some neurons. It keeps a copy of `down` in `dtype`, a row for each neuron."""
    matrix = down.weight
    if "scales" in down:
        matrix = mx.dequantize(matrix, down.scales, down.get("biases"), down.group_size, down.bits, down.mode)
    by_neuron = mx.contiguous(matrix.T.astype(mlx_type(dtype)))
    mx.eval(by_neuron)

    def run(x: mx.array, neurons: mx.array) -> mx.array:
        rows = {name: array[neurons] for name, array in up.parameters().items()}
        if "scales" in rows:
            parts = rows["weight"], rows["scales"], rows.get("biases")
            hidden = mx.quantized_matmul(x, *parts, group_size=up.group_size, bits=up.bits, mode=up.mode)
        else:
            hidden = x @ rows["weight"].T
        hidden = mx.maximum(hidden + rows["bias"] if "bias" in rows else hidden, 0)
        y = (hidden @ by_neuron[neurons]).astype(x.dtype)
        return y + down.bias if "bias" in down else y

    return run


def _attend_to_copies(call: Attention, groups: mx.array) -> mx.array:
    """For caches that cannot be multiplied where they lie: the chosen groups are copied out, and no others."""
    sequences = mx.arange(len(groups))[:, None]
    keys, values = tree_map(lambda held: held[sequences, groups], (call.keys, call.values))
    queries = _by_group(call)[sequences, groups].reshape(len(groups), -1, 1, call.queries.shape[-1])
    y = call.function(queries, keys, values, call.cache, call.scale, call.mask)
    return _among_zeros(call, groups, y.reshape(*groups.shape, -1, y.shape[-1]))


def _by_group(call: Attention) -> mx.array:
    """The queries as [sequence, group, head of the group, channel]."""
    return call.queries.reshape(len(call.queries), call.groups, -1, call.queries.shape[-1])


def _among_zeros(call: Attention, groups: mx.array, y: mx.array) -> mx.array:
    """[sequence, kept, head of the group, channel] to [sequence, head, 1, channel]."""
    zeros = mx.zeros((len(y), call.groups, *y.shape[2:]), y.dtype)
    return mx.put_along_axis(zeros, groups[..., None, None], y, axis=1).reshape(len(y), -1, 1, y.shape[-1])


def _best(scores: mx.array, count: int) -> mx.array:
    return mx.argpartition(-scores, count - 1, axis=-1)[..., :count]
