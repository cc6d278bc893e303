"""mlx-lm's attention function on our kernel, for the models that are not recorded."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.dtypes import Host, to_host, type_name
from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.native.bridge import floats, to_array
from mlxmoe.kernels.native.processor import Matrices, Processor


class Attention:
    def __init__(self, cpu: Processor) -> None:
        self._cpu = cpu

    def __call__(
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
