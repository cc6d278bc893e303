"""GGUF's and GGML's block formats in NumPy. `blocks.h` and `grid_blocks.h` in `native/src` draw the layouts.

Those that are a scale and a bias for each group of whole-number codes are unpacked here, so that they can be
re-expressed in MLX's formats without being rounded again. The `gguf` package decodes the rest.
"""

from collections.abc import Callable
from functools import partial

import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import BLOCKS

Coded = tuple[HostArray, HostArray, HostArray]  # codes [blocks, groups, size]; scales and biases [blocks, groups]


def _halved(nibbles: HostArray) -> HostArray:
    return np.concatenate([nibbles & 15, nibbles >> 4], axis=-1)


def _paired(nibbles: HostArray) -> HostArray:
    return np.stack([nibbles & 15, nibbles >> 4], axis=-1).reshape(len(nibbles), -1)


def _small_block(
    blocks: HostArray, bits: int, floats: str, has_bias: bool, order: Callable[[HostArray], HostArray]
) -> Coded:
    """A scale, perhaps a bias, perhaps four bytes of fifth bits, and then the codes."""
    start = np.dtype(floats).itemsize * (1 + has_bias)
    numbers = blocks[:, :start].view(floats).astype(np.float32)
    if bits == 8:
        codes = blocks[:, start:] ^ 128
    elif bits == 5:
        codes = order(blocks[:, start + 4 :]) | np.unpackbits(blocks[:, start : start + 4], -1, bitorder="little") << 4
    else:
        codes = order(blocks[:, start:])
    scales = numbers[:, :1]
    return codes[:, None], scales, numbers[:, 1:] if has_bias else -scales * 2 ** (bits - 1)


def _k_block(blocks: HostArray, bits: int) -> Coded:
    d, m = blocks[:, :4].view(np.float16).astype(np.float32).T[..., None]
    first, second, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = np.concatenate([first & 63, shared & 15 | first >> 6 << 4], axis=-1)
    minimums = np.concatenate([second & 63, shared >> 4 | second >> 6 << 4], axis=-1)
    codes = _halved(blocks[:, -128:].reshape(-1, 4, 32)).reshape(-1, 8, 32)
    if bits == 5:
        codes |= np.unpackbits(blocks[:, None, 16:48], axis=1, bitorder="little") << 4
    return codes, d * scales, -m * minimums


def _narrow_block(blocks: HostArray, bits: int) -> Coded:
    """A scale d, and then the codes from the lowest bit up. Code 0 is -d; the step is 2d for one bit, and d for two."""
    d = blocks[:, :2].view(np.float16).astype(np.float32)
    codes = blocks[:, 2:, None] >> np.arange(0, 8, bits, dtype=np.uint8) & 2**bits - 1
    return codes.reshape(len(blocks), 1, -1), 2 // bits * d, -d


def _small(
    bits: int, floats: str, has_bias: bool, order: Callable[[HostArray], HostArray] = _halved
) -> Callable[[HostArray], Coded]:
    return partial(_small_block, bits=bits, floats=floats, has_bias=has_bias, order=order)


UNPACKERS: dict[str, Callable[[HostArray], Coded]] = {
    "Q4_0": _small(4, "float16", False),
    "Q4_1": _small(4, "float16", True),
    "Q5_0": _small(5, "float16", False),
    "Q5_1": _small(5, "float16", True),
    "Q8_0": _small(8, "float16", False),
    "Q4_K": partial(_k_block, bits=4),
    "Q5_K": partial(_k_block, bits=5),
    "Q1_0": partial(_narrow_block, bits=1),
    "Q2_0": partial(_narrow_block, bits=2),
    # GGJT 2 had wider scales; before it, neighbouring weights also shared a byte.
    "Q4_0 v2": _small(4, "float32", False),
    "Q4_1 v2": _small(4, "float32", True),
    "Q8_0 v2": _small(8, "float32", False),
    "Q4_0 v1": _small(4, "float32", False, _paired),
    "Q4_1 v1": _small(4, "float32", True, _paired),
    "Q4_2 v1": _small(4, "float16", False, _paired),
    "Q4_3 v1": _small(4, "float16", True, _paired),
    "Q5_0 v1": _small(5, "float16", False, _paired),
    "Q5_1 v1": _small(5, "float16", True, _paired),
}


def unpack(kind: str, rows: HostArray) -> Coded:
    return UNPACKERS[kind](np.ascontiguousarray(rows).reshape(-1, BLOCKS[kind].nbytes))


def decode_blocks(kind: str, rows: HostArray) -> HostArray:
    import gguf  # it takes a while, and most files never need it

    weights: HostArray
    if kind in gguf.GGMLQuantizationType.__members__ and kind not in ("Q1_0", "Q2_0"):  # 0.19 cannot decode those
        weights = gguf.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType[kind])
    else:
        codes, scales, biases = unpack(kind, rows)
        weights = (codes * scales[..., None] + biases[..., None]).reshape(*rows.shape[:-1], -1)
    return weights


def pack_bits(codes: HostArray, bits: int) -> HostArray:
    """Rows of codes as MLX packs them: from the lowest bit up, in 32-bit words."""
    eights = np.ascontiguousarray(codes).view(np.uint64)
    for width, repeat in ((1, 0x0001000100010001), (2, 0x0000000100000001), (4, 1)):
        low = np.uint64((2 ** (width * bits) - 1) * repeat)
        eights = eights & low | (eights >> np.uint64(8 * width) & low) << np.uint64(width * bits)
    packed = eights[..., None].view(np.uint8)[..., :bits]
    return np.ascontiguousarray(packed).reshape(len(codes), -1).view(np.uint32)


def split_mxfp4(rows: HostArray) -> dict[str, HostArray]:
    """The same numbers in MLX's mxfp4, which keeps scales apart and neighbours together."""
    blocks = rows.reshape(len(rows), -1, BLOCKS["MXFP4"].nbytes)
    return {"weight": pack_bits(_halved(blocks[..., 1:]).reshape(len(rows), -1), 4), "scales": blocks[..., 0]}
