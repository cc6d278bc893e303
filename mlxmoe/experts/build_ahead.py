"""Builds a streamed decode step's graph one expert layer ahead of the GPU.

A layer's products are added to the graph before the host knows which experts it chose. They read their slots from an
array that is still blank, and the layer is then "open". Python goes on to build everything up to the next router
while the GPU computes this layer's choices. Only then does the host wait, fill in the slots through NumPy, and submit.

Nothing orders the host's writes against the GPU, so three rules do:

- Each layer of each step has a new array of slots, which is written once, before anything that reads it is submitted.
- An open layer's wait covers all earlier products, so after it any slot but the layer's own may be refilled.
- Code that evaluates arrays in mid-step calls `settle` first. If it does not, the step fails.
"""

import io
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.errors import ComputeError
from mlxmoe.experts.activity import by_token
from mlxmoe.experts.cache import NONE, ExpertCache
from mlxmoe.experts.prediction import Guess, likely_experts
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.interface import ExpertKernel

# Takes a layer, its choices and the next layer's likely ones. It returns when all of the chosen experts are in slots.
Fetch = Callable[[int, HostArray, HostArray | None], None]

_building: ContextVar["BuildAhead | None"] = ContextVar("building", default=None)


def settle() -> None:
    """Make it safe to evaluate any array of the decode step that this thread is building, if there is one."""
    builder = _building.get()
    if builder:
        builder.settle()


@dataclass(slots=True)
class _OpenLayer:
    number: int
    experts: mx.array  # [..., k]
    guess: Guess | None  # the next layer's likely experts
    submitted: list[Any]  # the two above, and all earlier products that may be unfinished
    slots: mx.array  # [..., k], a lazy view of `blank`
    blank: HostArray  # flat


class BuildAhead:
    def __init__(self, cache: ExpertCache, fetch: Fetch, pending: list[mx.array]) -> None:
        """`pending` is the store's list of results whose graphs may still read slots."""
        self._cache = cache
        self._fetch = fetch
        self._pending = pending
        self._open: _OpenLayer | None = None
        self.is_usable = True  # until the model's code is seen to evaluate an open layer

    @property
    def is_building(self) -> bool:
        return _building.get() is self

    def step(self, build: Callable[[], mx.array]) -> mx.array:
        """Build one decode step, whose layers may be left open. None is open in the logits that this returns."""
        token = _building.set(self)
        try:
            logits = build()
            self.settle(logits)
            return logits
        except BaseException:
            self._abandon()
            raise
        finally:
            _building.reset(token)

    def open(self, layer: int, kernel: ExpertKernel, x: mx.array, experts: mx.array, guess: Guess | None) -> mx.array:
        """The layer's result, as a graph whose slots are blank. The layer before it must have been settled."""
        submitted = [experts, guess, *self._pending]
        mx.async_eval(submitted)  # does nothing if settling the last layer has submitted them
        self._pending.clear()
        # Zeros are valid slots, so even a graph that is abandoned reads nothing out of bounds.
        buffer = mx.array(np.zeros((1, *experts.shape), np.uint32))
        slots = buffer.squeeze(0)
        blank = np.frombuffer(buffer, np.uint32)  # type: ignore[call-overload]
        self._open = _OpenLayer(layer, experts, guess, submitted, slots, blank)
        result = kernel(x, experts, slots)
        self._pending.append(result)
        return result

    def settle(self, *outputs: Guess | None) -> None:
        """Fill in the slots of the open layer, if there is one, and submit its products and `outputs`."""
        layer = self._open
        if layer is None:
            return
        self._check_unread(layer)
        slot_of = self._cache.slot_of[layer.number].__getitem__
        mx.eval(layer.submitted)  # the layer's one wait

        # The GPU is idle from here until the submission, so whatever can wait comes after it.
        self._cache.settle()
        chosen = np.asarray(layer.experts).ravel().tolist()
        slots = list(map(slot_of, chosen))
        has_missed = NONE in slots
        if has_missed:
            self._fetch_for(layer)
            slots = list(map(slot_of, chosen))
        layer.blank[:] = slots
        self._open = None
        mx.async_eval(outputs, self._pending)

        if not has_missed:
            self._fetch_for(layer)  # which only keeps the books, and reads ahead

    def _fetch_for(self, layer: _OpenLayer) -> None:
        self._fetch(layer.number, by_token(layer.experts), likely_experts(layer.guess))

    def _check_unread(self, layer: _OpenLayer) -> None:
        if _is_lazy(layer.slots):
            return
        self.is_usable = False
        raise ComputeError(
            "This model's code evaluated a layer before its streamed experts had been chosen, so this reply was "
            "ended. Later ones will wait at each layer instead. Load it with build_ahead=False to do so from the start."
        )

    def _abandon(self) -> None:
        """Finish a failed step's products. Its caches may still refer to them, and would read the pool much later."""
        layer = self._open
        self._open = None
        mx.eval(self._pending, layer.submitted if layer else None)
        self._pending.clear()


def _is_lazy(array: mx.array) -> bool:
    """Whether an array has yet to be submitted. MLX shows that only by drawing its operation, which it then drops."""
    drawing = io.StringIO()
    mx.export_to_dot(drawing, array)
    return "->" in drawing.getvalue()
