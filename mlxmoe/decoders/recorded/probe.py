"""Calls a module once, to learn its results' shapes and which of its layers a program can take over."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.decoders.recorded.fallback import Shortcut, with_calls


class Probe(NamedTuple):
    results: list[Any]
    is_sequence: bool  # whether the module returns its results together, or just the one
    shortcuts: list[Shortcut]  # their results are numbered after the module's own inputs
    dtypes: list[mx.Dtype]  # of the inputs, and then of those results
    last_product: str | None  # the layer whose result is the module's first; `results` then has its input instead


class _Watched(mx.array):
    """An array that notices when it is altered in place, after which it is no longer what the program has."""

    is_altered = False

    def _noting(name: str) -> Callable[..., Any]:  # type: ignore[misc]
        def method(self: "_Watched", *arguments: Any) -> Any:
            self.is_altered = True
            return getattr(mx.array, name)(self, *arguments)

        return method

    __iadd__ = _noting("__iadd__")
    __isub__ = _noting("__isub__")
    __imul__ = _noting("__imul__")
    __itruediv__ = _noting("__itruediv__")
    __ipow__ = _noting("__ipow__")
    __imatmul__ = _noting("__imatmul__")
    __setitem__ = _noting("__setitem__")


class _LayerCall(NamedTuple):
    path: str
    x: mx.array
    was_altered: bool  # x, before the call
    y: _Watched


def probe(
    module: nn.Module, layers: Collection[str], inputs: Sequence[mx.array], call: Callable[[nn.Module, Any], Any]
) -> Probe:
    """`layers` are the paths of those that a program could run. `call` takes the module and its inputs."""
    calls: list[_LayerCall] = []

    def watch(path: str, layer: nn.Module, x: mx.array) -> mx.array:
        y = _Watched(layer(x))
        calls.append(_LayerCall(path, x, getattr(x, "is_altered", False), y))
        return y

    known: list[mx.array] = [_Watched(x) for x in inputs]
    returned = call(with_calls(module, {path: partial(watch, path) for path in layers}), list(known))
    is_sequence = type(returned) in (tuple, list)
    results = list(returned) if is_sequence else [returned]
    counts = Counter(each.path for each in calls)
    shortcuts = []
    last_product = None
    for path, x, was_altered, y in calls:
        if counts[path] > 1:
            continue
        source = next((number for number, array in enumerate(known) if array is x), None)
        if source is not None and not was_altered:
            shortcuts.append(Shortcut(path, source, len(known)))
            known.append(y)
        elif y is results[0] and not y.is_altered:
            last_product = path
            results[0] = x
    return Probe(results, is_sequence, shortcuts, [array.dtype for array in known], last_product)
