"""Stand-ins for the states of convolutions and recurrent layers, and for the functions that advance them."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.decoders.recorded.places import StatePlace
from mlxmoe.kernels.encodings import Shape
from mlxmoe.kernels.recording.primitives import Primitive
from mlxmoe.kernels.recording.steps import STATE_COLUMNS, Steps, Unrecordable, Value
from mlxmoe.kernels.recording.tape import Special, Tape
from mlxmoe.patches import override

OWN_WAY = "it keeps a state of its own kind"
_MAMBA = "mlx_lm.models.ssm"
# The libraries' functions that advance a state: each one's module and name, and the method that stands in for it.
FUNCTIONS = (
    ("mlx_lm.models.gated_delta", "gated_delta_ops", "gated_delta"),
    ("mlx_vlm.models.gated_delta", "gated_delta_ops", "gated_delta"),
    ("mlx_vlm.models.qwen3_5.gated_delta", "gated_delta_ops", "gated_delta"),
    (_MAMBA, "ssm_update", "mamba"),
    ("mlx_lm.models.bailing_hybrid", "recurrent_gla", "linear_attention"),
    ("mlx_lm.models.bailing_moe_linear", "recurrent_gla", "linear_attention"),
)


class State(Special):
    """What an entry of an `ArraysCache` holds before the token. It starts as zeros."""

    def __init__(self, steps: Steps, shape: Shape, place: StatePlace) -> None:
        self.steps = steps
        self.shape = shape
        self.place = place
        self.uses = 0

    def lower(self, primitive: Primitive, inputs: Sequence[Any]) -> Any:
        is_extended = primitive.name == "Concatenate" and len(inputs) == 2 and isinstance(inputs[1], Value)
        if is_extended and len(self.shape) == 3 and inputs[1].shape == (1, 1, self.shape[2]):
            return History(self, inputs[1])
        return super().lower(primitive, inputs)


@dataclass(frozen=True)
class Advanced(Special):
    """The state after this token."""

    state: State


@dataclass(frozen=True)
class History(Special):
    """A convolution's earlier inputs and this token's, [1, taps, channels]."""

    state: State
    x: Value

    def lower(self, primitive: Primitive, inputs: Sequence[Any]) -> Any:
        steps, (_, kept, channels) = self.state.steps, self.state.shape
        arguments = [tuple(each) if isinstance(each, Sequence) else each for each in primitive.arguments]
        if primitive.name == "Slice" and arguments == [(0, 1, 0), (1, kept + 1, channels), (1, 1, 1)]:
            return Advanced(self.state)
        is_depthwise = primitive.name == "Convolution" and arguments == [(1,), (0,), (0,), (1,), (1,), channels, False]
        if not is_depthwise or inputs[0] is not self or inputs[1].buffer or inputs[1].shape != (channels, kept + 1, 1):
            return super().lower(primitive, inputs)
        self.state.uses += 1
        numbers = steps.keep_state(kept * channels), kept + 1, inputs[1].array[..., 0].T
        return steps.add("convolve", [self.x], self.x.shape, numbers=numbers, purpose=self.state.place)


def use_plain_convolutions(twin: nn.Module) -> None:
    """mlx-vlm's Qwen3.5 layers spell out their convolution for one token of 16 bits, which `History` would not know."""
    for layer in twin.modules():
        if hasattr(layer, "_causal_conv1d_decode"):
            override(layer, _causal_conv1d_decode=lambda layer, x: layer.conv1d(x))


class Recurrence:
    """Stand-ins with the signatures of the libraries' functions. Arrays are [1, 1, head, channel]."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape

    def stand_ins(self) -> dict[int, Any]:
        """The methods, by the `id` of what they replace. A family that needs a module has imported it already."""
        found = {}
        for module, name, method in FUNCTIONS:
            function = getattr(sys.modules.get(module), name, None)
            if function is not None:
                found[id(function)] = getattr(self, method)
        return found

    def gated_delta(
        self,
        q: mx.array,
        k: mx.array,
        v: mx.array,
        g: mx.array,
        beta: mx.array,
        state: Any = None,
        mask: Any = None,
        state_steps: int | None = None,
    ) -> tuple[mx.array, mx.array]:
        if state_steps is not None:
            raise Unrecordable(OWN_WAY)
        return self._recur([q, k, v, g, beta], state, mask)

    def mamba(
        self,
        x: mx.array,
        A_log: mx.array,
        B: mx.array,
        C: mx.array,
        D: mx.array,
        dt: mx.array,
        dt_bias: mx.array,
        state: Any = None,
        time_step_limit: tuple[float, float] = (0.001, 100.0),
        mask: Any = None,
        lengths: Any = None,
    ) -> tuple[mx.array, mx.array]:
        dt = sys.modules[_MAMBA].compute_dt(dt, dt_bias, time_step_limit)
        y, state = self._recur([C, B, dt[..., None] * x, mx.exp(-mx.exp(A_log) * dt)], state, mask)
        return y + x * D[:, None], state

    def linear_attention(
        self, q: mx.array, k: mx.array, v: mx.array, g: mx.array, scale: float, h: Any = None, mask: Any = None
    ) -> tuple[mx.array, mx.array]:
        """Ling's and Ring's, whose arrays are [1, head, 1, channel]."""
        inputs = [x.swapaxes(1, 2) for x in (q * scale, k, v)]
        y, h = self._recur([*inputs, mx.exp(g)[None, None]], h, mask, keys_first=True)
        return y.swapaxes(1, 2), h

    def _recur(
        self, inputs: list[mx.array], state: mx.array | None, mask: Any, keys_first: bool = False
    ) -> tuple[mx.array, mx.array]:
        tape, shape = self._tape, inputs[2].shape
        (key_heads, key_size), (heads, value_size) = inputs[0].shape[2:], shape[2:]
        if mask is not None or shape[:2] != (1, 1):
            raise Unrecordable(OWN_WAY)
        kept, before = list(map(tape.keep, inputs)), None if state is None else tape.keep(state)

        def source() -> State:
            if before is None or not isinstance(found := tape.anything(before), State):
                raise Unrecordable(OWN_WAY)
            return found

        def write() -> Value:
            source().uses += 1
            start = tape.steps.keep_state(heads * key_size * -(-value_size // STATE_COLUMNS) * STATE_COLUMNS)
            values = list(map(tape.value, kept))
            place = source().place._replace(keys_first=keys_first)
            return tape.steps.add("recur", values, shape, numbers=(start, heads, key_heads), purpose=place)

        return tape.promise(shape, write), tape.promise((1, heads, value_size, key_size), lambda: Advanced(source()))
