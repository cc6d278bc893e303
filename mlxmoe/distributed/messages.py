"""An expert layer's work, and its result, as bytes."""

import struct
from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from mlxmoe.distributed.wire import Body
from mlxmoe.kernels.dtypes import FLOAT_TYPES, HostArray, numpy_type

_WORK = struct.Struct("<6I")
_RESULT = struct.Struct("<2I5Q")


class Work(NamedTuple):
    layer: int
    dtype: str
    x: HostArray  # [tokens, D]
    chosen: HostArray  # [tokens, k]
    predicted: HostArray | None  # the next layer's likely choices

    def in_parts(self, tokens: int) -> Iterator["Work"]:
        for part in (slice(at, at + tokens) for at in range(0, len(self.x), tokens)):
            predicted = None if self.predicted is None else self.predicted[part]
            yield self._replace(x=self.x[part], chosen=self.chosen[part], predicted=predicted)

    def pack(self) -> bytes:
        predicted = self.chosen[:, :0] if self.predicted is None else self.predicted
        sizes = (*self.x.shape, self.chosen.shape[1], predicted.shape[1])
        choices = np.concatenate([self.chosen, predicted], axis=1, dtype=np.int32, casting="unsafe")
        return b"".join([_WORK.pack(self.layer, FLOAT_TYPES.index(self.dtype), *sizes), _raw(choices), _raw(self.x)])

    @classmethod
    def unpack(cls, body: Body) -> Self:
        layer, kind, tokens, width, chosen, predicted = _WORK.unpack_from(body)
        choices = np.frombuffer(body, np.int32, tokens * (chosen + predicted), _WORK.size).reshape(tokens, -1)
        x = np.frombuffer(body, numpy_type(FLOAT_TYPES[kind]), offset=_WORK.size + choices.nbytes).reshape(-1, width)
        return cls(layer, FLOAT_TYPES[kind], x, choices[:, :chosen], choices[:, chosen:] if predicted else None)


class Figures(NamedTuple):
    """What a rank says of itself with every result."""

    wants_prediction: bool  # with the next layer's work
    is_streamed: bool
    share_bytes: int
    expert_bytes: int
    hits: int
    misses: int
    bytes_read: int


def pack_result(figures: Figures, outputs: list[HostArray]) -> bytes:
    """`outputs` has a row for each choice that fell to this rank, in the order of the choices."""
    return b"".join([_RESULT.pack(*figures), *map(_raw, outputs)])


def unpack_result(body: Body) -> tuple[Figures, Body]:
    return Figures(*_RESULT.unpack_from(body)), body[_RESULT.size :]


def _raw(array: HostArray) -> memoryview:
    return np.ascontiguousarray(array).data
