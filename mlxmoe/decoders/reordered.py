"""A linear layer whose columns are stored in another order than the model's."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn
import numpy as np


class ReorderedLinear(nn.Module):
    """Reorders the input to match, so that the matrix is used as it is. It has no bias."""

    def __init__(self, stored: nn.Module, column_order: Sequence[int]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.stored = stored
        self._sources = mx.array(np.argsort(column_order))

    def __call__(self, x: mx.array) -> mx.array:
        runs = x.reshape(*x.shape[:-1], self._sources.size, -1)
        y: mx.array = self.stored(mx.take(runs, self._sources, axis=-2).reshape(x.shape))
        return y
