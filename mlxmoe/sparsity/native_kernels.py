"""Sparsity in our C kernels."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.dtypes import FLOAT_TYPES, Host, mlx_type, numpy_type, to_host, type_name
from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.native import _kernels
from mlxmoe.kernels.native.attention import _additive, _with_contiguous_rows
from mlxmoe.kernels.native.bridge import floats, to_array
from mlxmoe.kernels.native.processor import Matrices, Processor
from mlxmoe.sparsity.choice import best, pooled
from mlxmoe.sparsity.hooks import Attention
from mlxmoe.sparsity.kernels import attend_to_copies
from mlxmoe.sparsity.routers import Pair

TURNED_AT_ONCE = 64  # rows, which then stay in the processor's cache


class NativeKernels:
    def __init__(self, cpu: Processor) -> None:
        self._cpu = cpu

    def head_chooser(self, router: Pair, kept: int) -> Callable[[mx.array | Host], Host]:
        weight, bias = _plain(router[0], "float32"), router[1]

        def choose(x: mx.array | Host) -> Host:
            rows = floats(x) if isinstance(x, mx.array) else x
            return best(self._cpu.matmul(weight, rows.reshape(len(rows), -1)) + bias, kept)

        return choose

    def neuron_chooser(self, matrices: list[Host], dtype: str) -> Callable[[mx.array, int], Host]:
        weights = [_plain(_narrowed(matrix, dtype), dtype) for matrix in matrices]

        def choose(x: mx.array, count: int) -> Host:
            scores = floats(x).reshape(len(x), -1)
            for weight in weights:
                scores = self._cpu.matmul(weight, scores)
            return best(pooled(scores), count)

        return choose

    def attend(self, call: Attention, groups: Host) -> mx.array:
        if not isinstance(call.keys, mx.array):
            return attend_to_copies(call, mx.array(groups))
        values = call.values.astype(call.keys.dtype)
        mx.eval(call.queries, call.keys, values)
        q, k, v = floats(call.queries), _with_contiguous_rows(call.keys), _with_contiguous_rows(values)
        mask = None
        if isinstance(call.mask, mx.array):
            mask = np.broadcast_to(_additive(call.mask, k.shape[-2]), (*q.shape[:-1], k.shape[-2]))
        y = np.zeros((*q.shape[:-1], v.shape[-1]), np.float32)
        kind = FLOAT_TYPES.index(type_name(call.keys.dtype))
        _kernels.chosen_attention(self._cpu.handle, q, k, v, kind, call.scale, mask, groups, y)
        return to_array(y, call.queries.dtype)

    def mlp(self, up: Any, down: Any, dtype: str) -> Callable[[mx.array, Host], mx.array]:
        by_neuron = self._turned(down.matrix, dtype)
        inner, outer = (floats(layer["bias"]).copy() if "bias" in layer else None for layer in (up, down))

        def run(x: mx.array, neurons: Host) -> mx.array:
            y = np.empty(x.shape, np.float32)
            matrices = up.matrix.handles[0], inner, by_neuron.handles[0]
            _kernels.chosen_mlp(self._cpu.handle, *matrices, neurons, floats(x), y)
            return to_array(y if outer is None else y + outer, x.dtype)

        return run

    def _turned(self, matrix: Matrices, dtype: str) -> Matrices:
        turned = np.empty((matrix.columns, matrix.rows), numpy_type(dtype))
        for first in range(0, matrix.rows, TURNED_AT_ONCE):
            rows = np.arange(first, min(first + TURNED_AT_ONCE, matrix.rows), dtype=np.int32)
            turned[:, first : first + len(rows)] = _narrowed(self._cpu.lookup(matrix, rows), dtype).T
        return _plain(turned, dtype)


def _narrowed(values: Host, dtype: str) -> Host:
    return to_host(mx.array(values).astype(mlx_type(dtype))).copy()


def _plain(values: Host, dtype: str) -> Matrices:
    return Matrices(Encoding.plain(dtype), values.shape, [{"weight": np.ascontiguousarray(values)}])
