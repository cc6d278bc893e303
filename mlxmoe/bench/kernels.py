"""Times a decode step's experts on the `mlx` back end, in one encoding, with random weights."""

import time
from collections.abc import Mapping

import mlx.core as mx
import numpy as np
from mlx_lm.models.switch_layers import SwiGLU

from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.interface import ExpertMlp, Projection
from mlxmoe.kernels.metal.blocks import KINDS
from mlxmoe.kernels.mlx_backend import MlxBackend
from mlxmoe.kernels.reencode import in_mlx
from mlxmoe.kernels.samples import Sample

AFFINE = Encoding("affine", 4, 64, "float16")  # what most MLX models are in
EXPERTS, WIDTH = 64, 1536  # 450 million weights, which no GPU's cache holds
CHOSEN = 8
LAYERS = 32  # in one submission, so that its cost is lost among them
ROUNDS = 5


def expert_seconds(encoding: Encoding) -> float:
    """For one expert's three matrices."""
    some = Sample.random(encoding, (1, 8, WIDTH), np.random.default_rng(0)).parts
    parts = {name: np.tile(part, (EXPERTS, WIDTH // 8, 1)) for name, part in some.items()}
    up, gate, down = (Projection(Sample(encoding, (EXPERTS, WIDTH, WIDTH), parts)) for _ in range(3))
    kernel = MlxBackend("float16").experts(ExpertMlp([up, gate], SwiGLU(), down))
    choices = [mx.array(row[None] % EXPERTS) for row in np.arange(LAYERS * CHOSEN, dtype=np.uint32).reshape(LAYERS, -1)]
    times = []
    for _ in range(ROUNDS):
        x = mx.zeros((1, WIDTH), mx.float16)
        for chosen in choices:  # each waits for the last, as a model's layers do
            x = kernel(x, chosen)[:, 0]
        started = time.perf_counter()
        mx.eval(x)
        times.append(time.perf_counter() - started)
    del kernel
    mx.clear_cache()
    return min(times) / (LAYERS * CHOSEN)


def expert_speed(encoding: Encoding) -> float:
    """Bytes of weights a second."""
    return 3 * encoding.nbytes((WIDTH, WIDTH)) / expert_seconds(encoding)


def converted_speed(sizes: Mapping[str, int]) -> float | None:
    """How many times as fast a converted copy's products would be, given the bytes in each block type; if any."""
    ours = theirs = 0.0
    for kind in filter(sizes.__contains__, KINDS):
        encoding = Encoding.of_blocks(kind)
        share = sizes[kind] / encoding.nbytes((WIDTH, WIDTH))
        ours += share * expert_seconds(encoding)
        theirs += share * expert_seconds(in_mlx(encoding, "float16"))
    return ours / theirs if theirs else None
