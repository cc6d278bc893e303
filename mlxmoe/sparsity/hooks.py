"""Gets between one of mlx-lm's attention layers and the function that it attends with."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_map

from mlxmoe.patches import override, wrap_attention


@dataclass(frozen=True)
class Attention:
    """One call of that function. Arrays are [sequence, head, token, channel]."""

    x: mx.array  # what the layer was given, [sequence, token, D]
    queries: mx.array
    keys: Any  # an array; from a quantized cache, its codes, scales and biases
    values: Any
    cache: Any
    scale: float
    mask: Any
    function: Callable[..., mx.array]  # the back end's own

    @property
    def groups(self) -> int:
        return int((self.keys if isinstance(self.keys, mx.array) else self.keys[0]).shape[1])

    @property
    def key_count(self) -> int:
        return int((self.keys if isinstance(self.keys, mx.array) else self.keys[0]).shape[2])

    def own_values(self) -> mx.array:
        """The values of the queries' own tokens."""
        end = getattr(self.cache, "_idx", self.key_count)  # a sliding window's cache is a ring
        own = tree_map(lambda held: held[:, :, end - self.queries.shape[2] : end], self.values)
        if isinstance(own, mx.array):
            return own
        codes, scales, biases = own
        return mx.dequantize(codes, scales, biases, self.cache.group_size, self.cache.bits)

    def dense(self) -> mx.array:
        return self.function(self.queries, self.keys, self.values, self.cache, self.scale, self.mask)


def intercept(layer: nn.Module, attend: Callable[[Attention], mx.array]) -> None:
    """The layer will call `attend` in place of the function."""
    inputs: list[mx.array] = []

    def wrap(function: Callable[..., mx.array]) -> Callable[..., mx.array]:
        def stand_in(queries: mx.array, keys: Any, values: Any, cache: Any, scale: float, mask: Any) -> mx.array:
            return attend(Attention(inputs.pop(), queries, keys, values, cache, scale, mask, function))

        return stand_in

    wrap_attention(layer, wrap)
    wrapped = type(layer).__call__

    def call(self: nn.Module, x: mx.array, *arguments: Any, **keywords: Any) -> Any:
        inputs[:] = [x]
        return wrapped(self, x, *arguments, **keywords)

    override(layer, __call__=call)
