"""The fused step's matrix products, which use the weights of the library's layers."""

import copy
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.metal.generated import Source

FAST_ROWS = 8  # MLX's fast kernel for a vector needs the matrix's rows to be a multiple of this
PARTS = ("weight", "scales", "biases")

Multiply = Callable[[mx.array], mx.array]


class Readable(NamedTuple):
    """A matrix in a form that a generated kernel can read."""

    arrays: Sequence[mx.array]
    expression: str  # of element {i}, as in a `Source`

    def source(self, names: Sequence[Hashable]) -> Source:
        return Source(tuple(names), self.expression)


class Products:
    def __init__(self, model: nn.Module) -> None:
        parameters: Any = tree_flatten(model.parameters())
        self._floats: list[mx.array] = [array for _, array in parameters if mx.issubdtype(array.dtype, mx.floating)]
        self._joined: dict[tuple[int, ...], Multiply] = {}  # by the layers' ids

    def readable(self, matrix: nn.Module | HostArray) -> Readable | None:
        """A layer's matrix, or the model's parameter that a recording's constant was made from."""
        if isinstance(matrix, np.ndarray):
            return Readable([self._parameter_like(matrix)], "float({0}[{i}])")
        if type(matrix) is nn.Linear:
            return Readable([matrix.weight], "float({0}[{i}])")
        if type(matrix) is not nn.QuantizedLinear or matrix.mode != "affine" or 32 % matrix.bits:
            return None
        per_word = 32 // matrix.bits
        code = f"float({{0}}[{{i}} / {per_word}] >> {{i}} % {per_word} * {matrix.bits} & {2**matrix.bits - 1})"
        group = f"{{i}} / {matrix.group_size}"
        return Readable([matrix[part] for part in PARTS], f"{code} * float({{1}}[{group}]) + float({{2}}[{group}])")

    def _parameter_like(self, values: HostArray) -> mx.array:
        """Sharing the model's own array saves memory, and it is often half the size."""
        for array in self._floats:
            is_candidate = array.shape == values.shape and _holds(array[:1], values[:1])
            if is_candidate and _holds(array, values):
                return array
        return mx.array(np.ascontiguousarray(values))

    def joined(self, layers: Sequence[nn.Module]) -> Multiply:
        """One product for layers of one of `groups_of`'s groups. It adds no bias."""
        key = tuple(map(id, layers))
        if key not in self._joined:
            self._joined[key] = _join(layers) if len(layers) > 1 else without_bias(layers[0])
        return self._joined[key]


def _holds(array: mx.array, values: HostArray) -> bool:
    return np.array_equal(np.asarray(array.astype(mx.float32)), values)


def groups_of(layers: Sequence[nn.Module]) -> list[list[int]]:
    """The numbers of the layers whose matrices can be one product."""
    groups: defaultdict[Hashable, list[int]] = defaultdict(list)
    for number, layer in enumerate(layers):
        is_joinable = type(layer) in (nn.Linear, nn.QuantizedLinear) and len(layer.weight) % FAST_ROWS == 0
        if not is_joinable:
            groups[number].append(number)
            continue
        settings = [getattr(layer, name, None) for name in ("mode", "bits", "group_size")]
        groups[(*settings, *[str(layer[part].dtype) for part in PARTS if part in layer])].append(number)
    return list(groups.values())


def without_bias(layer: nn.Module) -> Multiply:
    """A recording adds the bias as a small operation."""
    twin = copy.copy(layer)
    twin.pop("bias", None)
    return cast(Multiply, getattr(twin, "as_linear", twin))  # an embedding may be the head too


def _join(layers: Sequence[nn.Module]) -> Multiply:
    """Stack their matrices. The layers keep views of their own rows, so this takes no more memory."""
    whole = copy.copy(layers[0])
    cuts = list(accumulate(len(layer.weight) for layer in layers))[:-1]
    for part in (part for part in PARTS if part in whole):
        whole[part] = mx.concatenate([layer[part] for layer in layers])
        for layer, rows in zip(layers, mx.split(whole[part], cuts), strict=True):
            layer[part][:] = rows  # which rebinds the array, for copies of the layer too
        mx.eval(whole[part], [layer[part] for layer in layers])
    return without_bias(whole)


def by_row(multiply: Multiply, x: mx.array, tokens: int) -> mx.array:
    """Each token in a product of its own. MLX chooses a kernel by the number of rows, and they round differently."""
    return mx.concatenate([multiply(own) for own in mx.split(x, tokens)])
