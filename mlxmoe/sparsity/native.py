"""Sparsity in our C kernels, for the pauses of a recorded model. Arrays are [token, channel]."""

from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.dtypes import HostArray, mlx_type, numpy_type, to_host
from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.native import _kernels
from mlxmoe.kernels.native.bridge import floats
from mlxmoe.kernels.native.processor import Matrices, Processor
from mlxmoe.sparsity.choice import best, pooled
from mlxmoe.sparsity.plan import SparsityPlan

TURNED_AT_ONCE = 64  # rows, which then stay in the processor's cache


class NativeSparsity:
    """It does not keep the plan, which can take gigabytes."""

    def __init__(self, plan: SparsityPlan, model: Any, cpu: Processor) -> None:
        self._cpu, self._groups, self._budget = cpu, plan.groups, plan.neurons
        routers = {number: plan.routers.heads[number] for number in plan.sparse_attentions}
        self._head_routers = {number: (_plain(weight, "float32"), bias) for number, (weight, bias) in routers.items()}
        self._mlps = {n: _Mlp(cpu, model.layers[n], plan.neuron_router(n), plan.dtype) for n in plan.sparse_mlps}

    def choose_groups(self, layer: int, x: HostArray) -> HostArray:
        """[sequence, kept], from the input of the layer's attention."""
        weight, bias = self._head_routers[layer]
        return best(self._cpu.matmul(weight, x) + bias, self._groups)

    def feed_forward(self, layer: int, x: HostArray, attention_input: HostArray, is_decoding: bool) -> HostArray:
        mlp, count = self._mlps[layer], self._budget.kept(layer, len(x)) if is_decoding else None
        return mlp.sparse(x, mlp.choose(attention_input, count)) if count else mlp.dense(x)


class _Mlp:
    """down(relu(up(x))). It keeps the router, and a copy of `down` with a row for each neuron, in `dtype`."""

    def __init__(self, cpu: Processor, layer: Any, router: list[HostArray], dtype: str) -> None:
        self._cpu, self._up, self._down = cpu, layer.fc1.matrix, layer.fc2.matrix
        self._up_bias, self._down_bias = _bias(layer.fc1), _bias(layer.fc2)
        self._router = [_plain(_narrowed(matrix, dtype), dtype) for matrix in router]
        self._by_neuron = _turned(cpu, self._down, dtype)

    def choose(self, attention_input: HostArray, count: int) -> HostArray:
        """The neurons that the batch shares."""
        scores = attention_input
        for weight in self._router:
            scores = self._cpu.matmul(weight, scores)
        return best(pooled(scores), count)

    def sparse(self, x: HostArray, neurons: HostArray) -> HostArray:
        y = np.empty(x.shape, np.float32)
        matrices = self._up.handles[0], self._up_bias, self._by_neuron.handles[0]
        _kernels.chosen_mlp(self._cpu.handle, *matrices, neurons, x, y)
        return y + self._down_bias

    def dense(self, x: HostArray) -> HostArray:
        hidden = self._cpu.matmul(self._up, x)
        hidden += self._up_bias
        return self._cpu.matmul(self._down, np.maximum(hidden, 0, out=hidden)) + self._down_bias


def _bias(linear: Any) -> HostArray:
    return floats(linear["bias"]).copy() if "bias" in linear else np.zeros(linear.matrix.rows, np.float32)


def _turned(cpu: Processor, matrix: Matrices, dtype: str) -> Matrices:
    turned = np.empty((matrix.columns, matrix.rows), numpy_type(dtype))
    for first in range(0, matrix.rows, TURNED_AT_ONCE):
        rows = np.arange(first, min(first + TURNED_AT_ONCE, matrix.rows), dtype=np.int32)
        turned[:, first : first + len(rows)] = _narrowed(cpu.lookup(matrix, rows), dtype).T
    return _plain(turned, dtype)


def _narrowed(values: HostArray, dtype: str) -> HostArray:
    return to_host(mx.array(values).astype(mlx_type(dtype))).copy()


def _plain(values: HostArray, dtype: str) -> Matrices:
    return Matrices(Encoding.plain(dtype), values.shape, [{"weight": np.ascontiguousarray(values)}])
