"""A pass through a recorded model, for any sequences with any number of tokens each."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.decoders.recorded.recorder import ChooseHeads, Recording, RunExperts, RunMlp
from mlxmoe.experts.manager import Experts
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.interface import Backend, ForwardContext
from mlxmoe.kernels.native.backend import NativeBackend
from mlxmoe.kernels.native.bridge import floats
from mlxmoe.kernels.native.program import Frame, Program, Segment
from mlxmoe.kernels.recording.steps import Step
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.host import HostCache, HostState, HostWindow
from mlxmoe.memory.chunks import CHUNK
from mlxmoe.sparsity.native import NativeSparsity
from mlxmoe.sparsity.plan import SparsityPlan

ATTENTION_WORK = 1 << 19  # queries times keys in one call, between which a prefill can be cancelled
LEAST_QUERIES = 16


class RecordedDecoder:
    def __init__(
        self,
        recording: Recording,
        model: Any,
        backend: Backend,
        experts: Experts,
        dtype: str | None,
        context: ForwardContext,
        sparsity: SparsityPlan | None,
    ) -> None:
        assert isinstance(backend, NativeBackend)
        self._cpu, self._experts, self._context = backend.cpu, experts, context
        self._dtype = dtype or "float16"  # of the keys and values; activations are always float32
        self._program = Program(recording.steps, recording.layout)
        if sparsity:  # or else no pause asks for it
            self._sparsity = NativeSparsity(sparsity, model, backend.cpu)
        self._token, self._position, self._logits = recording.token, recording.position, recording.logits
        steps, self._shapes, self._state_size = (
            recording.steps.steps,
            recording.steps.cached,
            recording.steps.state_size,
        )
        # These two are by whether logits are wanted.
        self._ends = recording.cache_end, len(steps)
        self._widths = [recording.layout.width(end) for end in self._ends]
        self._pauses = [(number, step) for number, step in enumerate(steps) if step.kind == "pause"]
        self._stops = [(number, step) for number, step in enumerate(steps) if step.kind in ("pause", "attend")]
        # Arrays with the same window share a cache.
        self._windows = list(dict.fromkeys(recording.windows))
        self._owners = [self._windows.index(window) for window in recording.windows]
        self._places = [(owner, self._owners[:n].count(owner)) for n, owner in enumerate(self._owners)]

    def make_cache(self) -> list[Any]:
        caches: list[Any] = []
        for number, window in enumerate(self._windows):
            shapes = [shape for shape, owner in zip(self._shapes, self._owners, strict=True) if owner == number]
            caches.append(HostWindow(shapes, self._dtype, window) if window else HostCache(shapes, self._dtype))
        return [*caches, HostState(self._state_size)] if self._state_size else caches

    def can_drop_draft(self, cache: Cache) -> bool:
        """Whether a draft's wrong guesses can be cut off the cache."""
        return cache.can_drop_last

    def __call__(self, tokens: Sequence[Any], caches: Sequence[Cache]) -> mx.array:
        layers = [cache.layers for cache in caches]
        wants_logits, counts = self._context.wants_logits, list(map(len, tokens))
        segments = [
            segment for own, count in zip(layers, counts, strict=True) for segment in self._segments(own, count)
        ]
        frame = Frame(self._cpu, self._program, segments, self._widths[wants_logits], self._dtype)
        positions = [np.arange(own[0].offset, own[0].offset + count) for own, count in zip(layers, counts, strict=True)]
        frame[self._token][:, 0], frame[self._position][:, 0] = np.concatenate(tokens), np.concatenate(positions)
        self._run(frame, self._ends[wants_logits])
        for own, count in zip(layers, counts, strict=True):
            for cache in own:
                cache.offset += count
        return mx.array(frame[self._logits] if wants_logits else [])

    def _segments(self, caches: list[Any], count: int) -> list[Segment]:
        """One, unless a recurrent state is wanted on the way."""
        for cache in caches:
            cache.make_room(count)
        offset, state = caches[0].offset, caches[-1] if self._state_size else None
        source = last = state and state.values
        segments, done = [], 0
        for position, target in (*sorted(state.noted.items() if state else ()), (offset + count, last)):
            cached = [(caches[owner].layers[index], caches[owner].held + done) for owner, index in self._places]
            segments.append(Segment(position - offset - done, cached, source, target))
            source, done = target, position - offset
        return segments

    def _run(self, frame: Frame, end: int) -> None:
        context, done, groups = self._context, 0, None
        longest = 0 if frame.rows <= LEAST_QUERIES else int(frame[self._position].max()) + 1
        for number, step in self._stops if longest else self._pauses:
            if number >= end:
                break
            context.check()
            purpose = step.purpose
            if type(purpose) is RunExperts:
                predicts = self._experts.wants_prediction(purpose.layer) and purpose.predicts_from is not None
                frame.run(done, number if predicts else purpose.predicts_from or number, groups)
                self._run_experts(frame, step, predicts)
            else:
                frame.run(done, number, groups)
                if step.kind == "attend":
                    self._attend(frame, number, longest, groups)
                elif type(purpose) is ChooseHeads:
                    groups = self._choose_groups(frame, step)
                elif type(purpose) is RunMlp:
                    x, attention_input, y = (frame[buffer] for buffer in step.buffers)
                    y[:] = self._sparsity.feed_forward(purpose.layer, x, attention_input, context.is_decoding)
                else:  # a table
                    indices, rows = (frame[buffer] for buffer in step.buffers)
                    rows[:] = floats(purpose(mx.array(indices.astype(np.int32)))).reshape(rows.shape)
            done = number + 1
        frame.run(done, end, groups)

    def _run_experts(self, frame: Frame, step: Step, predicts: bool) -> None:
        x, chosen, y = frame[step.buffers[0]], frame[step.buffers[1]].astype(np.int32), frame[step.buffers[-1]]
        predicted = frame[step.buffers[2]].astype(np.int32) if predicts else None
        self._experts.fill(step.purpose.layer, x, chosen, predicted, y.reshape(*chosen.shape, -1))

    def _choose_groups(self, frame: Frame, step: Step) -> HostArray | None:
        x, is_kept = (frame[buffer] for buffer in step.buffers)
        groups = self._sparsity.choose_groups(step.purpose.layer, x) if self._context.is_decoding else None
        is_kept[:] = groups is None
        if groups is not None:
            np.put_along_axis(is_kept, groups, 1, axis=1)
        return groups

    def _attend(self, frame: Frame, number: int, keys: int, groups: HostArray | None) -> None:
        size = max(LEAST_QUERIES, min(CHUNK, ATTENTION_WORK // keys))
        for first in range(0, frame.rows, size):
            self._context.check()
            frame.run(number, number + 1, groups, (first, min(first + size, frame.rows)))
