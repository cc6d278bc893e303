"""Plans one kernel for a run of small operations.

Most operations are inlined: a thread works out their elements where it needs them. The others are stages. A stage is a
loop that writes an output, or a buffer that is kept in the threadgroup's memory for later stages.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.metal.library import LANES
from mlxmoe.kernels.recording.steps import ELEMENTWISE, Buffer, Operation, Value, fresh

MOST_THREADS = 512  # of a threadgroup; M1 and M2 allow 1,024 only to kernels with few registers
MOST_THREADGROUPS = 256  # for one token
KEEP_FROM = 4  # reads of each element, from which keeping a result is cheaper than working it out again
LONGEST_SERIAL = 16  # elements that one thread reduces by itself
REDUCTIONS = ("sum", "max")
INLINED = (*ELEMENTWISE, "take")


class Strides(NamedTuple):
    """Where a view's elements lie in its buffer, in elements. Axes of size 1 are left out, and neighbours merged."""

    offset: int
    axes: list[tuple[int, int]]  # each one's size and stride

    @classmethod
    def of(cls, view: HostArray, base: HostArray) -> "Strides":
        axes: list[tuple[int, int]] = []
        for size, stride_bytes in zip(view.shape, view.strides, strict=True):
            if size == 1:
                continue
            stride = stride_bytes // view.itemsize
            if axes and axes[-1][1] == stride * size:
                size *= axes.pop()[0]
            axes.append((size, stride))
        return cls((view.ctypes.data - base.ctypes.data) // view.itemsize, axes)

    def places(self, numbers: HostArray) -> HostArray:
        """The places in the buffer of the view's elements with these numbers."""
        places = np.full(numbers.shape, self.offset)
        for size, stride in reversed(self.axes):
            numbers, index = np.divmod(numbers, size)
            places += index * stride
        return places


def strides_of(value: Value) -> Strides:
    assert value.buffer
    return Strides.of(value.array, value.buffer.stand_in)


@dataclass
class Stage:
    operation: Operation
    output: int | None  # the number of the kernel's output that it writes; None if it writes a kept buffer
    level: int = 0  # a barrier separates the levels
    is_split: bool = False  # whether each threadgroup does only its share, rather than all of it

    @property
    def buffer(self) -> Buffer:
        return written_by(self.operation)

    @property
    def count(self) -> int:
        """The turns of its outer loop."""
        operation = self.operation
        return (operation.inputs[0] if operation.kind == "put" else operation.out).array.size

    @property
    def reach(self) -> int:
        """The elements that each turn goes through."""
        kind = self.operation.kind
        return self.operation.inputs[0].shape[-1] if kind in (*REDUCTIONS, "argsort") else 1

    @property
    def lanes(self) -> int:
        """The threads that share a turn."""
        return LANES if self.operation.kind in REDUCTIONS and self.reach > LONGEST_SERIAL else 1

    def turns(self, threadgroups: int) -> int:
        """The turns that one threadgroup takes."""
        return math.ceil(self.count / threadgroups) if self.is_split else self.count


def written_by(operation: Operation) -> Buffer:
    assert operation.out.buffer
    return operation.out.buffer


def read_by(operation: Operation) -> list[Buffer]:
    return [value.buffer for value in operation.inputs if value.buffer]


class RunPlan:
    def __init__(self, operations: Sequence[Operation], outputs: Sequence[Buffer]) -> None:
        operations = [part for operation in operations for part in _shared_between_simd_groups(operation)]
        self._writers: defaultdict[Buffer, list[Operation]] = defaultdict(list)
        for operation in operations:
            self._writers[written_by(operation)].append(operation)
        self.inlined: dict[Buffer, Operation] = {}
        self.kept: list[Buffer] = []
        output_stages = [stage for pair in enumerate(outputs) for stage in self._output_stages(*pair)]
        self._choose_kept(output_stages)
        self.stages = [Stage(operation, None) for operation in operations if written_by(operation) in self.kept]
        self.stages += output_stages
        self._set_levels()
        self.threadgroups = self._split()
        widest = max(stage.turns(self.threadgroups) * stage.lanes for stage in self.stages)
        self.threads = min(MOST_THREADS, math.ceil(widest / LANES) * LANES)

    def _output_stages(self, number: int, buffer: Buffer) -> list[Stage]:
        """The buffer's own writers, or else a copy of what they kept."""
        writers = self._writers[buffer]
        is_read = any(buffer in read_by(other) for others in self._writers.values() for other in others)
        if _overlap(writers) or (is_read and writers[0].kind not in INLINED):
            whole = Value(buffer.stand_in, buffer)
            writers = [Operation("copy", whole, [whole])]
        return [Stage(writer, number) for writer in writers]

    def _choose_kept(self, output_stages: Sequence[Stage]) -> None:
        """Goes from the outputs backwards, and counts the elements that are read of each buffer."""
        reads: defaultdict[Buffer, float] = defaultdict(float)

        def count_reads(operation: Operation, times: float) -> None:
            stage = Stage(operation, None)
            for buffer in dict.fromkeys(read_by(operation)):
                reads[buffer] += times * stage.count * stage.reach

        for stage in output_stages:
            count_reads(stage.operation, 1)
        for buffer in reversed(_in_order_of_need(self._writers)):
            if not reads[buffer]:
                continue
            first, *others = self._writers[buffer]
            times = reads[buffer] / buffer.size
            is_inlinable = not others and first.kind in INLINED
            if is_inlinable and (times < KEEP_FROM or buffer.size == 1):  # the compiler hoists a single number
                self.inlined[buffer] = first
                count_reads(first, 1)
                continue
            self.kept.insert(0, buffer)
            for writer in (first, *others):
                count_reads(writer, 1)

    def _kept_behind(self, buffers: Collection[Buffer]) -> set[Buffer]:
        """The kept buffers that reading these would read."""
        found = set()
        seen = set(buffers)
        waiting = list(seen)
        while waiting:
            buffer = waiting.pop()
            if buffer in self.inlined:
                unseen = set(read_by(self.inlined[buffer])) - seen
                seen |= unseen
                waiting += unseen
            elif buffer in self._writers:
                found.add(buffer)
        return found

    def _set_levels(self) -> None:
        ready: dict[Buffer, int] = {}  # the level from which what has been written of it can be read
        for stage in self.stages:
            needed = self._kept_behind(read_by(stage.operation))
            if stage.output is None and _overlap(self._writers[stage.buffer]):
                needed.add(stage.buffer)
            stage.level = max((ready.get(buffer, 0) for buffer in needed), default=0)
            if stage.output is None:
                ready[stage.buffer] = max(ready.get(stage.buffer, 0), stage.level + 1)

    def _split(self) -> int:
        """Chooses the number of threadgroups for a token that leaves each thread the least to do."""
        readers = [self._readers_in(stage) for stage in self.stages]
        written_at = {buffer: self._written_at(buffer) for buffer in self.kept}
        heads = {stage.count for stage in self.stages if stage.lanes > 1 and stage.count <= MOST_THREADGROUPS}
        powers = {1 << power for power in range(MOST_THREADGROUPS.bit_length())}

        def cost_with(threadgroups: int) -> float:
            shared: set[Buffer] = set()  # every threadgroup needs all of these
            cost = threadgroups / LANES
            for stage, own_readers in reversed(list(zip(self.stages, readers, strict=True))):
                is_scattered = stage.operation.kind in ("argsort", "put")
                stage.is_split = not is_scattered and (stage.output is not None or stage.buffer not in shared)
                for buffer, moments in own_readers.items():
                    if not (stage.is_split and _same_threadgroups(written_at[buffer], moments, threadgroups)):
                        shared.add(buffer)
                rounds = math.ceil(stage.turns(threadgroups) * stage.lanes / MOST_THREADS)
                cost += rounds * math.ceil(stage.reach / stage.lanes)
            return cost

        best = min(sorted(heads | powers), key=cost_with)
        cost_with(best)
        return best

    # A moment is how far through its loop a stage is, from 0 to 1. It decides the threadgroup.

    def _written_at(self, buffer: Buffer) -> HostArray:
        """The moment at which each element is written. NaN if there is no one such moment."""
        moments = np.full(buffer.size, np.nan)
        writers = self._writers[buffer]
        if _overlap(writers) or writers[0].kind == "argsort":
            return moments
        for writer in writers:
            turns = np.arange(writer.out.array.size)
            moments[strides_of(writer.out).places(turns)] = turns / len(turns)
        return moments

    def _readers_in(self, stage: Stage) -> dict[Buffer, HostArray]:
        """For each kept buffer that the stage reads: the first and the last moment at which it reads each element."""
        behind = self._kept_behind(read_by(stage.operation))
        readers = {buffer: np.full((2, buffer.size), [[np.inf], [-np.inf]]) for buffer in behind}
        if not behind or stage.operation.kind in ("argsort", "put"):
            return readers
        numbers = np.arange(stage.count * stage.reach)
        moments = numbers // stage.reach / stage.count
        for buffer, places in self._reads(stage.operation, numbers):
            first, last = readers[buffer]
            if places is None:
                first[:] = 0
                last[:] = moments[-1]
            else:
                np.minimum.at(first, places, moments)
                np.maximum.at(last, places, moments)
        return readers

    def _reads(self, operation: Operation, numbers: HostArray) -> Iterator[tuple[Buffer, HostArray | None]]:
        """Kept buffers, with the places that these elements of the operation read. None if the data decides."""
        for position, value in enumerate(operation.inputs):
            behind = self._kept_behind([value.buffer]) if value.buffer else set()
            if operation.kind == "take" and position == 0:
                yield from ((buffer, None) for buffer in behind)
            elif behind and value.buffer in self.inlined:
                yield from self._reads(self.inlined[value.buffer], strides_of(value).places(numbers))
            elif behind:
                yield behind.pop(), strides_of(value).places(numbers)


def _same_threadgroups(written_at: HostArray, read_at: HostArray, threadgroups: int) -> bool:
    is_read = np.isfinite(read_at[0])
    owners = np.floor(written_at[is_read] * threadgroups + 1e-9)
    return bool((np.floor(read_at[:, is_read] * threadgroups + 1e-9) == owners).all())


def _overlap(writers: Sequence[Operation]) -> bool:
    """Whether a later one writes over an earlier one. The parts of a concatenation do not."""
    return any(np.shares_memory(one.out.array, other.out.array) for one, other in combinations(writers, 2))


def _in_order_of_need(writers: Mapping[Buffer, Sequence[Operation]]) -> list[Buffer]:
    """Every buffer comes after those that its writers read."""
    order: dict[Buffer, None] = {}

    def visit(buffer: Buffer) -> None:
        if buffer in writers and buffer not in order:
            for source in (source for writer in writers[buffer] for source in read_by(writer) if source is not buffer):
                visit(source)
            order[buffer] = None

    for buffer in list(writers):
        visit(buffer)
    return list(order)


def _shared_between_simd_groups(operation: Operation) -> list[Operation]:
    """One long reduction, such as a norm's, becomes a part for each SIMD group and then a reduction of the parts."""
    parts = MOST_THREADS // LANES
    if operation.kind not in REDUCTIONS or operation.out.array.size > 1:
        return [operation]
    (x,) = operation.inputs
    if x.array.size < MOST_THREADS or x.array.size % parts or not x.array.flags.c_contiguous:
        return [operation]
    partial = fresh((parts,))
    first = Operation(operation.kind, partial, [x.viewed(x.array.reshape(parts, -1))])
    return [first, Operation(operation.kind, operation.out, [partial])]
