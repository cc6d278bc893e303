"""Hands a pass's graph to the device, in parts where handing over the whole would cost memory.

MLX allocates an operation's result as it submits it, and holds its inputs until their command buffer has finished.
"""

import os
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.kv.cache import Cache, arrays_in, arrays_of, leaves
from mlxmoe.loader.loading import LoadPlan
from mlxmoe.options import LoadOptions

# By default a command buffer ends after 40 or 50 kernels, or as many million elements, of which a stack of experts has
# more by itself. The host waits once ten are unfinished, and so cannot build the next token's graph in time.
LARGE_BUFFERS = {"MLX_MAX_OPS_PER_BUFFER": 400, "MLX_MAX_MB_PER_BUFFER": 1_000_000}
PARTS = 4  # of a decode step
PARTS_FROM = 4 << 20  # bytes of cache; copying less costs no more than submitting in parts
LAYERS_FROM = 64  # tokens of prefill


class Submitter:
    """For a back end that computes a pass as it is built, which leaves nothing to hand over."""

    def configure(self, options: LoadOptions) -> None:
        """Follow a change of the options that are tuned."""

    def decoding(self) -> AbstractContextManager[object]:
        """The setting in which a decode step's work is submitted."""
        return nullcontext()

    def for_sampling(self, logits: mx.array) -> Any:
        """The logits, where this back end's samplers work."""
        return np.asarray(logits.astype(mx.float32))

    def step(self, outputs: Any, caches: Sequence[Cache]) -> None:
        """Start a decode step, given the caches that the last step may still be reading."""

    def draft(self, outputs: Any, caches: Sequence[Cache]) -> None:
        """Compute a draft's pass and its samples, and wait for them."""

    def prefill(self, tokens: int, caches: Sequence[Cache]) -> None:
        """Start a prefill pass of so many tokens."""


class GraphSubmitter(Submitter):
    """For a back end that builds a graph, which a device computes later."""

    def __init__(self, load_plan: LoadPlan, context: ForwardContext) -> None:
        self._context = context
        context.submit = self.layer
        # Weights that are cast for each step would all be held until a large buffer ends.
        self._may_use_large = not load_plan.casts_weights
        self._limits = {name: limit for name, limit in LARGE_BUFFERS.items() if name not in os.environ}
        self._unfinished: deque[mx.array] = deque()  # one for each part, evaluated when that is
        self.configure(load_plan.options)

    def configure(self, options: LoadOptions) -> None:
        self._large_buffers = options.large_command_buffers and self._may_use_large

    def decoding(self) -> AbstractContextManager[object]:
        """Large command buffers, for this thread and this block. In a prefill they would hold every activation."""
        return mx.config.scoped_update(**self._limits) if self._large_buffers else nullcontext()

    def for_sampling(self, logits: mx.array) -> Any:
        return logits

    def step(self, outputs: Any, caches: Sequence[Cache]) -> None:
        """Start a decode step, given the caches that the last step may still be reading.

        A cache is written in place only once the last step has finished reading it, and is otherwise copied whole. So
        each quarter of the layers waits until the last step is past them, which leaves the device two more to work on.
        """
        if sum([cache.nbytes for cache in caches]) < PARTS_FROM:
            self._unfinished.clear()
            with self.decoding():
                mx.async_eval(outputs)
            return
        with self._decoding_unless_growing(caches):
            for part in range(1, PARTS):
                self._submit(_state_of(caches, len(caches[0].layers) * part // PARTS), ahead=PARTS - 2)
            self._submit(arrays_in(outputs), ahead=PARTS - 2)

    def draft(self, outputs: Any, caches: Sequence[Cache]) -> None:
        """Submit a draft's pass whole, and wait for it. The last step has been read, so it holds no cache."""
        self._unfinished.clear()
        with self._decoding_unless_growing(caches):
            mx.eval(outputs)

    def _decoding_unless_growing(self, caches: Sequence[Cache]) -> AbstractContextManager[object]:
        """Caches that grow are copied, and MLX's own small buffers let the old ones go a few layers at a time."""
        before = sum([cache.nbytes for cache in caches])
        if before >= PARTS_FROM and sum([cache.measure() for cache in caches]) > before:
            return nullcontext()
        return self.decoding()

    def prefill(self, tokens: int, caches: Sequence[Cache]) -> None:
        """Submit a layer at a time, so that the activations of only two exist at once."""
        if tokens >= LAYERS_FROM:
            for layer in range(len(caches[0].layers)):
                self.layer(tokens, _state_of(caches, layer))

    def layer(self, tokens: int, arrays: list[mx.array]) -> None:
        """Submit one layer's work for so many tokens of prefill. The pass may be cancelled here."""
        if tokens >= LAYERS_FROM and not self._context.is_decoding:
            self._context.check()
            self._submit(arrays, ahead=1)

    def _submit(self, arrays: list[mx.array], ahead: int) -> None:
        if not arrays:  # a layer without a cache
            return
        while len(self._unfinished) > ahead:
            mx.eval(self._unfinished.popleft())
        # Holding a cache's own array would itself make the next write copy it.
        marker = mx.depends(mx.array(0), arrays)
        mx.async_eval(marker, arrays)
        self._unfinished.append(marker)


def _state_of(caches: Sequence[Cache], layer: int) -> list[mx.array]:
    if caches[0].slab and caches[0].slab.sizes:  # they all have parts of the same arrays
        caches = caches[:1]
    return arrays_of(list(leaves([cache.layers[layer] for cache in caches])))
