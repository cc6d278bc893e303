"""Draws a token from each row of logits: with one kernel, or with MLX's operations, which sort the vocabulary.

Both take the token whose logit, over the temperature, is largest once Gumbel noise is added. The noise is a function of
a key and the token's number, so the two draw the same token, and a row's token does not depend on the other rows.
"""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.metal import library
from mlxmoe.kernels.metal.library import LANES

MOST_THREADS = 1024  # for a row; each takes four logits at a time
LEAST_GAP = -3e38  # below the largest logit, so that only minus infinity is dropped
NO_TOP_P = 2.0  # which no rounding of the total can reach
SETTINGS = struct.Struct("<3fI8sI4x")  # of a row, as sampling_draw.metal reads them


class Draw(NamedTuple):
    """How to draw from one row. As in mlx-lm, the filters see the probabilities before the temperature."""

    key: bytes  # 8 random bytes
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def draw_by_kernel(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """The tokens, [rows]. They lie within the vocabulary whatever the logits."""
    rows, vocabulary = logits.shape
    threads = min(MOST_THREADS, LANES * math.ceil(vocabulary / (4 * LANES)))
    tokens: mx.array = library.kernel("sampling_draw", ("logits", "settings"), "tokens")(
        inputs=[logits, _settings(draws, vocabulary)],
        template=[("T", logits.dtype)],
        output_shapes=[(rows,)],
        output_dtypes=[mx.uint32],
        grid=(threads, rows, 1),
        threadgroup=(threads, 1, 1),
    )[0]
    return tokens


def draw_by_sorting(logits: mx.array, draws: Sequence[Draw]) -> mx.array:
    """The reference for `draw_by_kernel`, and its fallback."""
    vocabulary = logits.shape[-1]
    settings = _settings(draws, vocabulary)
    coldness, top_p, least_gap = mx.split(settings.view(mx.float32)[:, :3], 3, axis=1)
    top_k, first_key, second_key = mx.split(settings[:, 3:6], 3, axis=1)

    logits = logits.astype(mx.float32)
    places = mx.arange(vocabulary, dtype=mx.uint32)[None]
    needs_order = any(draw.top_k or draw.top_p < 1 for draw in draws)
    tokens = mx.argsort(-logits, axis=1) if needs_order else mx.broadcast_to(places, logits.shape)
    logits = mx.take_along_axis(logits, tokens, axis=1)
    gaps = logits - logits.max(axis=1, keepdims=True)
    passes = gaps >= least_gap
    if needs_order:
        masses = mx.cumsum(mx.exp(gaps), axis=1)
        last_place = (masses < top_p * masses[:, -1:]).sum(axis=1, keepdims=True)
        least_logit = mx.take_along_axis(logits, mx.minimum(last_place, vocabulary - 1), axis=1)
        passes = passes & (places < top_k) & (logits >= least_logit)  # top-p keeps all of those that tie
    scores = mx.where(passes, gaps * coldness + _noise(tokens, first_key, second_key), -math.inf)
    return mx.take_along_axis(tokens, scores.argmax(axis=1, keepdims=True), axis=1)[:, 0]


def _settings(draws: Sequence[Draw], vocabulary: int) -> mx.array:
    rows = [
        SETTINGS.pack(
            1 / draw.temperature,
            draw.top_p if draw.top_p < 1 else NO_TOP_P,
            math.log(draw.min_p) if draw.min_p else LEAST_GAP,
            min(draw.top_k or vocabulary, vocabulary),
            draw.key,
            vocabulary,
        )
        for draw in draws
    ]
    return mx.array(np.frombuffer(b"".join(rows), np.uint32).reshape(len(rows), -1))


def _noise(tokens: mx.array, first_key: mx.array, second_key: mx.array) -> mx.array:
    """Gumbel noise for each token, as in sampling_shared.metal."""
    bits = _mixed(_mixed(tokens + first_key) ^ second_key)
    uniform = mx.minimum((bits.astype(mx.float32) + 0.5) / 2.0**32, 1 - 2.0**-24)
    return -mx.log(-mx.log1p(-uniform))


def _mixed(bits: mx.array) -> mx.array:
    bits = (bits ^ (bits >> 16)) * mx.array(0x85EBCA6B, mx.uint32)
    bits = (bits ^ (bits >> 13)) * mx.array(0xC2B2AE35, mx.uint32)
    return bits ^ (bits >> 16)
