"""Stand-ins for the functions that mlx-lm's layers call, with the same signatures."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.dtypes import Host, to_host, type_name
from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.native.bridge import floats, to_array
from mlxmoe.kernels.native.processor import Matrices, Processor


class Functions:
    def __init__(self, cpu: Processor) -> None:
        self._cpu = cpu

    def swiglu(self, gate: mx.array, x: mx.array) -> mx.array:
        return to_array(self._cpu.swiglu(floats(gate), floats(x)), x.dtype)

    def rms_norm(self, x: mx.array, weight: mx.array | None, eps: float) -> mx.array:
        scales = np.ones(x.shape[-1], np.float32) if weight is None else floats(weight)
        return to_array(self._cpu.rms_norm(floats(x), scales, eps), x.dtype)

    def attention(
        self,
        queries: mx.array,
        keys: Any,  # an array; from a quantized cache, its codes, scales and biases
        values: Any,
        cache: Any,
        scale: float,
        mask: mx.array | str | None,
        sinks: mx.array | None = None,
    ) -> mx.array:
        if isinstance(keys, mx.array):
            values = values.astype(keys.dtype)
            mx.eval(queries, keys, values)  # one evaluation is cheaper than three
            k, v, dtype = _with_contiguous_rows(keys), _with_contiguous_rows(values), type_name(keys.dtype)
        else:
            mx.eval(queries, keys, values)
            encoding = Encoding("affine", cache.bits, cache.group_size, type_name(keys[1].dtype))
            k, v, dtype = self._decoded(keys, encoding), self._decoded(values, encoding), "float32"
        y = self._cpu.attention(
            floats(queries),
            k,
            v,
            dtype,
            scale,
            causal=isinstance(mask, str),
            mask=_additive(mask, k.shape[-2]) if isinstance(mask, mx.array) else None,
            sinks=None if sinks is None else floats(sinks),
        )
        return to_array(y, queries.dtype)

    def _decoded(self, parts: Sequence[mx.array], encoding: Encoding) -> Host:
        """[batch, heads, tokens, channels]. Each head is a matrix of its own, as the cache has room after each."""
        codes, scales, biases = map(to_host, parts)
        y = np.empty((*scales.shape[:-1], scales.shape[-1] * encoding.group_size), np.float32)
        tokens = np.arange(y.shape[-2], dtype=np.int32)
        for head in np.ndindex(y.shape[:2]):
            tensors = {"weight": codes[head], "scales": scales[head], "biases": biases[head]}
            y[head] = self._cpu.lookup(Matrices(encoding, y.shape[-2:], [tensors]), tokens)
        return y


def _with_contiguous_rows(array: mx.array) -> Host:
    """The key/value cache is read where it lies."""
    host = to_host(array)
    return host if host.strides[-1] == host.itemsize and host.strides[-2] >= 0 else host.copy()


def _additive(mask: mx.array, keys: int) -> Host:
    values = np.where(mask, np.float32(0), np.float32(-np.inf)) if mask.dtype == mx.bool_ else floats(mask)
    return np.ascontiguousarray(np.broadcast_to(values, (*values.shape[:-1], keys)))


def layer_norm(x: mx.array, weight: mx.array | None, bias: mx.array | None, eps: float) -> mx.array:
    y = floats(x)
    y = y - y.sum(axis=-1, keepdims=True) / y.shape[-1]
    y /= np.sqrt((y * y).sum(axis=-1, keepdims=True) / y.shape[-1] + eps)
    if weight is not None:
        y *= floats(weight)
    return to_array(y if bias is None else y + floats(bias), x.dtype)


def rope(
    a: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
) -> mx.array:
    offsets = (offset,) if isinstance(offset, int) else tuple(np.ravel(offset).tolist())  # or one for each sequence
    periods = None if freqs is None else floats(freqs).tobytes()
    partners, cosines, sines = _rotation(dims, traditional, base, periods, scale, offsets, *a.shape[-2:])
    x, shape = floats(a), (len(offsets), *[1] * (a.ndim - 3), *a.shape[-2:])
    return to_array(x * cosines.reshape(shape) + x.take(partners, axis=-1) * sines.reshape(shape), a.dtype)


@lru_cache(maxsize=4)  # every layer of a pass asks for the same few
def _rotation(
    dims: int,
    traditional: bool,
    base: float | None,
    periods: bytes | None,
    scale: float,
    offsets: tuple[int, ...],
    length: int,
    channels: int,
) -> tuple[Host, Host, Host]:
    """Each channel's partner, and the factors [position, channel] of the channel and of the partner."""
    pairs = np.arange(dims // 2)
    if periods is None:
        speeds = np.exp(-pairs * math.log(base or 1) / len(pairs)).astype(np.float32)
    else:
        speeds = np.reciprocal(np.frombuffer(periods, np.float32))
    positions = np.add.outer(offsets, np.arange(length)).astype(np.float32).ravel() * np.float32(scale)
    angles = np.outer(positions, speeds).astype(np.float64)
    first, second = (2 * pairs, 2 * pairs + 1) if traditional else (pairs, pairs + len(pairs))
    partners = np.arange(channels)
    cosines, sines = (fill((len(positions), channels), np.float32) for fill in (np.ones, np.zeros))
    partners[first], partners[second] = second, first
    cosines[:, first] = cosines[:, second] = np.cos(angles)
    sines[:, first], sines[:, second] = -np.sin(angles), np.sin(angles)
    return partners, cosines, sines
