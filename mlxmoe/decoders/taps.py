"""Feeds embeddings and positions into a family's own code, and takes hidden states out of it.

Families differ in the arguments that they take, but each has a token table, RoPE layers and an output matrix.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxmoe.architectures.rope import ScaledRope, is_rope
from mlxmoe.architectures.tree import find
from mlxmoe.decoders.interface import Inputs, Positions
from mlxmoe.errors import OptionError
from mlxmoe.patches import swapped_classes

NO_ENDS = "This model cannot take embeddings or give hidden states, as its token table or output matrix is unusual."


class Ends(NamedTuple):
    """The paths of a model's token table and output matrix, which are the same if the two are tied."""

    table: str
    head: str


def find_ends(skeleton: nn.Module) -> Ends | None:
    """The ends of a model whose layers are still MLX's own. Both lie outside its numbered layers."""
    named = skeleton.named_modules()
    outside = {path: module for path, module in named if not any(map(str.isdigit, path.split(".")))}
    tables = [path for path, module in outside.items() if isinstance(module, nn.Embedding)]
    if not tables:
        return None
    table = min(tables, key=lambda path: ("position" in path or "wpe" in path, len(path)))
    vocabulary = len(outside[table].weight)
    heads = [
        path for path, module in outside.items() if isinstance(module, nn.Linear) and len(module.weight) == vocabulary
    ]
    return Ends(table, min(heads, key=len, default=table))


class TappedCall:
    """One call of a model, or of a part of it, while taps are attached. It keeps what passed the model's ends."""

    def __init__(self, function: Callable[..., Any], inputs: Inputs) -> None:
        self._function = function
        self.inputs = inputs
        self.embedded: mx.array | None = None  # the token table's result
        self.hidden: mx.array | None = None  # the output matrix's input

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        earlier = _CALL.set(self)
        try:
            return self._function(*arguments, **keywords)
        finally:
            _CALL.reset(earlier)


_CALL: ContextVar[TappedCall] = ContextVar("call")  # calls that run in lockstep each have their own


class Taps:
    """The taps of one model. They are attached only for a pass that needs them, so that others pay nothing."""

    def __init__(self, model: nn.Module, ends: Ends | None) -> None:
        modules = model.modules()
        self._ropes = [module for module in modules if isinstance(module, nn.RoPE | ScaledRope)]
        self._has_other_ropes = any(is_rope(module) and not isinstance(module, nn.RoPE) for module in modules)
        self._table = find(model, ends.table) if ends else None
        self._head = find(model, ends.head) if ends else None
        self._classes: list[tuple[nn.Module, type]] = []  # each layer, with its tapped class

    def check(self, tokens: Sequence[Any], inputs: Sequence[Inputs]) -> None:
        """Refuse inputs that do not suit the model or their tokens."""
        for own_tokens, (embeddings, positions) in zip(tokens, inputs, strict=True):
            count = len(own_tokens)
            if embeddings is not None and (embeddings.ndim != 2 or len(embeddings) != count):
                raise OptionError(f"{count} tokens need a row of embeddings each, not the shape {embeddings.shape}.")
            if positions is not None:
                self._check_positions(positions, count)

    def _check_positions(self, positions: Positions, count: int) -> None:
        if self._has_other_ropes or not self._ropes:
            raise OptionError("This model cannot be given positions, because it has no RoPE of the usual kind.")
        axes = max(positions.axis_of_pair, default=0) + 1
        if positions.values.shape != (axes, count):
            raise OptionError(f"The positions must have the shape {(axes, count)}, not {positions.values.shape}.")
        for rope in self._ropes:
            if len(positions.axis_of_pair) not in (0, rope.dims // 2):
                raise OptionError(f"This model rotates {rope.dims // 2} pairs of channels, and each needs an axis.")

    @contextmanager
    def attached(self) -> Iterator[None]:
        if not self._classes:
            self._make_classes()
        with swapped_classes(self._classes):
            yield

    def _make_classes(self) -> None:
        for rope in {id(rope): rope for rope in self._ropes}.values():  # layers may share one
            self._tap(rope, __call__=_rotate)
        if self._table is None or self._head is None:
            raise OptionError(NO_ENDS)
        if self._head is self._table:
            self._tap(self._table, __call__=_look_up, as_linear=_project)
        else:
            self._tap(self._table, __call__=_look_up)
            self._tap(self._head, __call__=_project)

    def _tap(self, layer: nn.Module, **taps: Callable[..., mx.array]) -> None:
        own = type(layer)
        methods = {name: _around(getattr(own, name), tap) for name, tap in taps.items()}
        self._classes.append((layer, type(own.__name__, (own,), methods)))


def _around(method: Callable[..., mx.array], tap: Callable[..., mx.array]) -> Callable[..., mx.array]:
    return lambda layer, *arguments, **keywords: tap(method, layer, *arguments, **keywords)


def _look_up(method: Callable[..., mx.array], table: nn.Module, tokens: mx.array) -> mx.array:
    call = _CALL.get()
    rows = method(table, tokens)
    call.embedded = mx.array(rows)  # as it is now, whatever `*=` does to it later
    embeddings = call.inputs.embeddings
    return rows if embeddings is None else embeddings.astype(rows.dtype).reshape(rows.shape)


def _project(method: Callable[..., mx.array], head: nn.Module, x: mx.array) -> mx.array:
    _CALL.get().hidden = mx.array(x)
    return method(head, x)


def _rotate(method: Callable[..., mx.array], rope: nn.Module, x: mx.array, offset: Any = 0) -> mx.array:
    """RoPE for x [1, ..., tokens, channels], once for each axis. Every channel is then taken from its own axis."""
    positions = _CALL.get().inputs.positions
    if positions is None:
        return method(rope, x, offset)
    by_token = x.swapaxes(0, -2)  # MLX takes an offset for each row of a batch
    rotated = method(rope, by_token, positions.values[0])
    for axis in range(1, len(positions.values)):
        follows = _axis_of_channel(rope, positions, x.shape[-1]) == axis
        rotated = mx.where(mx.array(follows), method(rope, by_token, positions.values[axis]), rotated)
    return rotated.swapaxes(0, -2)


def _axis_of_channel(rope: nn.Module, positions: Positions, channels: int) -> Any:
    """A pair's channels are neighbours in traditional RoPE, and otherwise half of the rotated channels apart."""
    spread = np.repeat if rope.traditional else np.tile
    return np.pad(spread(positions.axis_of_pair, 2), (0, channels - rope.dims))
