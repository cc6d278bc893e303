"""Random matrices in every encoding, for checking kernels against the reference."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from mlxmoe.kernels import exl3, reference
from mlxmoe.kernels.dtypes import FLOAT_TYPES, HostArray, from_host
from mlxmoe.kernels.encodings import BLOCKS, NATIVE_KINDS, Encoding, Shape
from mlxmoe.kernels.exl3 import CODEBOOKS, MIXED, RATES, Exl3

MLX_ENCODINGS = (
    *(Encoding.plain(dtype) for dtype in FLOAT_TYPES),
    *(Encoding("affine", bits, 64, "bfloat16") for bits in (2, 3, 4, 5, 6, 8)),
    *(Encoding("affine", bits, 32, "float16") for bits in (4, 8)),
    *(Encoding("affine", bits, 128, "float32") for bits in (4, 8)),
    Encoding("mxfp4", 4, 32),
    Encoding("nvfp4", 4, 16),
    Encoding("mxfp8", 8, 32),
)
NATIVE_ENCODINGS = (*MLX_ENCODINGS, *(Encoding.of_blocks(kind) for kind in NATIVE_KINDS if kind in BLOCKS))
EXL3_ENCODINGS = tuple(Exl3.of(rate, book) for book in CODEBOOKS for rate in RATES if rate % 2 == 0 or book == "mul1")


def row_unit(encoding: Encoding) -> int:
    """A row's length is a multiple of this."""
    return encoding.block.weights if encoding.block else encoding.group_size


def narrow(values: HostArray, dtype: str) -> HostArray:
    if dtype == "bfloat16":
        return (values.astype(np.float32).view(np.uint32) >> 16).astype(np.uint16)
    return values.astype(dtype)


def _random_blocks(encoding: Encoding, shape: Shape, rng: np.random.Generator) -> HostArray:
    """Random bytes, drawn again wherever a block's scales make its weights huge or vanishing."""
    blocks = np.zeros(shape, np.uint8).reshape(-1, BLOCKS[encoding.kind].nbytes)
    unfit = np.ones(len(blocks), bool)
    while unfit.any():
        drawn = rng.integers(0, 256, (unfit.sum() + 256, blocks.shape[1]), np.uint8)
        with np.errstate(all="ignore"):
            sizes = np.abs(reference.decode(encoding, {"weight": drawn})).max(axis=1)
        fit = drawn[(sizes > 0.5) & (sizes < 8)][: unfit.sum()]
        places = np.flatnonzero(unfit)[: len(fit)]
        blocks[places], unfit[places] = fit, False
    return blocks.reshape(shape)


def _random_trellises(encoding: Exl3, shapes: Mapping[str, Shape], rng: np.random.Generator) -> dict[str, HostArray]:
    parts: dict[str, HostArray] = {"trellis": rng.integers(-(2**15), 2**15, shapes["trellis"], np.int16)}
    for name in ("suh", "svh"):
        parts[name] = (rng.choice([-1, 1], shapes[name]) * rng.uniform(0.5, 1.5, shapes[name])).astype(np.float16)
    if encoding.codebook == MIXED:
        formats = np.array([each.format for each in EXL3_ENCODINGS if each.rate <= encoding.rate])
        parts["format"] = rng.choice(formats, shapes["format"][:-1])
    return parts


@dataclass(eq=False)
class Sample:
    """Weights as a back end takes them."""

    encoding: Encoding
    shape: Shape
    parts: dict[str, HostArray]

    @classmethod
    def random(cls, encoding: Encoding, shape: Shape, rng: np.random.Generator) -> "Sample":
        """Every code occurs, and the weights are of the order of one."""
        shapes = {name: part for name, (_, part) in encoding.parts(shape).items()}
        if not encoding.is_quantized:
            return cls(encoding, shape, {"weight": narrow(rng.standard_normal(shape), encoding.dtype)})
        if isinstance(encoding, Exl3):
            return cls(encoding, shape, _random_trellises(encoding, shapes, rng))
        if encoding.block:
            return cls(encoding, shape, {"weight": _random_blocks(encoding, shapes["weight"], rng)})
        parts: dict[str, HostArray] = {"weight": rng.integers(0, 2**32, shapes["weight"], np.uint32)}
        if encoding.kind == "affine":
            scales = rng.standard_normal(shapes["scales"])
            parts["scales"] = narrow(scales * 2.0 ** (1 - encoding.bits), encoding.dtype)
            parts["biases"] = narrow(-scales * rng.uniform(0.8, 1.2, scales.shape), encoding.dtype)
        else:
            least = {"mxfp4": 123, "nvfp4": 38, "mxfp8": 117}[encoding.kind]
            parts["scales"] = rng.integers(least, least + 4, shapes["scales"], np.uint8)
        if encoding.kind == "mxfp8":
            codes = parts["weight"].view(np.uint8)
            codes[codes & 127 == 127] = 0  # not a number
        return cls(encoding, shape, parts)

    def decoded(self) -> HostArray:
        if isinstance(self.encoding, Exl3):
            *stack, outputs, inputs = self.shape
            members = [self.on_host(index) for index in range(stack[0])] if stack else [self.parts]
            weights = [exl3.decode(self.encoding, parts)[:outputs, :inputs] for parts in members]
            return np.array(weights, np.float64).reshape(self.shape)
        return reference.decode(self.encoding, self.parts).astype(np.float64)

    def on_host(self, index: int | None = None) -> Mapping[str, HostArray]:
        return self.parts if index is None else {name: part[index] for name, part in self.parts.items()}

    def as_arrays(self) -> Mapping[str, mx.array]:
        return {
            name: from_host(self.parts[name], dtype) for name, (dtype, _) in self.encoding.parts(self.shape).items()
        }

    def watch(self, on_move: Callable[[int, Mapping[str, HostArray]], None]) -> None:
        """They never move."""


def relative_error(result: HostArray | mx.array, expected: HostArray) -> float:
    """The largest difference, as a share of the largest expected value."""
    return float(np.abs(np.asarray(result) - expected).max() / np.abs(expected).max())
