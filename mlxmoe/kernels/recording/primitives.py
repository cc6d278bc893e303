"""MLX's primitives, in terms of a program's operations. Each rule takes the inputs, and then MLX's own arguments."""

import math
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np

from mlxmoe.kernels.encodings import Shape
from mlxmoe.kernels.recording.steps import Steps, Unrecordable, Value, constant, fresh

LARGEST_PRODUCT = 1 << 20  # multiplications, where neither side is a plain matrix
RESHAPES = ("Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims")
UNCHANGED = ("Copy", "StopGradient", "Full", "Depends", "CustomTransforms")
DIRECT = {
    "Negative": "negative", "Abs": "abs", "Square": "square", "Exp": "exp", "Sigmoid": "sigmoid", "Tanh": "tanh",
    "Add": "add", "Subtract": "subtract", "Multiply": "multiply", "Divide": "divide", "Maximum": "maximum",
    "Minimum": "minimum", "Less": "less", "LessEqual": "less_equal", "Equal": "equal", "Select": "select",
    "Log1p": "log1p", "Expm1": "expm1", "Erf": "erf", "Sin": "sin", "Cos": "cos", "Floor": "floor",
    "LogicalAnd": "minimum", "LogicalOr": "maximum",
}  # fmt: skip
MIRRORED = {"Greater": "less", "GreaterEqual": "less_equal"}
INEXACT_FOR_INTEGERS = ("Multiply", "Divide", "Square", "Power", "Matmul")  # which a program holds as floats

# The numbers of MLX's enumerations.
REDUCTIONS = {2: "sum", 5: "max"}
SLICE_UPDATES = {2: "add", 3: "multiply", 4: None}
LOGARITHMS = {0: 1 / math.log(2), 1: 1 / math.log(10), 2: 1}
BITWISE = {0: "minimum", 1: "maximum"}  # of truth values
SCATTER_REPLACES = 1


class Primitive(NamedTuple):
    name: str
    arguments: Sequence[Any]
    inputs: Sequence[str]
    outputs: Sequence[tuple[str, Shape, mx.Dtype]]


def lower(steps: Steps, primitive: Primitive, inputs: Sequence[Value]) -> Sequence[Value]:
    name, (_, shape, dtype) = primitive.name, primitive.outputs[0]
    is_integer, is_constant = mx.issubdtype(dtype, mx.integer), all(x.buffer is None for x in inputs)
    if is_integer and name in INEXACT_FOR_INTEGERS and not is_constant:
        raise Unrecordable("it multiplies or divides integers")
    if name in RESHAPES:
        return [steps.reshape(inputs[0], shape)]
    if name in UNCHANGED:
        return inputs
    if name in DIRECT or name in MIRRORED:
        return [steps.map(DIRECT[name], *inputs) if name in DIRECT else steps.map(MIRRORED[name], *inputs[::-1])]
    if name == "BitwiseBinary" and dtype == mx.bool_ and primitive.arguments[0] in BITWISE:
        return [steps.map(BITWISE[primitive.arguments[0]], *inputs)]
    if name == "Split":
        return [inputs[0].viewed(part) for part in np.split(inputs[0].array, *primitive.arguments)]
    if name not in RULES:
        raise Unrecordable(f"it uses MLX's {name}")
    return [RULES[name](steps, inputs, *primitive.arguments)]


def _as_type(steps: Steps, inputs: Sequence[Value], dtype: mx.Dtype) -> Value:
    if dtype == mx.bool_:
        return _is_zero(steps, [_is_zero(steps, inputs)])
    return steps.map("truncate", *inputs) if mx.issubdtype(dtype, mx.integer) else inputs[0]


def _is_zero(steps: Steps, inputs: Sequence[Value]) -> Value:
    return steps.map("equal", inputs[0], constant(0))


def _log(steps: Steps, inputs: Sequence[Value], base: int) -> Value:
    return steps.map("multiply", steps.map("log", *inputs), constant(LOGARITHMS[base]))


def _power(steps: Steps, inputs: Sequence[Value]) -> Value:
    x, exponent = inputs
    if x.buffer and not exponent.buffer and (exponent.array == 2).all():
        return steps.map("square", x)
    if x.buffer and not exponent.buffer and (exponent.array == 3).all():
        return steps.map("multiply", steps.map("square", x), x)
    return steps.map("power", x, exponent)


def _log_add_exp(steps: Steps, inputs: Sequence[Value]) -> Value:
    top = steps.map("maximum", *inputs)
    rest = steps.map("exp", steps.map("subtract", steps.map("minimum", *inputs), top))
    return steps.map("add", top, steps.map("log1p", rest))


def _slice(steps: Steps, inputs: Sequence[Value], starts: Shape, ends: Shape, strides: Shape) -> Value:
    if min(strides, default=1) < 1:
        raise Unrecordable("it reverses an array")
    index: Any = (*map(slice, starts, ends, strides), ...)
    return inputs[0].viewed(inputs[0].array[index])


def _update_slice(steps: Steps, inputs: Sequence[Value], how: int, *bounds: Shape) -> Value:
    if how not in SLICE_UPDATES:
        raise Unrecordable("it updates a slice in an unusual way")
    out, kind = steps.copy(inputs[0]), SLICE_UPDATES[how]
    old = [_slice(steps, inputs, *bounds)] if kind else []
    steps.operate(kind or "copy", _slice(steps, [out], *bounds), *old, inputs[1])
    return out


def _concatenate(steps: Steps, inputs: Sequence[Value], axis: int) -> Value:
    if all(x.buffer is None for x in inputs):
        return constant(np.concatenate([x.array for x in inputs], axis))
    *cuts, total = accumulate(x.shape[axis] for x in inputs)
    out = fresh((*inputs[0].shape[:axis], total, *inputs[0].shape[axis + 1 :]))
    for x, part in zip(inputs, np.split(out.array, cuts, axis), strict=True):
        steps.operate("copy", out.viewed(part), x)
    return out


def reduce(steps: Steps, kind: str, x: Value, axis: int) -> Value:
    """It keeps the axis."""
    if x.buffer is None:
        return constant(getattr(x.array, kind)(axis, keepdims=True))
    out = steps.operate(kind, fresh(x.along(axis).shape[:-1]), x.along(axis))
    return out.viewed(np.expand_dims(out.array, axis))


def _reduce(steps: Steps, inputs: Sequence[Value], how: int, axes: Sequence[int]) -> Value:
    if how not in REDUCTIONS:
        raise Unrecordable("it reduces an array in an unusual way")
    (x,) = inputs
    for axis in reversed(axes):
        x = reduce(steps, REDUCTIONS[how], x, axis)
    return x


def _softmax(steps: Steps, inputs: Sequence[Value], precise: bool) -> Value:
    weights = steps.map("exp", steps.map("subtract", inputs[0], reduce(steps, "max", inputs[0], -1)))
    return steps.map("divide", weights, reduce(steps, "sum", weights, -1))


def _argsort(steps: Steps, inputs: Sequence[Value], *arguments: int) -> Value:
    """A stable sort is also a partition, and breaks ties as MLX's does."""
    x, axis = inputs[0].along(arguments[-1]), arguments[-1]
    out = steps.operate("argsort", fresh(x.shape), x if x.buffer and x.array.flags.c_contiguous else steps.copy(x))
    return out.viewed(np.moveaxis(out.array, -1, axis))


def _sort(steps: Steps, inputs: Sequence[Value], *arguments: int) -> Value:
    return _take_along(steps, [inputs[0], _argsort(steps, inputs, *arguments)], arguments[-1])


def _arg_reduce(steps: Steps, inputs: Sequence[Value], is_max: int, axis: int) -> Value:
    order = _argsort(steps, [steps.map("negative", *inputs)] if is_max else inputs, axis)
    return order.viewed(np.split(order.array, [1], axis)[0])


def _whole_axis_at_each(x: Value, axis: int, shape: Shape) -> Value:
    """[*shape, the axis]"""
    turned = x.viewed(np.expand_dims(x.along(axis).array, axis))
    return turned.broadcast((*shape, x.shape[axis]))


def _take_along(steps: Steps, inputs: Sequence[Value], axis: int) -> Value:
    x, indices = inputs
    return steps.operate("take", fresh(indices.shape), _whole_axis_at_each(x, axis, indices.shape), indices)


def _put_along(steps: Steps, inputs: Sequence[Value], how: int, axis: int) -> Value:
    if how != SCATTER_REPLACES:
        raise Unrecordable("it adds to an array by index")
    out, indices, values = steps.copy(inputs[0]), inputs[1], inputs[2]
    steps.operate("put", _whole_axis_at_each(out, axis, indices.shape), values, indices)
    return out


def _gather(steps: Steps, inputs: Sequence[Value], axes: Sequence[int], sizes: Shape) -> Value:
    x, indices, *others = inputs
    if others or tuple(sizes) != (*x.shape[: axes[0]], 1, *x.shape[axes[0] + 1 :]):
        raise Unrecordable("it indexes several axes at once")
    if x.buffer is None and indices.buffer is None:
        taken = np.moveaxis(x.array, axes[0], 0)[indices.array.astype(int)]
        return constant(taken.reshape(*indices.shape, *sizes))
    shape = (*indices.shape, *sizes)
    each = indices.viewed(indices.array[(..., *[None] * len(sizes))]).broadcast(shape)
    source = _whole_axis_at_each(x, axes[0], tuple(sizes)).broadcast((*shape, x.shape[axes[0]]))
    return steps.operate("take", fresh(shape), source, each)


def _matmul(steps: Steps, inputs: Sequence[Value]) -> Value:
    a, b = inputs
    if b.buffer is None and math.prod(b.shape[:-2]) == 1:
        return steps.project(a, b.array.reshape(b.shape[-2:]).T, b.shape[-1])
    if a.array.size * b.shape[-1] > LARGEST_PRODUCT:
        raise Unrecordable("it multiplies large arrays that are not its matrices")
    products = steps.map(
        "multiply", a.viewed(a.array[..., None, :]), b.viewed(b.array.swapaxes(-1, -2)[..., None, :, :])
    )
    return steps.reshape(reduce(steps, "sum", products, -1), products.shape[:-1])


RULES: dict[str, Callable[..., Value]] = {
    "Arange": lambda steps, inputs, *bounds: constant(np.arange(*bounds)),
    "Broadcast": lambda steps, inputs, shape: inputs[0].broadcast(tuple(shape)),
    "Transpose": lambda steps, inputs, axes: inputs[0].viewed(inputs[0].array.transpose(axes)),
    "Sqrt": lambda steps, inputs, is_reciprocal: steps.map("rsqrt" if is_reciprocal else "sqrt", *inputs),
    "NotEqual": lambda steps, inputs: _is_zero(steps, [steps.map("equal", *inputs)]),
    "LogicalNot": _is_zero,
    "AsType": _as_type,
    "Log": _log,
    "Power": _power,
    "LogAddExp": _log_add_exp,
    "Slice": _slice,
    "SliceUpdate": _update_slice,
    "Concatenate": _concatenate,
    "Reduce": _reduce,
    "Softmax": _softmax,
    "ArgSort": _argsort,
    "ArgPartition": _argsort,
    "ArgReduce": _arg_reduce,
    "Sort": _sort,
    "Partition": _sort,
    "GatherAxis": _take_along,
    "ScatterAxis": _put_along,
    "Gather": _gather,
    "Matmul": _matmul,
}
