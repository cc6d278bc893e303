"""One decode step for several replies: each gets its next token."""

from collections.abc import Sequence
from typing import cast

import mlx.core as mx
import numpy as np

from mlxmoe.engine.sampler import SamplerOutput
from mlxmoe.engine.sequence import Item, Reply
from mlxmoe.errors import ComputeError
from mlxmoe.experts.activity import Routing
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.manager import Engine, Events

CLEAR_EVERY = 256  # steps; MLX keeps freed buffers, and a growing cache frees ever larger ones


class Decoding:
    def __init__(self, engine: Engine, closing: Events) -> None:
        self._engine, self._closing = engine, closing
        self._uncounted: Routing | None = None  # of the step whose tokens are still unread
        self._steps = 0

    def step(self, replies: Sequence[Reply]) -> None:
        # A GPU is kept busy by queueing each step before the last one's tokens are read. Anywhere else,
        # a step runs as it is built, and that would only delay the tokens.
        network = self._engine.network
        looks_ahead = network.backend.is_lazy and not network.experts.reads_back
        if not looks_ahead and any(reply.pending for reply in replies):
            return self.finish(replies)
        going_on = [reply for reply in replies if reply.remaining > (reply.pending is not None)]
        picks, routing = self._launch(going_on) if going_on else ([], None)
        items = self._read(replies)
        self._uncounted = routing
        for reply, pick in zip(going_on, picks, strict=True):
            reply.pending = pick
            self._engine.grew(cast(Cache, reply.cache), reply.tokens[-1:])
        for reply, item in items:
            reply.give(item)
        if not looks_ahead:
            self.finish(going_on)
        self._steps += 1
        if self._steps % CLEAR_EVERY == 0:
            mx.clear_cache()

    def finish(self, replies: Sequence[Reply]) -> None:
        """Hand over any tokens that are pending."""
        for reply, item in self._read(replies):
            reply.give(item)

    def _launch(self, replies: Sequence[Reply]) -> tuple[list[SamplerOutput], Routing]:
        caches, is_lazy = [cast(Cache, reply.cache) for reply in replies], self._engine.network.backend.is_lazy
        # A step that waits for the disk can be cancelled, unless that would cost a cache or another reply.
        stop_on = replies[0].stop_on if len(replies) == 1 and not caches[0].needs_snapshots else self._closing
        with self._engine.stepping(_last_tokens(replies), caches, stop_on) as output:
            logits = output.logits if is_lazy else np.asarray(output.logits.astype(mx.float32))
            rows = [logits] if len(replies) == 1 else [logits[row : row + 1] for row in range(len(replies))]
            picks = [reply.sample(row) for reply, row in zip(replies, rows, strict=True)]  # type: ignore[arg-type]
            if is_lazy:
                self._engine.network.submit_step((picks, output.routing.experts), caches)
        return picks, output.routing

    def _read(self, replies: Sequence[Reply]) -> list[tuple[Reply, Item]]:
        picks = [(reply, reply.pending, int(reply.pending.token.item())) for reply in replies if reply.pending]
        if not picks:
            return []
        if self._uncounted:
            self._engine.account(self._uncounted)
            self._uncounted = None
        stats = self._engine.stats(for_chunk=True)
        items: list[tuple[Reply, Item]] = []
        for reply, pick, token in picks:
            reply.pending = None
            try:
                items.append((reply, reply.accept(pick, token, stats)))
            except ComputeError as error:
                items.append((reply, error))
        return items


def _last_tokens(replies: Sequence[Reply]) -> mx.array:
    if not any(reply.pending for reply in replies):
        return mx.array([reply.tokens[-1] for reply in replies])
    tokens = [reply.pending.token if reply.pending else mx.array(reply.tokens[-1:], mx.uint32) for reply in replies]
    return tokens[0] if len(tokens) == 1 else mx.concatenate(tokens)
