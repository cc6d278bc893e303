"""A linear layer whose matrix is stored in slices."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.formats.checkpoint import Matrix
from mlxmoe.kernels.exl3 import Sliced


class SlicedLinear(nn.Module):
    def __init__(self, matrix: Matrix, make_layer: Callable[[nn.Module, Matrix], nn.Module]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        assert isinstance(matrix.encoding, Sliced)
        self.slices = [
            make_layer(nn.Linear(shape[1], shape[0], False), replace(matrix, encoding=each, shape=shape, parts=parts))
            for each, shape, parts in matrix.encoding.split(matrix.parts)
        ]
        ends = list(accumulate(shape[1] for shape in matrix.encoding.shapes))
        self._cuts = ends[:-1] if matrix.encoding.axis == 1 else None

    def __call__(self, x: mx.array) -> mx.array:
        if self._cuts is None:
            y = mx.concatenate([layer(x) for layer in self.slices], axis=-1)
        else:
            pieces = zip(self.slices, mx.split(x, self._cuts, axis=-1), strict=True)
            y = mx.stack([layer(piece) for layer, piece in pieces]).sum(axis=0)
        return y + self["bias"] if "bias" in self else y
