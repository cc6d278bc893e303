"""Pieces: the runs of one sequence's tokens that go through the model's code in separate calls.

MLX chooses its kernels by the arrays' shapes, and a family's code may take another route for a single token. So a
token's result is the same in two runs only if it is in the same piece in both. A pass may hold any number of pieces.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import mlx.core as mx

from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.kv.cache import Cache, arrays_of, leaves


class Piece:
    """A call for `in_lockstep`. It runs each layer after the earlier pieces of its sequence have."""

    def __init__(self, model: Any, context: ForwardContext, cache: Cache, start: int, tokens: Any) -> None:
        """`start` is the position of its first token in the sequence."""
        self._model = model
        self._context = context
        self._cache = cache
        self._start = start
        self._tokens = tokens
        self._turns = 0

    def __call__(self) -> mx.array:
        logits: mx.array = self._model(mx.array(self._tokens)[None], cache=self._cache.layers)[0]
        if self._turns == 1 and len(self._tokens) > 1:  # it met no experts, at which it would have been submitted
            for layer in self._cache.layers:
                self._context.submit(len(self._tokens), arrays_of(list(leaves([layer]))))
        return logits

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Around each stretch of the call, from one expert layer to the next."""
        self._turns += 1
        recording = self._cache.recording
        with ExitStack() as stack:
            if recording:
                stack.enter_context(recording.watching(self._start + len(self._tokens)))
            if self._turns == 1 and self._start > len(self._cache):
                stack.enter_context(self._showing_start())
            yield

    @contextmanager
    def _showing_start(self) -> Iterator[None]:
        """A model begins by making masks from its layers' offsets, but earlier pieces have not reached most layers."""
        before_pass = len(self._cache)
        behind = [layer for layer in leaves(self._cache.layers) if vars(layer).get("offset") == before_pass]
        for layer in behind:
            layer.offset = self._start
        try:
            yield
            assert all(layer.offset == self._start for layer in behind), "a piece overtook an earlier one"
        finally:
            for layer in behind:
                layer.offset = before_pass
