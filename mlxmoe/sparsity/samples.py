"""Records what routers learn from, on disk, so that memory does not grow with the text."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxmoe.errors import ComputeError
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.sparsity.hooks import Attention, intercept
from mlxmoe.sparsity.layout import Layout, mark_of, multiply, output_of

BLOCK = 2048  # tokens in memory at once
FLOATS = ("x", "y", "values")


def record_type(layout: Layout) -> np.dtype[Any]:
    """One token in one layer."""
    return np.dtype(
        [
            ("x", np.float16, (layout.width,)),  # attention's input
            ("y", np.float16, layout.by_group),  # its output, before the projection
            ("values", np.float16, (layout.groups, 1, layout.head_size)),  # the token's own
            ("active", np.uint8, (-(-layout.neurons // 8),)),  # a bit for each neuron
        ]
    )


@dataclass(frozen=True)
class Block:
    x: HostArray
    y: HostArray
    values: HostArray
    active: HostArray


@dataclass(frozen=True)
class Samples:
    """A run of the tokens in one layer's file."""

    path: Path
    layout: Layout
    tokens: range
    norms_of: Callable[[HostArray], HostArray]  # the layer's `GroupNorms`

    def blocks(self, rng: np.random.Generator | None = None) -> Iterator[Block]:
        """Each has tokens from all over the run, so that a batch of them is like unrelated sequences."""
        order = (rng or np.random.default_rng(0)).permutation(np.array(self.tokens))
        for first in range(0, len(order), BLOCK):
            records = np.memmap(self.path, record_type(self.layout), "r")[order[first : first + BLOCK]]
            active = np.unpackbits(records["active"], axis=1, count=self.layout.neurons).view(bool)
            x, y, values = (np.array(records[name], np.float32) for name in FLOATS)
            yield Block(x, y, values, np.asarray(active))


class GroupNorms:
    """The size of what each group adds to the residual stream. Gram matrices give it without projecting each."""

    def __init__(self, layer: nn.Module, layout: Layout) -> None:
        identity = np.eye(layout.heads * layout.head_size, dtype=np.float32)
        parts = multiply(output_of(layer), identity).reshape(layout.groups, -1, layout.width)
        self._grams = parts @ parts.swapaxes(1, 2)

    def __call__(self, y: HostArray) -> HostArray:
        """[token, group, head of the group, channel] gives [token, group]."""
        outputs = y.reshape(len(y), len(self._grams), -1).swapaxes(0, 1)
        norms: HostArray = np.sqrt(np.abs((outputs @ self._grams * outputs).sum(axis=-1))).T
        return norms


def by_token(heads: mx.array, layout: Layout) -> HostArray:
    """[1, head, token, channel] to [token, group, head of the group, channel]."""
    tokens: HostArray = np.asarray(heads.astype(mx.float32))[0].swapaxes(0, 1)
    return tokens.reshape(len(tokens), layout.groups, -1, layout.head_size)


class Recorder:
    """Appends every token that passes through the model to a file for each layer."""

    def __init__(self, folder: Path, layout: Layout) -> None:
        self._folder, self._layout = folder, layout
        self._pending: HostArray = np.empty(0)
        self._norms: list[GroupNorms] = []
        self.mark: HostArray = np.empty(0)  # of the model that it watches

    def samples(self, layer: int, tokens: range) -> Samples:
        return Samples(self._path(layer), self._layout, tokens, self._norms[layer])

    def watch(self, model: nn.Module) -> None:
        self.mark = mark_of(model, self._layout)
        for number, layer in enumerate(model.layers):
            self._norms.append(GroupNorms(layer, self._layout))
            intercept(layer.self_attn, partial(self._attend, number))
            if self._layout.neurons:
                layer.feed_forward = partial(self._feed_forward, number, layer)

    def _attend(self, number: int, call: Attention) -> mx.array:
        y = call.dense()
        x = np.asarray(call.x.astype(mx.float32))[0]
        self._pending = records = np.zeros(len(x), record_type(self._layout))
        records["x"], records["y"] = x, by_token(y, self._layout)
        records["values"] = by_token(call.own_values(), self._layout)
        if not all(np.isfinite(records[name]).all() for name in FLOATS):
            raise ComputeError(f"Layer {number}'s activations overflowed. Try the dtype bfloat16 or float32.")
        if not self._layout.neurons:
            self._write(number)
        return y

    def _feed_forward(self, number: int, layer: Any, x: mx.array, _: mx.array) -> mx.array:
        hidden = layer.activation(layer.fc1(x))
        self._pending["active"] = np.packbits(np.asarray(hidden > 0)[0], axis=1)
        self._write(number)
        y: mx.array = layer.fc2(hidden)
        return y

    def _write(self, layer: int) -> None:
        with self._path(layer).open("ab") as file:
            file.write(self._pending.tobytes())

    def _path(self, layer: int) -> Path:
        return self._folder / f"layer-{layer}.samples"
