"""Plain NumPy definitions of every encoding and kernel: slow, and what the others are checked against."""

from collections.abc import Mapping

import numpy as np

from mlxmoe.kernels.blocks import decode_blocks
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import Encoding


def widen(values: HostArray, dtype: str) -> HostArray:
    if dtype == "bfloat16":
        return (values.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float32)


def decode(encoding: Encoding, parts: Mapping[str, HostArray]) -> HostArray:
    """The float32 weights that these tensors stand for."""
    if encoding.kind == "plain":
        return widen(parts["weight"], encoding.dtype)
    if encoding.block:
        return decode_blocks(encoding.kind, parts["weight"])
    packed = np.ascontiguousarray(parts["weight"]).view(np.uint8)
    bits = np.unpackbits(packed, axis=-1, bitorder="little")
    codes = bits.reshape(*packed.shape[:-1], -1, encoding.group_size, encoding.bits) @ (1 << np.arange(encoding.bits))
    scales = parts["scales"][..., None]
    if encoding.kind == "affine":
        groups = codes * widen(scales, encoding.dtype) + widen(parts["biases"], encoding.dtype)[..., None]
    else:
        values = _small_floats(codes, 4, 3) if encoding.kind == "mxfp8" else _small_floats(codes, 2, 1)
        groups = values * (_small_floats(scales, 4, 3) if encoding.kind == "nvfp4" else 2.0 ** (scales - 127.0))
    weights: HostArray = groups.reshape(*packed.shape[:-1], -1).astype(np.float32)
    return weights


def _small_floats(codes: HostArray, exponent_bits: int, fraction_bits: int) -> HostArray:
    codes = codes.astype(np.int64)
    fraction = (codes % 2**fraction_bits) / 2**fraction_bits
    exponent = (codes >> fraction_bits) % 2**exponent_bits
    bias = 2 ** (exponent_bits - 1) - 1
    size = (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    values: HostArray = np.where(codes >> (exponent_bits + fraction_bits), -size, size)
    return values


def attention(
    q: HostArray,
    k: HostArray,
    v: HostArray,
    scale: float,
    mask: HostArray | None = None,
    sinks: HostArray | None = None,
) -> HostArray:
    """Arrays are [batch, head, position, channel], and the mask is added to the scores."""
    k, v = (np.repeat(array.astype(np.float64), q.shape[1] // k.shape[1], axis=1) for array in (k, v))
    scores = scale * q @ k.swapaxes(-1, -2) + (0 if mask is None else mask)
    top = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(axis=-1, keepdims=True) + (0 if sinks is None else np.exp(sinks[:, None, None] - top))
    mixed: HostArray = weights / total @ v
    return mixed
