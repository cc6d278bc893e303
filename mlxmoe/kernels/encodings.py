"""How a matrix's numbers are stored."""

import math
from dataclasses import dataclass

from mlxmoe.kernels.dtypes import FLOAT_TYPES, itemsize

Shape = tuple[int, ...]

NVFP4_RANGE = 448 * 6  # the largest scale times the largest code; a global scale is stored as the largest weight

_GROUP_SIZES: dict[str, dict[int, tuple[int, ...]]] = {
    "affine": dict.fromkeys((2, 3, 4, 5, 6, 8), (32, 64, 128)),
    "mxfp4": {4: (32,)},
    "nvfp4": {4: (16,)},
    "mxfp8": {8: (32,)},
}


@dataclass(frozen=True)
class Block:
    """One of GGUF's formats, in which a row is a run of blocks that hold their own scales."""

    weights: int
    nbytes: int
    bits: int  # nominally
    group_size: int = 32  # weights that share a scale


BLOCKS = {
    "Q4_0": Block(32, 18, 4), "Q4_1": Block(32, 20, 4), "Q5_0": Block(32, 22, 5), "Q5_1": Block(32, 24, 5),
    "Q8_0": Block(32, 34, 8), "Q2_K": Block(256, 84, 2, 16), "Q3_K": Block(256, 110, 3, 16),
    "Q4_K": Block(256, 144, 4), "Q5_K": Block(256, 176, 5), "Q6_K": Block(256, 210, 6, 16),
    "IQ4_NL": Block(32, 18, 4), "IQ4_XS": Block(256, 136, 4), "MXFP4": Block(32, 17, 4),
    "IQ1_S": Block(256, 50, 1), "IQ1_M": Block(256, 56, 1, 16), "IQ2_XXS": Block(256, 66, 2),
    "IQ2_XS": Block(256, 74, 2, 16), "IQ2_S": Block(256, 82, 2, 16),
    "IQ3_XXS": Block(256, 98, 3), "IQ3_S": Block(256, 110, 3),
    "TQ1_0": Block(256, 54, 2, 256), "TQ2_0": Block(256, 66, 2, 256), "NVFP4": Block(64, 36, 4, 16),
    "Q1_0": Block(128, 18, 1, 128), "Q2_0": Block(64, 18, 2, 64),
    # From the GGML formats: v2 is GGJT 2's, and v1 is older. No kernel reads these, so they are always converted.
    "Q4_0 v2": Block(32, 20, 4), "Q4_1 v2": Block(32, 24, 4), "Q8_0 v2": Block(32, 36, 8),
    "Q4_0 v1": Block(32, 20, 4), "Q4_1 v1": Block(32, 24, 4), "Q4_2 v1": Block(16, 10, 4, 16),
    "Q4_3 v1": Block(16, 12, 4, 16), "Q5_0 v1": Block(32, 22, 5), "Q5_1 v1": Block(32, 24, 5),
}  # fmt: skip

# What the native kernels read, in the order of `encoding` in kernels.h.
NATIVE_KINDS = (
    "plain", "affine", "mxfp4", "nvfp4", "mxfp8",
    "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS", "MXFP4",
    "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0", "NVFP4", "Q1_0", "Q2_0",
)  # fmt: skip


@dataclass(frozen=True)
class Encoding:
    """Plain floats, one of MLX's quantization modes, or blocks. `native/src/kernels.h` draws the layouts."""

    kind: str  # "plain", the mode, "exl3" (see exl3.py), or a key of BLOCKS
    bits: int
    group_size: int = 1
    dtype: str = "float32"  # of plain weights, and of affine scales and biases

    @classmethod
    def plain(cls, dtype: str) -> "Encoding":
        return cls("plain", 8 * itemsize(dtype), 1, dtype)

    @classmethod
    def of_blocks(cls, kind: str) -> "Encoding":
        return cls(kind, BLOCKS[kind].bits, BLOCKS[kind].group_size)

    @property
    def block(self) -> Block | None:
        return BLOCKS.get(self.kind)

    @property
    def is_quantized(self) -> bool:
        return self.kind != "plain"

    @property
    def is_valid(self) -> bool:
        known = self.kind == "plain" or self.group_size in _GROUP_SIZES.get(self.kind, {}).get(self.bits, ())
        return known and self.dtype in FLOAT_TYPES

    def parts(self, shape: Shape) -> dict[str, tuple[str, Shape]]:
        """The type and shape of each tensor that stores a matrix (or a stack of them) of this shape."""
        *rows, columns = shape
        if self.kind == "plain":
            return {"weight": (self.dtype, shape)}
        if block := self.block:
            return {"weight": ("uint8", (*rows, columns // block.weights * block.nbytes))}
        weight, groups = ("uint32", (*rows, columns * self.bits // 32)), (*rows, columns // self.group_size)
        if self.kind == "affine":
            return {"weight": weight, "scales": (self.dtype, groups), "biases": (self.dtype, groups)}
        return {"weight": weight, "scales": ("uint8", groups)}

    def nbytes(self, shape: Shape) -> int:
        return sum(itemsize(dtype) * math.prod(part) for dtype, part in self.parts(shape).values())

    def __str__(self) -> str:
        if self.kind == "affine":
            return f"{self.bits}-bit affine, groups of {self.group_size}"
        return self.dtype if self.kind == "plain" else self.kind
