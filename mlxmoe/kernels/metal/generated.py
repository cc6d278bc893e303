"""Writes the Metal kernel for a run of small operations. It computes in float32, whatever it reads and writes."""

import hashlib
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.metal import library
from mlxmoe.kernels.metal.stages import REDUCTIONS, RunPlan, Stage, Strides, strides_of
from mlxmoe.kernels.recording.steps import Buffer, Operation, Unrecordable, Value

MOST_BUFFERS = 31  # arguments of a Metal kernel
THREADGROUP_FLOATS = 8192  # Metal gives a threadgroup 32 KiB
LONGEST_SORT = 4096  # its work grows with the square

EXPRESSIONS = {
    "copy": "{0}",
    "negative": "-{0}",
    "abs": "abs({0})",
    "square": "{0} * {0}",
    "sqrt": "precise::sqrt({0})",
    "rsqrt": "precise::rsqrt({0})",
    "exp": "precise::exp({0})",
    "sigmoid": "logistic({0})",
    "tanh": "hyperbolic_tangent({0})",
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": "{0} * {1}",
    "divide": "{0} / {1}",
    "maximum": "larger({0}, {1})",
    "minimum": "smaller({0}, {1})",
    "less": "float({0} < {1})",
    "less_equal": "float({0} <= {1})",
    "equal": "float({0} == {1})",
    "select": "{0} != 0 ? {1} : {2}",
    "log": "precise::log({0})",
    "log1p": "log_of_1_plus({0})",
    "expm1": "exp_minus_1({0})",
    "erf": "error_function({0})",
    "sin": "precise::sin({0})",  # the fast ones are wrong at RoPE's large angles
    "cos": "precise::cos({0})",
    "floor": "floor({0})",
    "truncate": "trunc({0})",
    "power": "precise::pow({0}, {1})",
}
TYPE_NAMES = {mx.float32: "float", mx.float16: "float16_t", mx.bfloat16: "bfloat16_t", mx.uint32: "uint"}
PRELUDE = """\
uint row = threadgroup_position_in_grid.y;
uint part = threadgroup_position_in_grid.x;
uint member = thread_index_in_threadgroup;
uint simd_group = simdgroup_index_in_threadgroup;
uint lane = thread_index_in_simdgroup;
"""


class Source(NamedTuple):
    """How a kernel reads a buffer that it does not write."""

    arrays: tuple[Hashable, ...]  # the caller's names for the arrays that hold it
    expression: str  # of element {i} for the token `row`; {0}, {1} and so on are the arrays


def columns_of(array: Hashable, width: int, first: int = 0) -> Source:
    """A buffer that is some of the columns of an array [tokens, width]."""
    return Source((array,), f"float({{0}}[row * {width} + {first} + {{i}}])")


class GeneratedKernel:
    """Call it with the arrays that `inputs` names. It gives an array [tokens, size] for each output."""

    def __init__(
        self,
        operations: Sequence[Operation],
        sources: Mapping[Buffer, Source],
        outputs: Sequence[tuple[Buffer, mx.Dtype]],
        narrow_type: mx.Dtype,
    ) -> None:
        """Constants that `narrow_type` holds exactly, such as a norm's weights, are stored in it."""
        plan = RunPlan(operations, [buffer for buffer, _ in outputs])
        constants = _Constants(narrow_type)
        writer = _Writer(plan, sources, outputs, constants)
        source = writer.source()
        self.inputs = list(writer.inputs)
        packed = constants.packed()
        self._constants = list(packed.values())
        self._sizes = [buffer.size for buffer, _ in outputs]
        self._types = [dtype for _, dtype in outputs]
        self._output_count = len(outputs)
        output_names = [f"out{number}" for number in range(len(outputs))]
        if writer.spilled:
            output_names.append("spill")
            self._sizes.append(plan.threadgroups * writer.spilled)
            self._types.append(mx.float32)
        input_names = (*writer.inputs.values(), *packed)
        if len(input_names) + len(output_names) > MOST_BUFFERS:
            raise Unrecordable("a run of its operations uses more arrays than a Metal kernel can")
        name = f"generated_{hashlib.sha256(source.encode()).hexdigest()[:12]}"  # like layers share one kernel
        self._kernel = library.kernel(name, input_names, tuple(output_names), body=source)
        self._threads = plan.threads
        self._threadgroups = plan.threadgroups

    def __call__(self, tokens: int, arrays: Sequence[mx.array]) -> list[mx.array]:
        results: list[mx.array] = self._kernel(
            inputs=[*arrays, *self._constants],
            output_shapes=[(tokens, size) for size in self._sizes],
            output_dtypes=self._types,
            grid=(self._threads * self._threadgroups, tokens, 1),
            threadgroup=(self._threads, 1, 1),
        )
        return results[: self._output_count]


class _Constants:
    """A kernel's constants, packed into two arrays. None is a literal, so layers that differ in them share a kernel."""

    def __init__(self, narrow_type: mx.Dtype) -> None:
        self._types = {"wide": mx.float32, "narrow": narrow_type}
        self._parts: dict[str, list[HostArray]] = {name: [] for name in self._types}
        self._places: dict[bytes, tuple[str, int]] = {}

    def place(self, values: HostArray) -> tuple[str, Strides]:
        """The name of the array that holds these values, and where."""
        one_of_each = (*[slice(None if stride else 1) for stride in values.strides], ...)
        distinct = values[one_of_each].copy()
        key = distinct.tobytes()
        if key not in self._places:
            name = "narrow" if distinct.size > 1 and self._is_narrow(distinct) else "wide"
            self._places[key] = name, sum(part.size for part in self._parts[name])
            self._parts[name].append(distinct.reshape(-1))
        name, start = self._places[key]
        return name, Strides.of(np.broadcast_to(distinct, values.shape), distinct)._replace(offset=start)

    def _is_narrow(self, values: HostArray) -> bool:
        narrowed = mx.array(values).astype(self._types["narrow"], stream=mx.cpu).astype(mx.float32, stream=mx.cpu)
        return np.array_equal(np.asarray(narrowed), values)

    def packed(self) -> dict[str, mx.array]:
        parts = {name: np.concatenate(own) for name, own in self._parts.items() if own}
        arrays = {name: mx.array(values).astype(self._types[name]) for name, values in parts.items()}
        mx.eval(arrays)
        return arrays


class _Writer:
    def __init__(
        self,
        plan: RunPlan,
        sources: Mapping[Buffer, Source],
        outputs: Sequence[tuple[Buffer, mx.Dtype]],
        constants: _Constants,
    ) -> None:
        self._plan = plan
        self._sources = sources
        self._outputs = outputs
        self._constants = constants
        self.inputs: dict[Hashable, str] = {}  # the kernel's name for each of the caller's arrays
        self.spilled = 0  # floats that a threadgroup keeps in device memory, for want of its own
        self._kept = {buffer: f"kept{number}" for number, buffer in enumerate(plan.kept)}
        self._lines: list[str] = []
        self._depth = 0
        self._variables: dict[str, str] = {}  # those in scope, by their expressions
        self._elements: dict[tuple[Buffer, str], str] = {}  # the variables of inlined buffers' elements

    def source(self) -> str:
        self._declare_kept()
        memory = "mem_flags::mem_threadgroup"
        for level, stages in groupby(sorted(self._plan.stages, key=lambda stage: stage.level), lambda s: s.level):
            if level:
                self._line(f"threadgroup_barrier({memory}{' | mem_flags::mem_device' if self.spilled else ''});")
            for stage in stages:
                self._write_stage(stage)
        return PRELUDE + "\n".join(self._lines)

    def _declare_kept(self) -> None:
        room = THREADGROUP_FLOATS
        starts = {}
        for buffer in sorted(self._kept, key=lambda buffer: buffer.size):
            room -= math.ceil(buffer.size / 4) * 4  # Metal aligns each to 16 bytes
            if room >= 0:
                self._line(f"threadgroup float {self._kept[buffer]}[{buffer.size}];")
            else:
                starts[buffer] = self.spilled
                self.spilled += buffer.size
        own = f"spill + (row * {self._plan.threadgroups} + part) * {self.spilled}"
        for buffer, start in starts.items():
            self._line(f"device float *{self._kept[buffer]} = {own} + {start};")

    def _write_stage(self, stage: Stage) -> None:
        parts = self._plan.threadgroups
        first, end = "0", str(stage.count)
        if stage.is_split and parts > 1:
            first = f"(part * {stage.count} + {parts - 1}) / {parts}"
            end = f"((part + 1) * {stage.count} + {parts - 1}) / {parts}"
        own = "member" if stage.lanes == 1 else "simd_group"
        operation = stage.operation
        with self._block(f"for (uint n = {first} + {own}; n < {end}; n += {self._plan.threads // stage.lanes})"):
            if operation.kind in REDUCTIONS:
                self._reduce(stage)
            elif operation.kind == "argsort":
                self._sort(stage)
            elif operation.kind == "put":
                values, indices = operation.inputs
                self._store(stage, self._indexed(operation.out, indices, "n"), self._read(values, "n"))
            else:
                self._store(stage, "n", self._compute(operation, "n"))

    def _reduce(self, stage: Stage) -> None:
        kind = stage.operation.kind
        self._line(f"float total = {'0' if kind == 'sum' else '-INFINITY'};")
        with self._block(f"for (uint j = {'lane' if stage.lanes > 1 else 0}; j < {stage.reach}; j += {stage.lanes})"):
            x = self._read(stage.operation.inputs[0], self._variable("uint", f"n * {stage.reach} + j"))
            self._line(f"total += {x};" if kind == "sum" else f"total = larger(total, {x});")
        if stage.lanes == 1:
            self._store(stage, "n", "total")
            return
        self._line(f"total = simd_{kind}(total);")
        with self._block("if (lane == 0)"):
            self._store(stage, "n", "total")

    def _sort(self, stage: Stage) -> None:
        """An element's place is the number of those that come before it."""
        if stage.reach > LONGEST_SORT:
            raise Unrecordable("it sorts a long array")
        (x,) = stage.operation.inputs
        own = self._variable("uint", f"n % {stage.reach}")
        key = self._variable("int", f"sorting_key({self._read(x, 'n')})")
        self._line(f"uint place = n - {own};")
        with self._block(f"for (uint j = 0; j < {stage.reach}; j++)"):
            other = self._variable("int", f"sorting_key({self._read(x, self._variable('uint', f'n - {own} + j'))})")
            self._line(f"place += {other} < {key} || ({other} == {key} && j < {own});")
        self._store(stage, "place", f"float({own})")

    def _store(self, stage: Stage, number: str, x: str) -> None:
        place = self._place(strides_of(stage.operation.out), number)
        if stage.output is None:
            self._line(f"{self._kept[stage.buffer]}[{place}] = {x};")
            return
        type_name = TYPE_NAMES[self._outputs[stage.output][1]]
        self._line(f"out{stage.output}[row * {stage.buffer.size} + {place}] = {type_name}({x});")

    def _compute(self, operation: Operation, number: str) -> str:
        """The variable for one element of an operation's result."""
        if operation.kind == "take":
            x, indices = operation.inputs
            return self._read(x, self._indexed(x, indices, number))
        operands = [self._read(value, number) for value in operation.inputs]
        return self._variable("float", EXPRESSIONS[operation.kind].format(*operands))

    def _indexed(self, x: Value, indices: Value, number: str) -> str:
        """The number of the element of x that an index picks from the last axis."""
        size = x.shape[-1]
        return self._variable("uint", f"{number} * {size} + index_below({size}, {self._read(indices, number)})")

    def _read(self, value: Value, number: str) -> str:
        """The variable for one element of a view."""
        buffer = value.buffer
        if buffer is None:
            name, strides = self._constants.place(value.array)
            return self._variable("float", f"float({name}[{self._place(strides, number)}])")
        place = self._place(strides_of(value), number)
        if buffer in self._kept:
            return self._variable("float", f"{self._kept[buffer]}[{place}]")
        if buffer in self._plan.inlined:
            if (buffer, place) not in self._elements:
                self._elements[buffer, place] = self._compute(self._plan.inlined[buffer], place)
            return self._elements[buffer, place]
        source = self._sources[buffer]
        names = [self.inputs.setdefault(array, f"in{len(self.inputs)}") for array in source.arrays]
        return self._variable("float", source.expression.format(*names, i=place))

    def _place(self, strides: Strides, number: str) -> str:
        """Where a view's element lies in its buffer."""
        terms = [str(strides.offset)] if strides.offset else []
        inner = 1
        for axis, (size, stride) in reversed(list(enumerate(strides.axes))):
            index = number if inner == 1 else f"{number} / {inner}"
            index = f"{index} % {size}" if axis else index
            if stride:
                terms.append(index if stride == 1 else f"{index} * {stride}")
            inner *= size
        return number if terms == [number] else self._variable("uint", " + ".join(terms) or "0")

    def _variable(self, type_name: str, expression: str) -> str:
        if expression not in self._variables:
            self._variables[expression] = f"v{len(self._variables)}"
            self._line(f"{type_name} {self._variables[expression]} = {expression};")
        return self._variables[expression]

    @contextmanager
    def _block(self, opening: str) -> Iterator[None]:
        variables = dict(self._variables)
        elements = dict(self._elements)
        self._line(f"{opening} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")
        self._variables = variables
        self._elements = elements

    def _line(self, text: str) -> None:
        self._lines.append("    " * self._depth + text)
