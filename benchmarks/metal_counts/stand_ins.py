"""Makes MLX on a CPU build the graphs that it would build for Metal.

Each operation that is one kernel there becomes one `Depends` node, whose results are constants. So a graph is quick to
evaluate and works under `mx.compile`, but its values mean nothing. The host's clock stops while a stand-in runs, and is
charged for the real call instead.
"""

import math
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import mlx.core as mx
import numpy as np

from benchmarks.metal_counts.tally import Cost, Tally, evaluate

TOKEN = 10  # which every model replies with
VOCABULARY_FROM = 100_000  # a last axis as long as this holds logits
SORT_BLOCK = 2048  # elements that one dispatch sorts, in MLX's metal/sort.cpp

Shape = tuple[int, ...]


class Routing:
    """The experts that routers' kernels choose. Each is one of the same few, or else any other at random."""

    def __init__(self, experts: int = 2, per_token: int = 1, usual_share: float = 1.0) -> None:
        self.experts = experts
        self.per_token = per_token
        self._usual_share = usual_share
        self._random = np.random.default_rng(0)

    def choices(self, shape: Shape) -> np.ndarray:
        """A kernel's output of this shape: the chosen experts, or an order of all that has them at both ends."""
        count = self.per_token
        rows = math.ceil(math.prod(shape) / (self.experts if shape[-1] == self.experts else count))
        others = count + self._random.random((rows, self.experts - count)).argsort()[:, :count]
        chosen = np.where(self._random.random((rows, count)) < self._usual_share, np.arange(count), others)
        if shape[-1] == self.experts:
            chosen = np.hstack([chosen, np.zeros((rows, self.experts - 2 * count)), chosen])
        return np.resize(chosen, shape).astype(np.uint32)


class StandIns:
    def __init__(self, tally: Tally) -> None:
        self.routing = Routing()
        self._tally = tally
        self._constants: dict[tuple[Shape, mx.Dtype, Cost], mx.array] = {}
        self._choices: list[np.ndarray] = []  # the memory of each constant that holds experts' numbers, inverted
        self._is_exporting = False
        self._export = mx.export_function
        self._metal_kernel = mx.fast.metal_kernel

    def install(self) -> None:
        """Replaces MLX's functions for the rest of the process. Call it before mlx-lm is imported."""
        new_stream = mx.new_stream
        new_local_stream = mx.new_thread_local_stream
        mx.new_stream = lambda _: new_stream(mx.cpu)
        mx.new_thread_local_stream = lambda _: new_local_stream(mx.cpu)
        mx.metal.is_available = lambda: True
        mx.export_function = self._exporting
        mx.fast.metal_kernel = self._custom_kernel
        self._tally.before_evaluating = self._choose_again
        for name in ("rms_norm", "layer_norm", "rope", "scaled_dot_product_attention"):
            self._replace_fused(mx.fast, name)
        self._replace_fused(mx, "dequantize")
        self._replace("quantized_matmul", self._product)
        self._replace("gather_qmm", self._gathered_product)
        for name in ("sort", "argsort", "partition", "argpartition", "topk"):
            self._replace(name, partial(self._sort, name))

    def _exporting(self, *arguments: Any, **options: Any) -> None:
        """A model that is being recorded sees MLX's own operations."""
        self._is_exporting = True
        try:
            self._export(*arguments, **options)
        finally:
            self._is_exporting = False

    def _replace(self, name: str, stand_in: Callable[..., mx.array]) -> None:
        """For an operation that takes as long to build on a CPU. The stand-in is given its result first."""
        original = getattr(mx, name)

        def call(*arguments: Any, **options: Any) -> mx.array:
            real = original(*arguments, **options)
            if self._is_exporting:
                return real
            self._tally.pause()
            result = stand_in(real, *arguments, **options)
            self._tally.resume()
            return result

        setattr(mx, name, call)

    def _replace_fused(self, owner: Any, name: str) -> None:
        """For an operation that a CPU makes of many. The host is charged for building one node."""
        original = getattr(owner, name)

        def call(x: mx.array, *arguments: Any, **options: Any) -> mx.array:
            if self._is_exporting:
                return original(x, *arguments, **options)
            mx.negative(x)
            self._tally.pause()
            inputs = [each for each in (x, *arguments, *options.values()) if isinstance(each, mx.array)]
            if name.endswith("norm"):
                dtype = mx.result_type(*inputs)
                inputs = [each.astype(dtype) for each in inputs]
            like = original(x, *arguments, **options) if name == "dequantize" else inputs[0]
            (result,) = self._node(Cost(name), [like.shape], [like.dtype], inputs)
            self._tally.resume()
            return result

        setattr(owner, name, call)

    def _product(self, real: mx.array, x: mx.array, w: mx.array, *more: Any, **options: Any) -> mx.array:
        inputs = _promoted(real, [x, w, *more, *options.values()])
        return self._node(Cost("quantized_matmul", 1, w.nbytes), [real.shape], [real.dtype], inputs)[0]

    def _gathered_product(
        self,
        real: mx.array,
        x: mx.array,
        w: mx.array,
        scales: mx.array,
        biases: mx.array | None = None,
        lhs_indices: mx.array | None = None,
        rhs_indices: mx.array | None = None,
        *_: Any,
        **__: Any,
    ) -> mx.array:
        inputs = _promoted(real, [x, w, scales, biases])
        for indices in (lhs_indices, rhs_indices):
            inputs.append(mx.arange(1) if indices is None else indices.astype(mx.uint32))  # as MLX's ops.cpp does
        weight_bytes = math.prod(real.shape[:-2]) * w.nbytes // len(w)
        return self._node(Cost("gather_qmm", 1, weight_bytes), [real.shape], [real.dtype], inputs)[0]

    def _sort(self, name: str, real: mx.array, a: mx.array, *_: Any, **__: Any) -> mx.array:
        """Metal sorts for all of these: by blocks, then with two dispatches for each round of merging, and a copy."""
        blocks = math.ceil(a.shape[-1] / SORT_BLOCK)
        if blocks <= 1:
            return real
        cost = Cost(f"long_{name}", 2 + 2 * math.ceil(math.log2(blocks)))
        return self._node(cost, [real.shape], [real.dtype], [a])[0]

    def _custom_kernel(self, name: str, *arguments: Any, **options: Any) -> Callable[..., list[mx.array]]:
        real = self._metal_kernel(name, *arguments, **options)
        prices: dict[Any, Callable[[], float]] = {}

        def call(*, inputs: Sequence[Any], **launch: Any) -> list[mx.array]:
            if self._is_exporting:
                return real(inputs=inputs, **launch)
            self._tally.pause()
            arrays = [each for each in inputs if isinstance(each, mx.array)]
            key = repr(launch.get("template"))
            if key not in prices:
                prices[key] = cache(partial(self._seconds_to_call, real, _blanks(inputs), launch))
            self._tally.step.kernel_calls.append((prices[key], self._tally.is_idle))
            cost = Cost(name, 1 + (launch.get("init_value") is not None), _weight_bytes(name, arrays))
            shapes = [tuple(shape) for shape in launch["output_shapes"]]
            results = self._node(cost, shapes, launch["output_dtypes"], arrays, chooses="sampl" not in name)
            self._tally.resume()
            return results

        return call

    def _seconds_to_call(self, kernel: Any, blanks: Callable[[], list[Any]], launch: dict[str, Any]) -> float:
        """The host's time for a real call, which writes the kernel's source. Without Metal, only an export may."""
        times = []

        def time_calls(_: mx.array) -> None:
            inputs = blanks()
            for _ in range(9):
                started = time.thread_time()
                kernel(inputs=inputs, **launch)
                times.append(time.thread_time() - started)
            raise StopIteration

        with suppress(StopIteration):
            self._export(lambda _: None, time_calls, mx.array(0))
        return sorted(times)[len(times) // 2]

    def _node(
        self,
        cost: Cost,
        shapes: Sequence[Shape],
        dtypes: Sequence[mx.Dtype],
        inputs: list[mx.array],
        chooses: bool = False,
    ) -> list[mx.array]:
        """If it `chooses`, its outputs of uint32 are experts' numbers."""
        are_choices = [
            chooses and dtype == mx.uint32 and len(shape) > 0 for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        constants = [
            self._choice_constant(shape, cost) if is_choice else self._constant(shape, dtype, cost)
            for shape, dtype, is_choice in zip(shapes, dtypes, are_choices, strict=True)
        ]
        outputs = mx.depends(constants, inputs)
        # Inverting copies the numbers out of the constant, which the next submission will find changed.
        return [~output if is_choice else output for output, is_choice in zip(outputs, are_choices, strict=True)]

    def _constant(self, shape: Shape, dtype: mx.Dtype, cost: Cost) -> mx.array:
        key = shape, dtype, cost
        if key not in self._constants:
            constant = mx.full(shape, 0.1 if mx.issubdtype(dtype, mx.floating) else TOKEN, dtype)
            if shape and shape[-1] >= VOCABULARY_FROM and mx.issubdtype(dtype, mx.floating):
                constant = mx.where(mx.arange(shape[-1]) == TOKEN, 100, constant)
            evaluate(constant)
            self._tally.mark(constant, cost)
            self._constants[key] = constant
        return self._constants[key]

    def _choice_constant(self, shape: Shape, cost: Cost) -> mx.array:
        key = shape, mx.uint32, cost._replace(name=f"{cost.name} choices")
        if key not in self._constants:
            constant = mx.array(~self.routing.choices(shape))
            self._choices.append(np.asarray(constant))
            self._tally.mark(constant, cost)
            self._constants[key] = constant
        return self._constants[key]

    def _choose_again(self) -> None:
        """A compiled graph calls no stand-in, but it does see what is written into its constants."""
        for inverted in self._choices:
            inverted[...] = ~self.routing.choices(inverted.shape)


def _promoted(result: mx.array, values: Sequence[Any]) -> list[mx.array]:
    """The arrays among a product's arguments. MLX casts those of floats to the type of its result."""
    arrays = [each for each in values if isinstance(each, mx.array)]
    return [each.astype(result.dtype) if mx.issubdtype(each.dtype, mx.floating) else each for each in arrays]


def _blanks(inputs: Sequence[Any]) -> Callable[[], list[Any]]:
    """Makes inputs like these, without keeping them alive."""
    makers = [
        partial(mx.zeros, each.shape, each.dtype) if isinstance(each, mx.array) else partial(mx.array, each)
        for each in inputs
    ]
    return lambda: [make() for make in makers]


def _weight_bytes(name: str, inputs: list[mx.array]) -> int:
    """What a custom kernel reads of its inputs that look like packed matrices, or stacks of them."""
    if "lookup" in name or "embed" in name:
        return 0
    packed = {id(each): each for each in inputs if each.dtype in (mx.uint8, mx.uint32)}.values()
    matrices = [
        each for each in packed if each.ndim > 1 and each.shape[-1] * each.itemsize >= 32 and each.shape[-2] >= 32
    ]
    rows = next((each.size for each in packed if not any(each is matrix for matrix in matrices)), 1)
    stacks = [each for each in matrices if each.ndim == 3 and len(each) > 1]
    whole = sum(each.nbytes for each in matrices) - sum(each.nbytes for each in stacks)
    return whole + sum(rows * each.nbytes // len(each) for each in stacks)
