"""The user's own logits processors. As in mlx-lm, each takes the tokens so far and the logits, and returns logits."""

import gc
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import mlx.core as mx

from mlxmoe.errors import OptionError

MOST_OBJECTS = 20_000  # that are searched for arrays; a processor may refer to a whole tokenizer


def apply_processors(processors: Sequence[Callable[..., Any]], history: Any, given: Any) -> mx.array:
    tokens, logits = mx.array(history).astype(mx.int32), mx.array(given).astype(mx.float32)
    mx.eval(tokens, logits)  # so that a processor may keep them for its own thread
    for processor in processors:
        result = processor(tokens, logits)
        if getattr(result, "shape", None) != given.shape:
            found = getattr(result, "shape", type(result).__name__)
            raise OptionError(f"Each of logits_processors must return logits of the shape {given.shape}, not {found}.")
        logits = mx.array(result).astype(mx.float32)
    if not math.isfinite(logits.max()) and math.isfinite(given.max()):
        raise OptionError("The logits_processors left no token to choose: the largest logit is not a finite number.")
    return logits


def evaluate_captured(processors: Sequence[Callable[..., Any]]) -> None:
    """On the caller's thread. A mask that it has built is still lazy, and the engine's could not evaluate it."""
    found, seen = list(processors), set(map(id, processors))
    for each in found:  # which grows, nearest first
        if isinstance(each, mx.array):
            with suppress(RuntimeError):  # it is yet another thread's, which matters only if it is used
                mx.eval(each)
        elif len(found) < MOST_OBJECTS and not (inspect.ismodule(each) or inspect.isclass(each)):
            fresh = {id(other): other for other in _referred_to(each) if id(other) not in seen}
            found += [other for other in fresh.values() if not isinstance(other, str | int | float)]
            seen |= fresh.keys()


def _referred_to(value: Any) -> list[Any]:
    if not inspect.isfunction(value):
        return gc.get_referents(value)
    names = value.__globals__.keys() & value.__code__.co_names
    return [value.__closure__, value.__defaults__, value.__kwdefaults__, *map(value.__globals__.get, names)]
