"""Gives each of a program's buffers a place, which others take before and after its life."""

from collections.abc import Iterable, Mapping, Sequence

from mlxmoe.kernels.recording.steps import Buffer, Operation, Step

LINE = 16  # floats in a cache line

Lives = dict[Buffer, tuple[int, int]]


class BufferLayout:
    """Buffers that only one local step uses are in a thread's scratch. The others have a row for each token."""

    def __init__(self, steps: Sequence[Step], inputs: Sequence[Buffer], outputs: Sequence[Buffer]) -> None:
        used = [[*step.buffers, *(b for each in step.operations for b in _buffers(each))] for step in steps]
        lives = _lives([inputs, *used, outputs])
        shared = {*inputs, *outputs, *(buffer for step in steps for buffer in step.buffers)}
        self.in_rows = _first_fit({b: life for b, life in lives.items() if life[0] < life[1] or b in shared})
        local = _lives(_buffers(operation) for step in steps for operation in step.operations)
        self.in_scratch = _first_fit({buffer: life for buffer, life in local.items() if buffer not in self.in_rows})
        self._inputs, self._used = inputs, used

    def width(self, end: int | None = None) -> int:
        """The floats for each token that the steps before `end` need."""
        return extent(self.in_rows, {buffer for buffers in (self._inputs, *self._used[:end]) for buffer in buffers})


def extent(starts: Mapping[Buffer, int], buffers: Iterable[Buffer]) -> int:
    return max((starts[buffer] + buffer.size for buffer in buffers if buffer in starts), default=0)


def _buffers(operation: Operation) -> list[Buffer]:
    return [value.buffer for value in (operation.out, *operation.inputs) if value.buffer]


def _lives(uses: Iterable[Iterable[Buffer]]) -> Lives:
    """The first and the last moment of each, in order of the first."""
    lives: Lives = {}
    for moment, buffers in enumerate(uses):
        for buffer in buffers:
            lives[buffer] = lives[buffer][0] if buffer in lives else moment, moment
    return lives


def _first_fit(lives: Lives) -> dict[Buffer, int]:
    starts: dict[Buffer, int] = {}
    taken: list[tuple[int, int, int]] = []  # start, end, and last moment
    for buffer, (first, last) in lives.items():
        taken, start = sorted([each for each in taken if each[2] >= first]), 0
        for other, end, _ in taken:
            if start + buffer.size <= other:
                break
            start = end
        starts[buffer] = start
        taken.append((start, start + -(-buffer.size // LINE) * LINE, last))
    return starts
