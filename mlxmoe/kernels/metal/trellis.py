"""Multiplies by EXL3 matrices with the Metal kernels beside this file."""

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.kernels.exl3 import BLOCK, CODEBOOKS, MIXED, Exl3
from mlxmoe.kernels.interface import Weights
from mlxmoe.kernels.metal import library
from mlxmoe.kernels.metal.library import LANES, numbers

THREADS = 256  # of one of the multiplying kernel's threadgroups
SHARING_ROWS = 8  # that decode a tile once between them
SHARE_FROM = 3  # rows of a linear layer


class Trellises:
    """A matrix, or a stack of them."""

    def __init__(self, weights: Weights) -> None:
        encoding = weights.encoding
        assert isinstance(encoding, Exl3)
        self._outputs = weights.shape[-2]
        self._arrays = {name: array if array.ndim == 2 else array[None] for name, array in weights.as_arrays().items()}
        self._arrays.setdefault("format", numbers(2, 0).astype(mx.int32))  # then never read
        mx.eval(self._arrays)
        known = (0, 0) if encoding.codebook == MIXED else (encoding.rate, CODEBOOKS.index(encoding.codebook))
        self._template = list(zip(("RATE", "CODEBOOK"), known, strict=True))

    def __call__(self, x: mx.array, sources: mx.array | None, slots: mx.array, shares: bool) -> mx.array:
        """Row i is x[sources[i]], or x[i], times matrix slots[i]. `shares` says that neighbours' slots often agree."""
        trellis, formats, suh, svh = (self._arrays[name] for name in ("trellis", "format", "suh", "svh"))
        rows, together, slots = slots.size, SHARING_ROWS if shares else 1, slots.astype(mx.uint32)
        (rotated,) = library.kernel("exl3_rotate", ("x", "sources", "slots", "suh"), "rotated")(
            inputs=[x.reshape(-1, x.shape[-1]), numbers(rows, 1) if sources is None else sources, slots, suh],
            output_shapes=[(rows, suh.shape[1])],
            output_dtypes=[mx.float32],
            grid=(LANES, suh.shape[1] // BLOCK, rows),
            threadgroup=(LANES, 1, 1),
        )
        (y,) = library.kernel("exl3_multiply", ("rotated", "slots", "trellis", "formats", "svh"), "y")(
            inputs=[rotated, slots, trellis, formats, svh],
            template=[("T", x.dtype), ("ROWS", together), *self._template],
            output_shapes=[(rows, svh.shape[1])],
            output_dtypes=[x.dtype],
            grid=(THREADS, svh.shape[1] // BLOCK, -(-rows // together)),
            threadgroup=(THREADS, 1, 1),
        )
        product: mx.array = y if y.shape[1] == self._outputs else y[:, : self._outputs]
        return product


class TrellisLinear(nn.Module):
    def __init__(self, weights: Weights) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._multiply = Trellises(weights)

    def __call__(self, x: mx.array) -> mx.array:
        rows = x.size // x.shape[-1]
        y = self._multiply(x, None, numbers(rows, 0), shares=rows >= SHARE_FROM).reshape(*x.shape[:-1], -1)
        return y + self["bias"] if "bias" in self else y
