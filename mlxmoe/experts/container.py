"""Makes an expert layer's kernel from a store's weights and what is kept of mlx-lm's container."""

from collections.abc import Sequence

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.kernels.encodings import NVFP4_RANGE
from mlxmoe.kernels.interface import ExpertMlp, OnHalves, Projection, Weights


class Container:
    """The activation, and each projection's biases and global scales."""

    def __init__(self, container: nn.Module, names: Sequence[str]) -> None:
        layers = [container[name] for name in names]
        self._activation = container.activation
        self._biases = [n.get("bias") for n in layers]
        self._scales = [n["global_scale"][:, None] / NVFP4_RANGE if "global_scale" in n else None for n in layers]
        mx.eval(self._biases, self._scales)

    def mlp(self, weights: Sequence[Weights]) -> ExpertMlp:
        biases, scales, activation = self._biases, self._scales, self._activation
        if len(weights) < len(biases):  # up and gate are one product
            rows = weights[0].shape[1] // 2
            biases, scales = [_joined(biases[:2], rows, 0), biases[2]], [_joined(scales[:2], rows, 1), scales[2]]
            activation = OnHalves(activation)
        *gate_up, down = map(Projection, weights, biases, scales)
        return ExpertMlp(gate_up, activation, down)


def _joined(pair: Sequence[mx.array | None], rows: int, neutral: int) -> mx.array | None:
    given = [each for each in pair if each is not None]
    if not given:
        return None
    half = len(given[0]), rows
    joined = mx.concatenate([mx.broadcast_to(neutral if each is None else each, half) for each in pair], axis=1)
    mx.eval(joined)
    return joined
