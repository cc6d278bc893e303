"""Messages between neighbouring ranks, over `mx.distributed`. The ring back end reaches no further than those."""

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import mlx.core as mx
import numpy as np

Body = bytes | memoryview

# A receiver must know how much is coming, so every message begins with a frame of this size, padded if need be.
# It has room for one token's work in most models, and a second transfer would take longer than the padding does.
FRAME = 8448  # bytes

_LENGTH = struct.Struct("<Q")
_HEADING = struct.Struct("<HHI")  # of a part: its kind, rank and length
_ALIGNMENT = 8  # bytes, so that arrays can be used where they arrive


class Kind(IntEnum):
    # Away from rank 0.
    ORDER = 0
    COMPUTE = 1
    END = 2
    # Towards it.
    ANSWER = 3
    FAILURE = 4
    NOTE = 5
    # Either way.
    LOST = 6


class Part(NamedTuple):
    kind: Kind
    rank: int  # whose it is; in LOST, the one that has gone
    body: Body = b""

    @property
    def text(self) -> str:
        return bytes(self.body).decode(errors="replace")


class Lost(Exception):
    def __init__(self, rank: int) -> None:
        self.rank = rank


class Wire:
    """It belongs to the thread that first uses it. Once a neighbour is lost, MLX would wait on it for ever."""

    def __init__(self, group: mx.distributed.Group) -> None:
        self._group = group
        # A stream of its own on the CPU: no GPU work ever waits for a peer, which Metal would take for a hang.
        self._stream = mx.new_thread_unsafe_stream(mx.cpu)
        self.neighbour = 0  # of the latest transfer
        self.transfers = 0

    def send(self, rank: int, parts: Sequence[Part]) -> None:
        pieces: list[Body] = []
        for kind, owner, body in parts:
            pieces += _HEADING.pack(kind, owner, len(body)), body, bytes(-len(body) % _ALIGNMENT)
        length = sum(map(len, pieces))
        pieces = [_LENGTH.pack(length), *pieces, bytes(max(0, FRAME - _LENGTH.size - length))]
        data = np.frombuffer(b"".join(pieces), np.uint8)
        for frame in (data[:FRAME], data[FRAME:]):
            if len(frame):
                self._finish(rank, mx.distributed.send(mx.array(frame), rank, group=self._group, stream=self._stream))

    def receive(self, rank: int) -> list[Part]:
        data = self._take(rank, FRAME)
        end = _LENGTH.size + _LENGTH.unpack_from(data)[0]
        if end > FRAME:
            data = memoryview(b"".join([data, self._take(rank, end - FRAME)]))
        message, parts = data[_LENGTH.size : end], []
        while message:
            kind, owner, length = _HEADING.unpack_from(message)
            if kind == Kind.LOST:
                raise Lost(owner)
            end = _HEADING.size + length
            parts.append(Part(Kind(kind), owner, message[_HEADING.size : end]))
            message = message[end + -end % _ALIGNMENT :]
        return parts

    def _take(self, rank: int, length: int) -> memoryview:
        array = mx.distributed.recv((length,), mx.uint8, rank, group=self._group, stream=self._stream)
        self._finish(rank, array)
        return np.asarray(array).data

    def _finish(self, rank: int, transfer: mx.array) -> None:
        self.neighbour = rank
        try:
            mx.eval(transfer)
        except RuntimeError:
            raise Lost(rank) from None
        self.transfers += 1
