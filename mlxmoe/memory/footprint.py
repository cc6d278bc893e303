"""The sizes of a model's parts, from which its memory is planned."""

from dataclasses import dataclass

from mlxmoe.memory.chunks import CHUNK, GPU_CHUNKS, PIECES


@dataclass(frozen=True)
class Footprint:
    """What a model needs, in bytes."""

    shared: int
    experts: int
    smallest_cache: int  # one expert of each size
    working: int  # activations of a CHUNK, recurrent state, temporary copies
    kv_per_token: int
    trained_context: int | None  # tokens
    working_per_token: int = 0  # of a longer chunk
    checkpoint: int = 0  # recurrent state and sliding windows
    longest_chunk: int = CHUNK  # tokens
    on_gpu: bool = False
    freed_buffers: int = 0  # that MLX may keep, to use again
    gathered: int = 0  # experts that a prefill copies out of a pool
    read_buffer: int = 0  # of each reading thread
    # What a prefill holds where attention is not one fused kernel: for each query and key, and for each key.
    score_bytes: int = 0
    expanded_key_bytes: int = 0
    piece_scores: int = 0  # the most that a piece's scores may take, unless it is the shortest

    def piece_size(self, position: int) -> int:
        """The tokens in the piece that starts here. It depends on the model alone, and never on free memory."""
        keys = position - position % PIECES[0] + PIECES[0]
        return next((size for size in PIECES if self.score_bytes * size * keys <= self.piece_scores), PIECES[-1])

    def attention_bytes(self, queries: int, keys: int, in_pieces: bool = False) -> int:
        if in_pieces:  # the room to work has what longer pieces take
            queries = min(queries, PIECES[-1])
        return (self.score_bytes * queries + self.expanded_key_bytes) * keys

    @property
    def per_token(self) -> int:
        """Of context: its keys and values, and its scores in the shortest chunk."""
        return self.kv_per_token + self.attention_bytes(GPU_CHUNKS[0] if self.on_gpu else CHUNK, 1)
