"""What takes the place of mlx-lm's `SwitchGLU` and `SwitchMLP`, and lets several calls of a model share it."""

import contextvars
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from itertools import accumulate
from typing import Any, NamedTuple, Protocol

import mlx.core as mx
import mlx.nn as nn
from greenlet import getcurrent, greenlet
from mlx_lm.models.switch_layers import SwitchLinear

from mlxmoe.kernels.interface import ForwardContext

RunExperts = Callable[[mx.array, mx.array], mx.array]


class ExpertLayer(nn.Module):
    def __init__(self, container: nn.Module, run: RunExperts) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._run = run
        for name, child in container.items():
            if not isinstance(child, SwitchLinear):  # a family may keep other layers in there
                self[name] = child

    def __call__(self, x: mx.array, indices: mx.array) -> mx.array:
        """x [..., D] and the chosen experts [..., k] give [..., k, D]."""
        current: Any = getcurrent()
        if type(current) is _Lane:
            return current.parent.switch(_Arrival(self._run, x, indices))  # type: ignore[union-attr,no-any-return]
        return self._run(x, indices)


class _Lane(greenlet):
    """A coroutine, so that a model's own code can be suspended in mid-layer."""


class _Arrival(NamedTuple):
    run: RunExperts
    x: mx.array
    indices: mx.array


def is_in_lockstep() -> bool:
    return type(getcurrent()) is _Lane


class Call(Protocol):
    """One call of a model."""

    def __call__(self) -> mx.array: ...

    def turn(self) -> AbstractContextManager[None]:
        """Around each stretch of it, from one expert layer to the next."""


def in_lockstep(calls: Sequence[Call], context: ForwardContext) -> list[mx.array]:
    """Their results. Each waits at an expert layer for the others, and its experts then run once for all the tokens.

    The calls always take their turns in the order given.
    """
    lanes = {_Lane(call): call for call in calls}

    def resume(lane: _Lane, *outputs: mx.array) -> Any:
        with lanes[lane].turn():
            state = lane.switch(*outputs)
        if not lane.dead:
            context.submit(state.x.size // state.x.shape[-1], [state.x])
        return state

    for lane in lanes:
        lane.gr_context = contextvars.copy_context()
    states = {lane: resume(lane) for lane in lanes}
    while waiting := {lane: state for lane, state in states.items() if not lane.dead}:
        run = next(iter(waiting.values())).run
        here = {lane: arrival for lane, arrival in waiting.items() if arrival.run is run}
        xs = [arrival.x.reshape(-1, arrival.x.shape[-1]) for arrival in here.values()]
        chosen = [arrival.indices.reshape(len(x), -1) for arrival, x in zip(here.values(), xs, strict=True)]
        y = run(mx.concatenate(xs)[None], mx.concatenate(chosen)[None])[0]
        for (lane, arrival), own in zip(here.items(), mx.split(y, [*accumulate(map(len, xs))][:-1]), strict=True):
            states[lane] = resume(lane, own.reshape(*arrival.indices.shape, -1))
    return list(states.values())
