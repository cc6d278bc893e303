"""Finds the module that keeps a model from being recorded."""

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache

from mlxmoe.architectures.tree import find
from mlxmoe.decoders.recorded.attention import RecordedCache
from mlxmoe.decoders.recorded.caches import Caches, MisusedCache
from mlxmoe.decoders.recorded.fallback import Fallback
from mlxmoe.kernels.recording.steps import Unrecordable
from mlxmoe.kernels.recording.tape import Tape
from mlxmoe.kv.cache import arrays_in, leaves
from mlxmoe.patches import override


class Blamed(Unrecordable):
    """The module at `path` cannot be recorded, though the rest of the model may be."""

    def __init__(self, reason: str, path: str) -> None:
        super().__init__(reason)
        self.path = path


def replaceable_paths(model: nn.Module, expert_paths: Collection[str]) -> list[str]:
    """The modules that can fall back: the largest that hold neither a whole layer nor experts."""
    layers = {id(layer) for layer in model.layers}
    named = dict(model.named_modules())
    anchors = [*expert_paths, *(path for path, module in named.items() if id(module) in layers)]
    holding = {path for anchor in anchors for path in (anchor, *_above(anchor))}
    return [
        path
        for path, module in named.items()
        if path not in holding
        and callable(module)
        and all(above in holding and above not in expert_paths for above in _above(path) if above in named)
    ]


def _above(path: str) -> Iterator[str]:
    while path:
        path = path.rpartition(".")[0]
        yield path


def fallback_for(blamed: str, reason: str, model: nn.Module, paths: Sequence[str]) -> Fallback:
    """The module at the blamed path, and its like in the other layers."""

    def kind_of(path: str) -> tuple[str, str]:
        return type(find(model, path)).__name__, re.sub(r"\d+", "", path)

    kind = kind_of(blamed)
    return Fallback(kind[0], tuple(sorted(path for path in paths if kind_of(path) == kind)), reason)


def _reason_for(error: Exception, has_cache: bool) -> str:
    if isinstance(error, Unrecordable):
        return str(error)
    if "Attempting to eval" in str(error):
        return "its course depends on values that it computes"
    return "it reads its cache in a way of its own" if has_cache else f"it cannot be traced ({error})"


class _ModuleCall(NamedTuple):
    path: str
    inputs: list[int]  # as kept on the tape
    outputs: list[int]
    leaves: list[int]  # the caches that it was given


class Witness:
    """Watches a twin's modules during a recording that is expected to fail."""

    def __init__(self, tape: Tape, caches: Caches) -> None:
        self.calls: list[_ModuleCall] = []
        self._tape = tape
        self._caches = caches

    def watch(self, twin: nn.Module, path: str) -> None:
        original: Callable[..., Any] = type(twin).__call__

        def call(module: nn.Module, *positional: Any, **keywords: Any) -> Any:
            given = [*positional, *keywords.values()]
            inputs = self._keep(given)
            caches = [each for each in leaves(given) if isinstance(each, RecordedCache | ArraysCache)]
            try:
                results = original(module, *positional, **keywords)
            except Exception as error:  # each family fails in its own way
                raise Blamed(_reason_for(error, has_cache=bool(caches)), path) from error
            self.calls.append(_ModuleCall(path, inputs, self._keep(results), list(map(self._caches.number_of, caches))))
            return results

        override(twin, __call__=call)

    def _keep(self, tree: Any) -> list[int]:
        return [self._tape.keep(array) for array in arrays_in(tree) if type(array) is mx.array]

    def write_calls(self) -> None:
        """Write the modules' steps in turn. Once a module's inputs are written, any failure is its own."""
        for call in self.calls:
            for kept in call.inputs:
                self._tape.anything(kept)
            try:
                for kept in call.outputs:
                    self._tape.anything(kept)
            except Unrecordable as error:
                raise Blamed(str(error), call.path) from error

    def culprit_of(self, error: Unrecordable) -> str | None:
        """The path of the module that caused the error, if one did."""
        if isinstance(error, MisusedCache):
            return next((call.path for call in self.calls if error.leaf in call.leaves), None)
        return error.path if isinstance(error, Blamed) else None
