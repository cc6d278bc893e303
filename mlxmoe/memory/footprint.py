"""The sizes of a model's parts, from which its memory is planned."""

from dataclasses import dataclass

from mlxmoe.memory.chunks import CHUNK, GPU_CHUNKS, PIECES
from mlxmoe.memory.consumers import CacheUsage

GROWTH_STEP = 256  # tokens that a cache takes room for at once
TOKEN_ID_BYTES = 64  # a Python integer, and its places in the lists of a request, a sequence and a cache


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
    snapshot_bytes: int = 0  # a sequence's recurrent state and full sliding windows
    recurrent_bytes: int = 0  # a sequence's recurrent state
    window_per_token: int = 0  # of sliding windows, until they are full
    state_copies: int = 0  # of a sequence's state, that a pass holds beside the state itself
    state_allowance: int = 0  # the part of `working` that is for one sequence's state, its copies and its snapshots
    logit_bytes: int = 0  # a sequence's logits, and its sampler's copies
    overhead_per_token: int = 0  # the token's id, and its part of the arrays that are copied when a cache grows
    # A recorded model's cache grows by this factor, in whole steps. MLX's grows by a step from whatever it holds.
    cache_growth: float | None = None
    longest_chunk: int = CHUNK  # tokens
    on_gpu: bool = False
    freed_buffers: int = 0  # that MLX may keep, to use again
    gathered: int = 0  # experts that a prefill copies out of a pool
    read_buffer: int = 0  # of each reading thread
    longest_in_time: int = GPU_CHUNKS[-1]  # tokens; with more, one dense product would hold a GPU for too long
    slice_scores: int = 0  # the part of `working` for the scores of attention's slices
    # What a prefill holds where attention is neither fused nor sliced: for each query and key, and for each key.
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
    def scores_per_token(self) -> int:
        """What attention holds for each token of context, in the shortest piece or chunk."""
        return self.attention_bytes(PIECES[-1] if self.on_gpu else CHUNK, 1)

    @property
    def per_token(self) -> int:
        """All that a token of context costs."""
        return self.kv_per_token + self.overhead_per_token + self.scores_per_token

    def state_bytes(self, length: int) -> int:
        """The most that the recurrent state and sliding windows of a sequence of this length take."""
        if not length:
            return 0
        full = self.snapshot_bytes + CHUNK * self.window_per_token  # a window holds all of its last pass
        return min(full, self.recurrent_bytes + self.window_per_token * self._room(length, length))

    def cache_bytes(self, length: int, context: int) -> int:
        """The most that a cache of this length takes, with the room that it keeps to grow into."""
        return self._room(length, context) * self.kv_per_token + self.state_bytes(length)

    def _room(self, length: int, context: int) -> int:
        """The most tokens that a cache of this length has room for."""
        if self.cache_growth is None:
            return length + GROWTH_STEP
        outgrown = _in_steps(length) - GROWTH_STEP
        return _in_steps(max(length, min(int(outgrown * self.cache_growth), context)))

    def pass_copies(self, length: int) -> int:
        """What a pass holds for a sequence of this length, beside its cache and its activations."""
        return self.state_copies * self.state_bytes(length) + self.logit_bytes if length else 0

    def kv_room_for(self, usage: CacheUsage) -> int:
        """What open caches need of a plan's `kv_bytes`. The room to work has one sequence's copies and spare step."""
        spare_step = GROWTH_STEP * self.kv_per_token if self.cache_growth is None else 0
        allowed_for = self.pass_copies(usage.tokens) + spare_step
        return max(0, usage.peak_bytes + usage.tokens * self.scores_per_token - allowed_for)


def _in_steps(tokens: int) -> int:
    return tokens + -tokens % GROWTH_STEP
