"""The fused step's two written kernels: a recurrence, and attention for a batch of unlike lengths."""

from typing import NamedTuple

import mlx.core as mx

from mlxmoe.kernels.metal import library
from mlxmoe.kernels.metal.library import LANES

STATE_ROWS = 4  # of a recurrent state, in one threadgroup
MOST_ATTENTION_GROUPS = 16  # SIMD groups that share one head's keys
ATTENTION_SUMS = 4096  # floats of threadgroup memory for their sums


class Recurrence(NamedTuple):
    heads: int
    key_heads: int
    keys_first: bool  # whether the state is [sequence, head, key, value], rather than [sequence, head, value, key]

    def __call__(self, state: mx.array, *inputs: mx.array) -> list[mx.array]:
        """The outputs and the next state, from q, k, v, the decay and perhaps beta, each float32 [tokens, channels]."""
        q, k, v, decay, *beta = inputs
        sequences = len(state)
        key_size = k.shape[1] // self.key_heads
        value_size = v.shape[1] // self.heads
        names = ("state", "q", "k", "v", "decay", "beta", "sizes")
        results: list[mx.array] = library.kernel("sequence_recur", names, ("y", "next_state"))(
            inputs=[state, q, k, v, decay, beta[0] if beta else decay, library.sizes(len(q) // sequences)],
            template=[
                ("T", state.dtype),
                ("HEADS", self.heads),
                ("KEY_HEADS", self.key_heads),
                ("KEY_SIZE", key_size),
                ("VALUE_SIZE", value_size),
                ("KEYS_FIRST", self.keys_first),
                ("HAS_BETA", bool(beta)),
                ("DECAYS_BY_CHANNEL", decay.shape[1] > self.heads),
            ],
            output_shapes=[v.shape, state.shape],
            output_dtypes=[mx.float32, state.dtype],
            grid=(LANES, value_size, sequences * self.heads),
            threadgroup=(LANES, min(STATE_ROWS, value_size), 1),
        )
        return results


def ragged_attention(
    q: mx.array, keys: mx.array, values: mx.array, spans: mx.array, sinks: mx.array | None, is_latent: bool
) -> mx.array:
    """Attention for scaled queries [sequence, head, 1, channel], over slabs [place, head, channel].

    `spans` [sequence, 2] has the first place that each sequence attends to, and the place after its last.
    """
    sequences, heads = q.shape[:2]
    size = (keys if is_latent else values).shape[2]
    groups = max(1, min(MOST_ATTENTION_GROUPS, ATTENTION_SUMS // size))
    y: mx.array = library.kernel("sequence_attend", ("q", "keys", "values", "spans", "sinks"), "y")(
        inputs=[q, keys, values, spans, q if sinks is None else sinks],
        template=[
            ("T", q.dtype),
            ("HEADS", heads),
            ("KEY_HEADS", keys.shape[1]),
            ("KEY_SIZE", keys.shape[2]),
            ("VALUE_SIZE", values.shape[2]),
            ("GROUPS", groups),
            ("LATENT", is_latent),
            ("HAS_SINKS", sinks is not None),
        ],
        output_shapes=[(sequences, heads * size)],
        output_dtypes=[q.dtype],
        grid=(LANES * groups, heads, sequences),
        threadgroup=(LANES * groups, 1, 1),
    )[0]
    return y
