"""EXL3, ExLlamaV3's trellis code, and its definition in NumPy. docs/checkpoints.md describes the format."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import TypeVar

import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import Encoding, Shape

BLOCK = 128  # channels that are mixed together, and that both sides are padded to
TILE = 16
RATES = (2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16)  # half bits a weight
MULTIPLIERS = {"mul1": 0x83DCD12D, "mcg": 0xCBAC1FED, "3inst": 89226354}
CODEBOOKS = tuple(MULTIPLIERS)  # in the order in which the kernels number them
MIXED = "mixed"

T = TypeVar("T")


def padded(channels: int) -> int:
    return -(-channels // BLOCK) * BLOCK


@dataclass(frozen=True, kw_only=True)
class Exl3(Encoding):
    """A stack whose members differ is MIXED. Each then has room for the widest, and a `format` that says what it is."""

    rate: int
    codebook: str

    @classmethod
    def of(cls, rate: int, codebook: str) -> "Exl3":
        return cls("exl3", -(-rate // 2), 1, "float16", rate=rate, codebook=codebook)

    @property
    def format(self) -> HostArray:
        return np.array([self.rate, CODEBOOKS.index(self.codebook)], np.int32)

    def of_member(self, parts: Mapping[str, HostArray]) -> "Exl3":
        if self.codebook != MIXED:
            return self
        rate, codebook = parts["format"].tolist()
        return Exl3.of(rate or self.rate, CODEBOOKS[codebook])  # a slot that has never been filled holds zeros

    def words(self, shape: Shape) -> int:
        """The length of one matrix's trellis."""
        return math.prod(map(padded, shape[-2:])) * self.rate // 32

    def parts(self, shape: Shape) -> dict[str, tuple[str, Shape]]:
        *stack, outputs, inputs = shape
        return {
            "trellis": ("int16", (*stack, self.words(shape))),
            "suh": ("float16", (*stack, padded(inputs))),
            "svh": ("float16", (*stack, padded(outputs))),
        } | ({"format": ("int32", (*stack, 2))} if self.codebook == MIXED else {})

    def __str__(self) -> str:
        if self.codebook == MIXED:
            return f"EXL3, up to {self.rate / 2:g} bits"
        return f"{self.rate / 2:g}-bit EXL3, {self.codebook}"


@dataclass(frozen=True, kw_only=True)
class Sliced(Encoding):
    """A matrix that is cut along its outputs (axis 0) or its inputs into matrices of their own.

    EXL3 cuts very wide ones. GGUF keeps apart, each in its own encoding, projections that some models have as one.
    """

    axis: int
    slices: tuple[Encoding, ...]
    shapes: tuple[Shape, ...]

    @classmethod
    def of(cls, axis: int, slices: Sequence[Encoding], shapes: Sequence[Shape]) -> "Sliced":
        bits = max(each.bits for each in slices)
        kind = "exl3" if isinstance(slices[0], Exl3) else "mixed"
        return cls(kind, bits, 1, "float16", axis=axis, slices=tuple(slices), shapes=tuple(shapes))

    @staticmethod
    def name_of(number: int, part: str) -> str:
        return f"slice.{number}.{part}"

    def split(self, parts: Mapping[str, T]) -> Iterator[tuple[Encoding, Shape, dict[str, T]]]:
        for number, (each, shape) in enumerate(zip(self.slices, self.shapes, strict=True)):
            yield each, shape, {name: parts[self.name_of(number, name)] for name in each.parts(shape)}

    def parts(self, shape: Shape) -> dict[str, tuple[str, Shape]]:
        return {
            self.name_of(number, name): part
            for number, each in enumerate(self.slices)
            for name, part in each.parts(self.shapes[number]).items()
        }

    def __str__(self) -> str:
        return "EXL3, in slices" if self.kind == "exl3" else " and ".join(sorted(set(map(str, self.slices))))


def slices_of(encoding: Encoding) -> tuple[Encoding, ...]:
    return encoding.slices if isinstance(encoding, Sliced) else (encoding,)


def trellises_in(encoding: Encoding) -> tuple[Exl3, ...]:
    """None at all for other encodings."""
    return tuple(each for each in slices_of(encoding) if isinstance(each, Exl3))


def unpack_signs(words: HostArray) -> HostArray:
    """What the older `su` and `sv` stand for."""
    bits = np.unpackbits(np.ascontiguousarray(words).view(np.uint8), bitorder="little")
    return np.where(bits, np.float16(-1), np.float16(1))


@cache
def codebook_values(codebook: str) -> HostArray:
    """The float16 that each of the 65,536 states stands for, widened."""
    hashes = np.arange(1 << 16, dtype=np.uint32) * np.uint32(MULTIPLIERS[codebook])
    if codebook == "mul1":
        values = (1024 + hashes.view(np.uint8).reshape(-1, 4).sum(axis=1)) * (887 / 131072) - 10.3828125
    else:
        hashes += np.uint32(64248484 * (codebook == "3inst"))
        values = (hashes & 0x8FFF8FFF ^ 0x3B603B60).view(np.float16).reshape(-1, 2).sum(axis=1, dtype=np.float64)
    rounded: HostArray = values.astype(np.float16).astype(np.float32)
    return rounded


def inner_matrix(tiles: HostArray, codebook: str) -> HostArray:
    """From tiles [inputs / 16, outputs / 16, 8 * rate] to the matrix [outputs, inputs] that they code, as float32."""
    down, across, length = tiles.shape
    ring = np.ascontiguousarray(tiles).view(np.uint16).take(np.arange(length) ^ 1, axis=-1).astype(np.uint32)
    pairs = np.roll(ring, 1, axis=-1) << 16 | ring  # each 16 bits of the ring, below the 16 before them
    # The number of the state at each output and input of a tile, and then where its window ends.
    t = np.arange(TILE * TILE).reshape((2,) * 8).transpose(5, 0, 1, 2, 6, 3, 4, 7).reshape(TILE, TILE)
    ends = (t + 1) * (length // 8) // 2
    states = (pairs.take((ends - 1) // 16, axis=-1) >> (-ends % 16).astype(np.uint32)).astype(np.uint16)
    values: HostArray = codebook_values(codebook).take(states.transpose(1, 2, 0, 3))
    return values.reshape(across * TILE, down * TILE)


@cache
def _hadamard() -> HostArray:
    channels = np.arange(BLOCK)
    size = np.float32(BLOCK**-0.5)
    return np.where(np.bitwise_count(channels[:, None] & channels) % 2, -size, size)


def decode(encoding: Exl3, parts: Mapping[str, HostArray], rows: slice = slice(None)) -> HostArray:
    """The float32 weights [outputs, inputs] of one matrix, padding included. `rows` must be whole blocks."""
    encoding, suh, svh = encoding.of_member(parts), parts["suh"], parts["svh"]
    first, end, _ = rows.indices(len(svh))
    tiles = parts["trellis"][: encoding.words((len(svh), len(suh)))].reshape(len(suh) // TILE, len(svh) // TILE, -1)
    inner = inner_matrix(tiles[:, first // TILE : end // TILE], encoding.codebook)
    mixed = (inner.reshape(-1, BLOCK) @ _hadamard()).reshape(-1, BLOCK, len(suh))
    weights: HostArray = (_hadamard() @ mixed).reshape(inner.shape)
    weights *= svh[rows, None].astype(np.float32)
    weights *= suh.astype(np.float32)
    return weights


def decode_rows(encoding: Encoding, shape: Shape, parts: Mapping[str, HostArray], blocks: int) -> Iterator[HostArray]:
    """One matrix without its padding, sliced or not, up to `blocks` blocks of rows at a time."""
    if isinstance(encoding, Sliced):
        pieces = [decode_rows(*piece, blocks) for piece in encoding.split(parts)]
        yield from chain(*pieces) if encoding.axis == 0 else map(np.hstack, zip(*pieces, strict=True))
    elif isinstance(encoding, Exl3):
        for first in range(0, shape[0], blocks * BLOCK):
            yield decode(encoding, parts, slice(first, first + blocks * BLOCK))[: shape[0] - first, : shape[1]]
