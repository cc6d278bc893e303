"""Multiplies by GGUF's blocks where they lie, with the Metal kernels beside this file."""

import math
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxmoe.kernels.encodings import BLOCKS
from mlxmoe.kernels.interface import Weights
from mlxmoe.kernels.metal import library
from mlxmoe.kernels.metal.library import LANES

# Those that blocks_shared.metal has a decoder for.
KINDS = (
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4",
    "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M",
)  # fmt: skip

RUN = 16  # weights that a thread decodes at once
VECTOR_OUTPUTS = 4  # that a SIMD group of the vector kernel makes; a threadgroup has two groups
TILE_ROWS, TILE_OUTPUTS, TILE_THREADS = 32, 64, 128  # as in blocks_tiles.metal
TILES_FROM = 8  # rows for each matrix, which fill the GPU's 8 by 8 products

_INPUTS = {
    "vector": ("x", "slots", "weights", "gates", "codebook", "sizes"),
    "tiles": ("x", "slots", "weights", "codebook", "sizes"),
    "lookup": ("numbers", "weights", "codebook"),
}


def _kernel(job: str, kind: str) -> Any:
    block = BLOCKS[kind]
    values = {"BLOCK_BYTES": block.nbytes, "BLOCK_RUNS": block.weights // RUN, "DECODER": f"decode_{kind}"}
    definitions = "".join(f"#define {name} {value}\n" for name, value in values.items())
    return library.kernel(f"blocks_{job}", _INPUTS[job], "y", f"_{kind}", definitions)


@cache
def _codebook(kind: str) -> mx.array:
    """In 32-bit words: a grid of signed bytes, sixteen float levels, or zeros that are never read."""
    import gguf  # it takes a while, and most files never need it

    decoder = getattr(gguf.quants, "IQ4_NL" if kind == "IQ4_XS" else kind)
    decoder.init_grid()
    if decoder.grid is not None:
        return mx.array(decoder.grid.astype(np.int8).reshape(-1).view(np.uint32))
    return mx.array(np.array(getattr(decoder, "kvalues", [0] * 16), np.float32).view(np.uint32))


class Blocks:
    """A matrix, or a stack of them."""

    def __init__(self, weights: Weights) -> None:
        self.kind, (self.outputs, self.inputs) = weights.encoding.kind, weights.shape[-2:]
        array = weights.as_arrays()["weight"]
        self._array = array if array.ndim == 3 else array[None]
        mx.eval(self._array)
        self.count, self._codebook = len(self._array), _codebook(self.kind)
        self._vector, self._tiles, self._lookup = (_kernel(job, self.kind) for job in _INPUTS)

    def by_vectors(self, x: mx.array, slots: mx.array, gate: "Blocks | None" = None) -> mx.array:
        """[*slots.shape, 1, outputs]. Each row of x serves as many slots in turn as there are to go round.

        With a gate, this is up, and the result is their SwiGLU. A stack whose matrices hold both is its own gate.
        """
        outputs, rows = self.outputs // 2 if gate is self else self.outputs, slots.size
        sizes = library.sizes(outputs, rows * self.inputs // x.size)
        y: mx.array = self._vector(
            inputs=[x, slots.astype(mx.uint32), self._array, (gate or self)._array, self._codebook, sizes],
            template=[("T", x.dtype), ("OUTPUTS", VECTOR_OUTPUTS), ("GATED", gate is not None)],
            output_shapes=[(*slots.shape, 1, outputs)],
            output_dtypes=[x.dtype],
            grid=(LANES * rows, 2 * math.ceil(outputs / (2 * VECTOR_OUTPUTS)), 1),
            threadgroup=(LANES, 2, 1),
        )[0]
        return y

    def by_tiles(self, x: mx.array, slots: mx.array) -> mx.array:
        """The same, for slots that are sorted, with a row of x for each."""
        y: mx.array = self._tiles(
            inputs=[x, slots.astype(mx.uint32), self._array, self._codebook, library.sizes(slots.size)],
            template=[("T", x.dtype)],
            output_shapes=[(*slots.shape, 1, self.outputs)],
            output_dtypes=[x.dtype],
            grid=(TILE_THREADS * math.ceil(slots.size / TILE_ROWS), math.ceil(self.outputs / TILE_OUTPUTS), 1),
            threadgroup=(TILE_THREADS, 1, 1),
        )[0]
        return y

    def lookup(self, numbers: mx.array, dtype: mx.Dtype) -> mx.array:
        """These rows, decoded. They are counted through the whole stack."""
        runs = self.inputs // RUN
        y: mx.array = self._lookup(
            inputs=[numbers.reshape(-1).astype(mx.uint32), self._array, self._codebook],
            template=[("T", dtype)],
            output_shapes=[(*numbers.shape, self.inputs)],
            output_dtypes=[dtype],
            grid=(runs, numbers.size, 1),
            threadgroup=(min(runs, LANES), 1, 1),
        )[0]
        return y

    def decoded(self, dtype: mx.Dtype) -> mx.array:
        return self.lookup(mx.arange(self.count * self.outputs, dtype=mx.uint32).reshape(self.count, -1), dtype)


class BlockLinear(nn.Module):
    def __init__(self, weights: Weights, dtype: mx.Dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._blocks, self._dtype = Blocks(weights), dtype

    def __call__(self, x: mx.array) -> mx.array:
        return self.as_linear(x)

    def as_linear(self, x: mx.array) -> mx.array:
        rows = x.size // x.shape[-1]
        multiply = self._blocks.by_tiles if rows >= TILES_FROM else self._blocks.by_vectors
        y = multiply(x, library.numbers(rows, 0)).reshape(*x.shape[:-1], -1)
        return y + self["bias"] if "bias" in self else y

    def __getattr__(self, name: str) -> Any:
        # A few families reach into a layer for its weight, which is then decoded for that one use.
        return self._blocks.decoded(self._dtype)[0] if name == "weight" else super().__getattr__(name)


class BlockEmbedding(BlockLinear):
    def __call__(self, x: mx.array) -> mx.array:
        return self._blocks.lookup(x, self._dtype)


class BlockMultiLinear(nn.Module):
    """Latent attention's matrix for each head. It takes x [..., heads or 1, tokens, channels]."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._blocks = Blocks(weights)

    def __call__(self, x: mx.array, transpose: bool = True) -> mx.array:
        blocks, tokens = self._blocks, x.shape[-2]
        if not transpose:  # blocks run along the other axis, so a prefill decodes them
            return x @ blocks.decoded(x.dtype)
        if tokens >= TILES_FROM:
            return x @ blocks.decoded(x.dtype).swapaxes(-1, -2)
        shape = (*x.shape[:-3], blocks.count, tokens)
        heads = mx.broadcast_to(library.numbers(blocks.count, 1)[:, None], shape)
        return blocks.by_vectors(mx.broadcast_to(x, (*shape, x.shape[-1])), heads).squeeze(-2)
