"""A program as it is being written: steps, and the small operations of local steps. `src/program.h` describes them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import Shape

# In the order of src/local.h, each with its NumPy twin, which works out constants.
ELEMENTWISE: dict[str, Any] = {
    "copy": np.positive, "negative": np.negative, "abs": np.abs, "square": np.square, "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x), "exp": np.exp, "sigmoid": lambda x: 1 / (1 + np.exp(-x)), "tanh": np.tanh,
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide, "maximum": np.maximum,
    "minimum": np.minimum, "less": np.less, "less_equal": np.less_equal, "equal": np.equal, "select": np.where,
    "log": np.log, "log1p": np.log1p, "expm1": np.expm1, "erf": np.vectorize(math.erf), "sin": np.sin, "cos": np.cos,
    "floor": np.floor, "truncate": np.trunc, "power": np.power,
}  # fmt: skip
OPERATIONS = (*ELEMENTWISE, "sum", "max", "argsort", "take", "put")
STEPS = ("pause", "local", "lookup", "project", "by_head", "append", "attend", "convolve", "recur")
MOST_PRODUCTS = 4
STATE_COLUMNS = 32


class Unrecordable(Exception):
    """The code does something that a program cannot."""


class Buffer:
    """So many floats for each token."""

    def __init__(self, size: int) -> None:
        self.size, self.stand_in = size, np.empty(size, np.float32)  # never touched, but NumPy can work out its views


class Value(NamedTuple):
    """A view of a buffer; or, without one, a constant."""

    array: HostArray
    buffer: Buffer | None = None

    @property
    def shape(self) -> Shape:
        return self.array.shape

    def viewed(self, array: HostArray) -> "Value":
        return Value(array, self.buffer)

    def broadcast(self, shape: Shape) -> "Value":
        return self if self.shape == shape else self.viewed(np.broadcast_to(self.array, shape))

    def along(self, axis: int) -> "Value":
        """With that axis last."""
        return self.viewed(np.moveaxis(self.array, axis, -1))


def constant(values: Any) -> Value:
    return Value(np.asarray(values, np.float32))


def fresh(shape: Shape) -> Value:
    if not math.prod(shape):
        raise Unrecordable("it makes an empty array")
    buffer = Buffer(math.prod(shape))
    return Value(buffer.stand_in.reshape(shape), buffer)


class Operation(NamedTuple):
    """The operands have one shape. An axis that it reduces, sorts or indexes comes after that."""

    kind: str
    out: Value
    inputs: Sequence[Value]


@dataclass
class Step:
    kind: str
    buffers: list[Buffer] = field(default_factory=list)  # its inputs, and then its outputs
    numbers: Sequence[int | HostArray] = ()  # an array stands for its place among the constants
    matrices: list[Any] = field(default_factory=list)  # the kernels' own, or float32 arrays
    operations: list[Operation] = field(default_factory=list)
    purpose: Any = None  # of a pause


class CachedShape(NamedTuple):
    heads: int
    channels: int
    bits: int = 0
    group_size: int = 0


class Steps:
    def __init__(self) -> None:
        self.steps: list[Step] = []
        self.cached: list[CachedShape] = []
        self.state_size = 0  # floats that each sequence keeps
        self._projections: dict[tuple[Buffer, int], Step] = {}  # by input and columns
        self._is_open = False  # whether the last step takes more operations

    def operate(self, kind: str, out: Value, *inputs: Value) -> Value:
        if not out.array.size:
            return out
        if not self._is_open:
            self.steps.append(Step("local"))
        self.steps[-1].operations.append(Operation(kind, out, inputs))
        self._is_open = True
        return out

    def map(self, kind: str, *inputs: Value) -> Value:
        if all(each.buffer is None for each in inputs):
            with np.errstate(all="ignore"):
                return constant(ELEMENTWISE[kind](*(each.array for each in inputs)))
        shape = np.broadcast_shapes(*(each.shape for each in inputs))
        return self.operate(kind, fresh(shape), *(each.broadcast(shape) for each in inputs))

    def copy(self, x: Value) -> Value:
        return self.operate("copy", fresh(x.shape), x)

    def reshape(self, x: Value, shape: Shape) -> Value:
        array = x.array.reshape(shape)
        if x.buffer is None or np.may_share_memory(array, x.array):
            return x.viewed(array)
        return self.reshape(self.copy(x), shape)

    def whole(self, x: Value) -> Buffer:
        """A buffer that holds just these numbers, in order."""
        if x.buffer and x.array.size == x.buffer.size and x.array.flags.c_contiguous:
            return x.buffer
        return self.whole(self.copy(x))

    def add(self, kind: str, inputs: Sequence[Value], shape: Shape | None = None, **details: Any) -> Value:
        """A step of that kind, and its output if it has a shape for one."""
        out = constant(0) if shape is None else fresh(shape)
        buffers = [*map(self.whole, inputs), *([out.buffer] if out.buffer else [])]
        self.steps.append(Step(kind, buffers, **details))
        self._is_open = False
        return out

    def pause(self, inputs: Sequence[Value], shapes: Sequence[Shape], purpose: Any) -> list[Value]:
        """A pause with an output of each shape."""
        self.add("pause", inputs, purpose=purpose)
        step = self.steps[-1]
        outputs = [fresh(shape) for shape in shapes]
        step.buffers += map(self.whole, outputs)
        return outputs

    def project(self, x: Value, matrix: Any, rows: int) -> Value:
        """It joins an earlier step that has the same input, if there is one."""
        source, shape = self.whole(x), (*x.shape[:-1], rows)
        earlier = self._projections.get((source, x.shape[-1]))
        if earlier and len(earlier.matrices) < MOST_PRODUCTS:
            earlier.buffers.append(self.whole(out := fresh(shape)))
            earlier.matrices.append(matrix)
            return out
        out = self.add("project", [Value(source.stand_in, source)], shape, matrices=[matrix])
        self._projections[source, x.shape[-1]] = self.steps[-1]
        return out

    def fence(self) -> int:
        """Nothing later joins a step from before here. Returns the number of the next step."""
        self._projections, self._is_open = {}, False
        return len(self.steps)

    def keep_state(self, size: int) -> int:
        """Where so many more floats of a sequence's state begin."""
        start, self.state_size = self.state_size, self.state_size + -(-size // 16) * 16  # in whole cache lines
        return start
