"""Stand-ins for mlx-lm's layers that hold matrices. They compute at once, rather than build a graph."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.exl3 import Exl3
from mlxmoe.kernels.interface import ExpertMlp, ForwardContext, Weights
from mlxmoe.kernels.native import _kernels
from mlxmoe.kernels.native.bridge import floats, integers, to_array
from mlxmoe.kernels.native.processor import Matrices, Processor
from mlxmoe.kernels.native.program import Program
from mlxmoe.kernels.recording.layout import BufferLayout
from mlxmoe.kernels.recording.steps import Value, fresh
from mlxmoe.kernels.recording.tape import Tape


class Linear(nn.Module):
    replaces: type[nn.Module] = nn.Linear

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

    def _decoded(self) -> HostArray:
        if isinstance(self.matrix.encoding, Exl3):  # a trellis has no rows to look up
            return self._cpu.matmul(self.matrix, np.eye(self.matrix.columns, dtype=np.float32)).T.copy()
        return self._cpu.lookup(self.matrix, integers(np.arange(self.matrix.rows)))


class Embedding(Linear):
    replaces = nn.Embedding

    def __call__(self, x: mx.array) -> mx.array:
        return to_array(self._cpu.lookup(self.matrix, integers(x)), self._dtype)


class MultiLinear(nn.Module):
    """Latent attention's matrix for each head. It takes x [..., heads or 1, tokens, channels]."""

    def __init__(self, cpu: Processor, weights: Weights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        stack = {name: _with_packed_rows(part) for name, part in weights.on_host().items()}
        heads = [{name: part[head] for name, part in stack.items()} for head in range(weights.shape[0])]
        self._cpu, self.matrix = cpu, Matrices(weights.encoding, weights.shape, heads)

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        heads = range(len(self.matrix.handles))
        if not transpose:  # groups run along the other axis, so a prefill decodes them
            rows = integers(np.arange(self.matrix.rows))
            return x @ to_array(np.stack([self._cpu.lookup(self.matrix, rows, head) for head in heads]), x.dtype)
        shape = (*x.shape[:-3], len(heads), x.shape[-2])
        which = integers(np.broadcast_to(np.array(heads)[:, None], shape))
        y = self._cpu.matmul(self.matrix, floats(mx.broadcast_to(x, (*shape, x.shape[-1]))), which[..., None])
        return to_array(y.squeeze(-2), x.dtype)


def _with_packed_rows(part: HostArray) -> HostArray:
    return part if part.strides[-1] == part.itemsize else np.ascontiguousarray(part)


class Experts:
    def __init__(self, cpu: Processor, mlp: ExpertMlp, matrices_of: Callable[[Weights], Matrices]) -> None:
        tape, kept = Tape(), []
        hidden = [fresh((1, each.weights.shape[-2])) for each in mlp.gate_up]

        def activate() -> None:
            kept.append(tape.keep(mlp.activation(*[tape.promise(x.shape, partial(Value, *x)) for x in hidden])))

        tape.record(activate)
        buffers = [tape.steps.whole(x) for x in (*hidden, tape.value(*kept))]
        layout = BufferLayout(tape.steps.steps, buffers[:-1], buffers[-1:])
        self._cpu, self._activation = cpu, Program(tape.steps, layout)
        self._width = mlp.down.weights.shape[-2]
        self._projections = [
            (matrices_of(each.weights).handles, _table(each.scale), _table(each.bias), layout.in_rows[buffer])
            for each, buffer in zip((*mlp.gate_up, mlp.down), buffers, strict=True)
        ]

    def __call__(self, x: mx.array, experts: mx.array, slots: HostArray | mx.array | None = None) -> mx.array:
        chosen = integers(experts)
        y = np.empty((*chosen.shape, self._width), np.float32)
        self.fill(floats(x), chosen, chosen if slots is None else integers(slots), y)
        return to_array(y, x.dtype)

    def fill(self, x: HostArray, chosen: HostArray, slots: HostArray, y: HostArray) -> None:
        """y [tokens, k, D] gets the outputs of the experts whose slots [tokens, k] are not negative."""
        _kernels.experts(self._cpu.handle, self._projections, self._activation.handle, chosen, slots, x, y)


def _table(values: mx.array | None) -> HostArray | None:
    return None if values is None else floats(values)
