"""Multiplies by GGUF's blocks where they lie, with the Metal kernels beside this file."""

import math
from functools import cache
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxmoe import machine
from mlxmoe.kernels.encodings import BLOCKS, Shape
from mlxmoe.kernels.interface import ForwardContext, Weights
from mlxmoe.kernels.metal import library
from mlxmoe.kernels.metal.library import LANES

# Those that blocks_shared.metal has a decoder for.
KINDS = (
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "MXFP4",
    "IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M",
)  # fmt: skip

RUN = 16  # weights that a thread decodes at once
VECTOR_OUTPUTS = 4  # that a SIMD group of the vector kernel makes; a threadgroup has two groups
TILE = 16  # rows, and outputs, of a threadgroup in blocks_rows.metal
MOST_SPLITS = 4  # SIMD groups that divide a tile's inputs, as in blocks_rows.metal
SPLIT_INPUTS = 512  # the fewest that are worth a SIMD group of their own
DEVICE_INPUT = 8  # elements; MLX passes a shorter input as `constant`, and compiles the kernel again for that

ROWS_FROM = 2  # rows for each matrix, from which they share its decoding
# Rows for each matrix. Decoding it into a buffer moves eight times its bytes, which fewer rows do not repay.
BUFFER_FROM = 64
BUFFER_BYTES = 128 << 20  # of decoded weights in one product
HEADS_DECODED_FROM = 8  # tokens, from which latent attention's small matrices are decoded whole
LEAST_BAND = 64  # outputs, which fill a tile of MLX's product

_INPUTS = {
    "vector": ("x", "slots", "weights", "gates", "codebook", "sizes"),
    "rows": ("x", "slots", "weights", "codebook", "sizes"),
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


def _band(output_bytes: int) -> int:
    """How many outputs are decoded at once, if each takes so many bytes in all the matrices together."""
    band = BUFFER_BYTES // output_bytes
    return max(LEAST_BAND, band - band % LEAST_BAND)


def buffer_bytes(shape: Shape, itemsize: int) -> int:
    """The most that a prefill decodes at once of a matrix, or of a stack of them."""
    whole = math.prod(shape) * itemsize
    return min(whole, max(BUFFER_BYTES, LEAST_BAND * whole // shape[-2]))


class Blocks:
    """A matrix, or a stack of them."""

    def __init__(self, weights: Weights) -> None:
        self.kind, (self.outputs, self.inputs) = weights.encoding.kind, weights.shape[-2:]
        array = weights.as_arrays()["weight"]
        self._array = array if array.ndim == 3 else array[None]
        mx.eval(self._array)
        self.count, self._codebook = len(self._array), _codebook(self.kind)
        self._vector, self._rows, self._lookup = (_kernel(job, self.kind) for job in _INPUTS)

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

    def by_rows(self, x: mx.array, slots: mx.array) -> mx.array:
        """The product [rows, 1, outputs] of each row of x with the matrix in its slot. The slots must be sorted.

        A row's result does not depend on the other rows. There may be more slots than rows.
        """
        rows = x.size // self.inputs
        slots = slots.reshape(-1).astype(mx.uint32)
        if slots.size < DEVICE_INPUT:
            slots = mx.pad(slots, (0, DEVICE_INPUT - slots.size))
        threads = LANES * min(MOST_SPLITS, math.ceil(self.inputs / SPLIT_INPUTS))
        y: mx.array = self._rows(
            inputs=[x, slots, self._array, self._codebook, library.sizes(rows)],
            template=[("T", x.dtype)],
            output_shapes=[(rows, 1, self.outputs)],
            output_dtypes=[x.dtype],
            grid=(threads * math.ceil(rows / TILE), math.ceil(self.outputs / TILE), 1),
            threadgroup=(threads, 1, 1),
        )[0]
        return y

    def by_buffer(self, x: mx.array, used: mx.array, places: mx.array | None, context: ForwardContext) -> mx.array:
        """The product [rows, 1, outputs] by MLX's own kernels, which use a GPU's matrix accelerators.

        Each row multiplies the matrix in slot `used[place]`; `places` are sorted, or None if only one slot is used.
        The matrices are decoded a band of outputs at a time, and each band is submitted, so that few exist at once.
        """
        dtype = x.dtype if machine.has_gpu() else mx.float32  # all that gather_mm takes on a CPU
        inputs = x.reshape(-1, 1, self.inputs).astype(dtype)
        band = _band(used.size * self.inputs * dtype.size)
        products = []
        for first in range(0, self.outputs, band):
            outputs = mx.arange(first, min(first + band, self.outputs), dtype=mx.uint32)
            decoded = self.lookup(used[:, None] * self.outputs + outputs, dtype).swapaxes(-1, -2)
            if places is None:
                product = (inputs[:, 0] @ decoded[0])[:, None]
            else:
                product = mx.gather_mm(inputs, decoded, None, places, sorted_indices=True)
            context.submit(len(inputs), [product])
            products.append(product)
        return mx.concatenate(products, axis=-1).astype(x.dtype)

    def lookup(self, numbers: mx.array, dtype: mx.Dtype) -> mx.array:
        """These rows, decoded. They are counted through the whole stack."""
        runs = self.inputs // RUN
        y: mx.array = self._lookup(
            inputs=[numbers.reshape(-1).astype(mx.uint32), self._array, self._codebook],
            template=[("T", dtype)],
            output_shapes=[(*numbers.shape, self.inputs)],
            output_dtypes=[dtype],
            grid=(runs, numbers.size, 1),
            threadgroup=(min(runs, LANES), min(numbers.size, 4), 1),
        )[0]
        return y

    def decoded(self, dtype: mx.Dtype) -> mx.array:
        return self.lookup(mx.arange(self.count * self.outputs, dtype=mx.uint32).reshape(self.count, -1), dtype)


class BlockLinear(nn.Module):
    def __init__(self, weights: Weights, dtype: mx.Dtype, context: ForwardContext, is_head: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._blocks = Blocks(weights)
        self._dtype = dtype
        self._context = context
        self._is_head = is_head

    def __call__(self, x: mx.array) -> mx.array:
        return self.as_linear(x)

    def as_linear(self, x: mx.array) -> mx.array:
        rows = x.size // x.shape[-1]
        if rows < ROWS_FROM:
            y = self._blocks.by_vectors(x, library.numbers(rows, 0))
        elif rows >= BUFFER_FROM and self._may_submit():
            y = self._blocks.by_buffer(x, library.numbers(1, 0), None, self._context)
        else:
            y = self._blocks.by_rows(x, library.numbers(max(rows, DEVICE_INPUT), 0))
        y = y.reshape(*x.shape[:-1], -1)
        return y + self["bias"] if "bias" in self else y

    def _may_submit(self) -> bool:
        """False in a decode step, which may be compiled, and for logits that nobody will evaluate."""
        return not self._context.is_decoding and (self._context.wants_logits or not self._is_head)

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
        if tokens >= HEADS_DECODED_FROM:
            return x @ blocks.decoded(x.dtype).swapaxes(-1, -2)
        shape = (*x.shape[:-3], blocks.count, tokens)
        heads = mx.broadcast_to(library.numbers(blocks.count, 1)[:, None], shape)
        return blocks.by_vectors(mx.broadcast_to(x, (*shape, x.shape[-1])), heads).squeeze(-2)
