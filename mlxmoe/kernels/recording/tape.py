"""Runs MLX code without evaluating it, and writes the graph that it built as a program's steps."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from typing import Any

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.encodings import Shape
from mlxmoe.kernels.recording.on_cpu import as_on_a_cpu
from mlxmoe.kernels.recording.primitives import Primitive, lower
from mlxmoe.kernels.recording.steps import Steps, Unrecordable, Value, constant

EXACT_INTEGERS = 1 << 24  # as floats


class Special:
    """Something other than a token's numbers, such as a state. It decides what may be done with it."""

    def lower(self, primitive: Primitive, inputs: Sequence[Any]) -> Any:
        raise Unrecordable(f"it applies MLX's {primitive.name} to its state")


class Tape:
    """While the code runs, stand-ins `keep` their inputs and `promise` their results. Afterwards `value` writes the
    steps that a kept array depends on, and no others."""

    def __init__(self) -> None:
        self.steps = Steps()
        self._kept: list[mx.array] = []
        self._promises: dict[int, Callable[[], Any]] = {}
        self._names: list[str] = []  # of the kept arrays
        self._sources: dict[str, Any] = {}  # by name: a constant array, a primitive or a promise
        self._values: dict[str, Any] = {}

    def keep(self, array: mx.array) -> int:
        self._kept.append(copy(array))  # as it is now, whatever `+=` does to it later
        return len(self._kept) - 1

    def promise(self, shape: Shape, write: Callable[[], Any], dtype: mx.Dtype = mx.float32) -> mx.array:
        """An array that stands for what `write` will return. It is called once at most."""
        array = mx.broadcast_to(self._seed + len(self._kept), shape).astype(dtype)  # unlike any other
        self._promises[self.keep(array)] = write
        return array

    def record(self, code: Callable[[], object]) -> None:
        def traced(seed: mx.array) -> list[mx.array]:
            self._seed = seed
            code()
            return self._kept

        try:
            with as_on_a_cpu():
                mx.export_function(self._note, traced, mx.array(0.0))
        except Unrecordable:
            raise
        except Exception as error:  # each family fails in its own way
            raise Unrecordable(f"it cannot be traced ({error})") from error
        self._sources |= {self._names[number]: write for number, write in self._promises.items()}

    def _note(self, item: dict[str, Any]) -> None:
        if item["type"] == "outputs":
            self._names = [name for name, *_ in item["outputs"]]
        elif item["type"] == "constants":
            self._sources.update(item["constants"])
        elif item["type"] == "primitive":
            inputs = [name for name, *_ in item["inputs"]]
            primitive = Primitive(item["name"], item["arguments"], inputs, item["outputs"])
            self._sources |= {name: primitive for name, *_ in primitive.outputs}

    def value(self, kept: int) -> Value:
        value = self.anything(kept)
        if not isinstance(value, Value):
            raise Unrecordable("it reads its state in a way of its own")
        return value

    def anything(self, kept: int) -> Any:
        """A `Value`, or something `Special`."""
        wanted = [self._names[kept]]
        while wanted:
            name, source = wanted[-1], self._sources[wanted[-1]]
            if name in self._values:
                wanted.pop()
            elif not isinstance(source, Primitive):
                self._values[name] = _constant(source) if isinstance(source, mx.array) else source()
            elif missing := [each for each in source.inputs if each not in self._values]:
                wanted += reversed(missing)
            else:
                self._lower(source)
        return self._values[self._names[kept]]

    def _lower(self, primitive: Primitive) -> None:
        inputs = [self._values[name] for name in primitive.inputs]
        special = next((each for each in inputs if isinstance(each, Special)), None)
        results = [special.lower(primitive, inputs)] if special else lower(self.steps, primitive, inputs)
        for (name, shape, _), result in zip(primitive.outputs, results, strict=False):
            assert isinstance(result, Special) or result.shape == shape, primitive
            self._values[name] = result

    @contextmanager
    def optional(self) -> Iterator[int]:
        """For steps that may be skipped, so that nothing later relies on them. It gives the number of the first."""
        known = dict(self._values)
        yield self.steps.fence()
        self._values = known
        self.steps.fence()


def _constant(array: mx.array) -> Value:
    values = np.asarray(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)
    if values.dtype.kind in "iu" and np.abs(values).max(initial=0) > EXACT_INTEGERS:
        raise Unrecordable("it has large integers")
    return constant(values)
