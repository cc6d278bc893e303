"""NumPy's versions of `mx.fast`'s functions, for a library's code that runs on the native back end.

On a CPU, MLX spells each of them out in a dozen or two primitives, which for one token cost far more than the
arithmetic. Its attention also reads the keys once for each query head. These compute at once, as our layers do.
"""

import math
from functools import cache
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.native.bridge import to_array
from mlxmoe.patches import ATTENTION, Redirection

_LOWEST = np.finfo(np.float32).min


def with_fast_functions(model: nn.Module) -> nn.Module:
    """A twin of the model whose code finds these functions in `mx.fast`."""
    fast = SimpleNamespace(**vars(mx.fast) | {ATTENTION: attention, "rope": rope})
    stand_ins = {id(mx): SimpleNamespace(**vars(mx) | {"fast": fast})}

    def applies_to(function: Any) -> bool:
        names = function.__code__.co_names
        return ATTENTION in names or ("fast" in names and "rope" in names)

    twin: nn.Module = Redirection(stand_ins, applies_to, follows_calls=True).twin(model)
    return twin


def rope(
    x: mx.array,
    dims: int,
    *,
    traditional: bool,
    base: float | None,
    scale: float,
    offset: int | mx.array,
    freqs: mx.array | None = None,
) -> mx.array:
    """Rotate the first `dims` channels of x [batch, ..., tokens, channels]. Each of a batch may have its own offset."""
    (values,) = _on_host(x)
    frequencies = _frequencies(dims, base) if freqs is None else 1 / _on_host(freqs)[0]
    starts = np.asarray(offset, np.float32).reshape(-1, *[1] * (x.ndim - 2))
    positions = (starts + np.arange(x.shape[-2], dtype=np.float32)) * np.float32(scale)
    angles = positions[..., None] * frequencies
    cos = np.cos(angles)
    sin = np.sin(angles)
    first = np.s_[..., 0:dims:2] if traditional else np.s_[..., : dims // 2]
    second = np.s_[..., 1:dims:2] if traditional else np.s_[..., dims // 2 : dims]
    rotated = values.copy()
    rotated[first] = values[first] * cos - values[second] * sin
    rotated[second] = values[first] * sin + values[second] * cos
    return to_array(rotated, x.dtype)


@cache
def _frequencies(dims: int, base: float) -> HostArray:
    pairs = np.arange(dims // 2, dtype=np.float32)
    return np.exp(pairs * np.float32(-math.log(base) / len(pairs)))


def attention(
    q: mx.array, k: mx.array, v: mx.array, *, scale: float, mask: Any = None, sinks: mx.array | None = None, **more: Any
) -> mx.array:
    """Attention over arrays [batch, head, token, channel]. More than one query is left to MLX."""
    if more or q.shape[2] != 1:
        return mx.fast.scaled_dot_product_attention(q, k, v, scale=scale, mask=mask, sinks=sinks, **more)
    queries, keys, values = _on_host(q, k, v)
    batch, heads = q.shape[:2]
    by_key_head = (batch, k.shape[1], heads // k.shape[1], -1)  # heads that share keys are the rows of one product
    scores = (queries * np.float32(scale)).reshape(by_key_head) @ keys.swapaxes(-1, -2)
    scores = scores.reshape(batch, heads, 1, -1)
    if isinstance(mask, mx.array) and mask.dtype == mx.bool_:
        scores = np.where(np.asarray(mask), scores, _LOWEST)
    elif isinstance(mask, mx.array):
        with np.errstate(over="ignore"):  # such a mask may hold the lowest float
            scores += _on_host(mask)[0]
    top = scores.max(axis=-1, keepdims=True)
    sink_scores = -np.inf if sinks is None else _on_host(sinks)[0][:, None, None]
    top = np.maximum(top, sink_scores)
    with np.errstate(over="ignore", invalid="ignore"):
        weights = np.exp(scores - top)
        total = weights.sum(axis=-1, keepdims=True) + np.exp(sink_scores - top)
    y = weights.reshape(by_key_head) @ values
    return to_array(y.reshape(batch, heads, 1, -1) / total, mx.result_type(q, k, v))


def _on_host(*arrays: mx.array) -> list[HostArray]:
    """Views of them in float32. A cache's keys stay where they lie."""
    wide = [array.astype(mx.float32) for array in arrays]
    mx.eval(wide)
    return [np.asarray(array) for array in wide]
