"""Stand-ins for mlx-lm's layers that hold matrices. They compute at once, rather than build a graph."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.switch_layers import SwiGLU

from mlxmoe.kernels.dtypes import Host
from mlxmoe.kernels.exl3 import Exl3
from mlxmoe.kernels.interface import ExpertMlp, ForwardContext, Projection, Weights
from mlxmoe.kernels.native.bridge import floats, integers, to_array
from mlxmoe.kernels.native.processor import Matrices, Mlp, Processor


class Linear(nn.Module):
    def __init__(self, cpu: Processor, weights: Weights, context: ForwardContext, dtype: Any, is_head: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._cpu, self._context, self._dtype, self._is_head = cpu, context, dtype, is_head
        self.matrix = Matrices(weights.encoding, weights.shape, [weights.on_host()])

    def __call__(self, x: mx.array) -> mx.array:
        return self.as_linear(x)

    def as_linear(self, x: mx.array) -> mx.array:
        self._context.check()
        if self._is_head and not self._context.wants_logits:
            return mx.zeros((*x.shape[:-1], self.matrix.rows), x.dtype)  # lazy, and never evaluated
        y = self._cpu.matmul(self.matrix, floats(x))
        if "bias" in self:
            y += floats(self["bias"])
        return to_array(y, x.dtype)

    def __getattr__(self, name: str) -> Any:
        # A few families reach into a layer for its weight; only they pay for the copy.
        if name == "weight" and name not in self:
            self[name] = to_array(self._decoded(), self._dtype)
        return super().__getattr__(name)

    def _decoded(self) -> Host:
        if isinstance(self.matrix.encoding, Exl3):  # a trellis has no rows to look up
            return self._cpu.matmul(self.matrix, np.eye(self.matrix.columns, dtype=np.float32)).T.copy()
        return self._cpu.lookup(self.matrix, integers(np.arange(self.matrix.rows)))


class Embedding(Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return to_array(self._cpu.lookup(self.matrix, integers(x)), self._dtype)


class MultiLinear(nn.Module):
    """Latent attention's matrix for each head. It takes x [..., heads or 1, tokens, channels]."""

    def __init__(self, cpu: Processor, weights: Weights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        heads, rows, columns = weights.shape
        stack = weights.on_host()
        self._cpu, self._heads = cpu, heads
        self._each = Matrices(weights.encoding, weights.shape, [{"weight": head} for head in stack["weight"]])
        self._all = Matrices(
            weights.encoding, (heads * rows, columns), [{"weight": stack["weight"].reshape(heads * rows, -1)}]
        )

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        if not transpose:  # blocks run along the other axis, so a prefill decodes them
            weights = self._cpu.lookup(self._all, integers(np.arange(self._all.rows).reshape(self._heads, -1)))
            return x @ to_array(weights, x.dtype)
        shape = (*x.shape[:-3], self._heads, x.shape[-2])
        heads = integers(np.broadcast_to(np.arange(self._heads)[:, None], shape))
        y = self._cpu.matmul(self._each, floats(mx.broadcast_to(x, (*shape, x.shape[-1]))), heads[..., None])
        return to_array(y.squeeze(-2), x.dtype)


class _GroupedProduct:
    def __init__(self, cpu: Processor, projection: Projection, matrices: Matrices) -> None:
        self._cpu, self.matrices = cpu, matrices
        self._bias = None if projection.bias is None else floats(projection.bias)
        self._scale = None if projection.scale is None else floats(projection.scale)

    def __call__(self, x: Host, experts: Host, slots: Host) -> Host:
        y = self._cpu.matmul(self.matrices, x, slots)
        if self._scale is not None:
            y *= self._scale[experts]
        if self._bias is not None:
            y += self._bias[experts]
        return y


class Experts:
    def __init__(self, cpu: Processor, mlp: ExpertMlp, matrices_of: Callable[[Weights], Matrices]) -> None:
        self._cpu, self._activation = cpu, mlp.activation
        projections = (*mlp.gate_up, mlp.down)
        *self._gate_up, self._down = (_GroupedProduct(cpu, each, matrices_of(each.weights)) for each in projections)
        self.fused: Mlp | None = None
        if type(mlp.activation) is SwiGLU and all(each.bias is None and each.scale is None for each in projections):
            up, gate, down = (matrices_of(each.weights).handles for each in projections)
            self.fused = Mlp(gate, up, down)

    def __call__(self, x: mx.array, experts: mx.array, slots: Host | mx.array | None = None) -> mx.array:
        chosen = integers(experts)
        places = chosen if slots is None else integers(slots).reshape(chosen.shape)
        inputs = floats(x)
        if self.fused:
            y = np.empty((*chosen.shape, self._down.matrices.rows), np.float32)
            self._cpu.mlp(self.fused, places, inputs, y)
            return to_array(y, x.dtype)
        hidden = []
        for product in self._gate_up:
            hidden.append(mx.array(product(inputs, chosen, places)))
        return to_array(self._down(floats(self._activation(*hidden)), chosen, places), x.dtype)
