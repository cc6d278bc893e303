"""What a sequence keeps on a recorded model. The kernels read and write it in place.

Each class serves all the layers of its kind, and has as much of the interface of mlx-lm's caches as `Cache` uses.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mlxmoe import pages
from mlxmoe.kernels.dtypes import HostArray, itemsize, numpy_type

STEP = 256  # tokens
GROWTH = 1.125  # at least, so that a long sequence is not copied at every step


class HostCache:
    """Keys and values for every token."""

    __slots__ = ("__dict__", "longest")  # prefixes keep and restore all other attributes
    state = ()

    def __init__(self, shapes: Sequence[tuple[int, int, int, int]], dtype: str) -> None:
        """A shape is heads, channels, bits (0 unless it is quantized) and group size."""
        self.offset = 0
        self.longest = sys.maxsize  # tokens; it keeps no room to grow past this
        self.layers = [_empty(*shape, dtype) for shape in shapes]  # [1, head, token, channel]: keys, or values

    @property
    def held(self) -> int:
        return self.offset

    def make_room(self, tokens: int) -> None:
        """It also gives back most of what a longer sequence left."""
        room, is_quantized = self.layers[0].shape[2], self.layers[0].dtype == np.uint8
        wanted = self.offset + tokens + is_quantized  # the kernels read a little past a row of codes
        if not wanted <= room <= 2 * wanted + STEP:
            grown = min(int(room * GROWTH), self.longest) if wanted > room else 0
            self._move(0, max(wanted, grown))

    def _move(self, first: int, room: int) -> None:
        for number, old in enumerate(self.layers):
            new = pages.empty((*old.shape[:2], -(-room // STEP) * STEP, old.shape[3]), old.dtype)
            new[:, :, : self.held - first] = old[:, :, first : self.held]
            self.layers[number] = new

    @property
    def nbytes(self) -> int:
        return sum([layer.nbytes for layer in self.layers])

    def is_trimmable(self) -> bool:
        return True

    def trim(self, tokens: int) -> None:
        self.offset -= tokens


class HostWindow(HostCache):
    """Keys and values for a sliding window, in order. Until the next pass it holds all of the last one too."""

    def __init__(self, shapes: Sequence[tuple[int, int, int, int]], dtype: str, size: int) -> None:
        super().__init__(shapes, dtype)
        self.size, self.start = size, 0  # the position of the first row

    @property
    def held(self) -> int:
        return self.offset - self.start

    def make_room(self, tokens: int) -> None:
        room, kept = self.layers[0].shape[2], min(self.held, self.size)
        if self.held + tokens > room or room > kept + tokens + 2 * STEP:
            self._move(self.held - kept, kept + max(tokens, STEP // 2))
            self.start = self.offset - kept

    def is_trimmable(self) -> bool:
        return self.offset <= self.size

    def at(self, position: int) -> dict[str, Any]:
        """Its attributes as they were at a position in the last pass."""
        start = max(self.start, position - self.size)
        layers = [layer[:, :, start - self.start : position - self.start] for layer in self.layers]
        return dict(vars(self), layers=layers, offset=position, start=start)


class HostState:
    """The states of convolutions and recurrent layers, laid out as the kernels like."""

    state = ()

    def __init__(self, size: int) -> None:
        self.offset, self.size = 0, size
        self.values: HostArray | None = None  # until the first pass, so that an empty cache is cheap to copy
        self.noted: dict[int, HostArray] = {}  # by position; the next pass fills them with the state there

    def make_room(self, tokens: int) -> None:
        if self.values is None:
            self.values = np.zeros(self.size, np.float32)

    def note_at(self, positions: Iterable[int]) -> None:
        self.noted = {position: np.empty(self.size, np.float32) for position in positions}

    def take_noted(self) -> dict[int, HostArray]:
        noted, self.noted = self.noted, {}
        return noted

    @property
    def nbytes(self) -> int:
        return 0 if self.values is None else self.values.nbytes


def _empty(heads: int, channels: int, bits: int, group_size: int, dtype: str) -> HostArray:
    if not bits:
        return np.empty((1, heads, 0, channels), numpy_type(dtype))
    return np.empty((1, heads, 0, channels * bits // 8 + channels // group_size * 2 * itemsize(dtype)), np.uint8)
