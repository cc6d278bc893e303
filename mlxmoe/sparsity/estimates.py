"""What takes the place of a skipped head's output: its token's own value, scaled and shifted in each channel."""

import mlx.core as mx

from mlxmoe.sparsity.routers import Pair, Routers


class Estimate:
    """One layer's. It is made of MLX's operations, which a recording can follow."""

    def __init__(self, pair: Pair) -> None:
        self._scale, self._bias = map(mx.array, pair)  # [group, head of the group, channel]
        self.groups = len(self._scale)

    def fill(self, y: mx.array, is_kept: mx.array, values: mx.array, is_first: mx.array) -> mx.array:
        """y is [sequence, head, 1, channel], `is_kept` [sequence, group] and `values` [sequence, group, 1, channel]."""
        # A sequence's first token can attend only to itself. It becomes the attention sink, where an error costs most.
        estimated = mx.where(is_first.reshape(-1, 1, 1, 1), values, self._scale * values + self._bias)
        filled = mx.where(is_kept[..., None, None], y.reshape(estimated.shape), estimated.astype(y.dtype))
        return filled.reshape(y.shape)


def estimate_for(routers: Routers, layer: int) -> Estimate | None:
    return Estimate(routers.estimates[layer]) if routers.estimates else None
