"""Lets a family's code submit arrays in mid-pass while streamed experts are built ahead."""

from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.experts import build_ahead
from mlxmoe.patches import Redirection


def with_settled_submissions(model: nn.Module) -> nn.Module:
    """The model, or if its layers reach `mx.async_eval`, a twin that settles the open expert layer before each call.

    DeepSeek V4, GLM-5 and Qwen3.8 call it when they verify a draft.
    """
    submits = cache(_may_submit)
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    methods = [each for kind in kinds for each in vars(kind).values() if isinstance(each, FunctionType)]
    if not any(map(submits, methods)):
        return model
    stand_in = SimpleNamespace(**vars(mx) | {"async_eval": _settle_and_submit})
    twin: nn.Module = Redirection({id(mx): stand_in}, submits, follows_calls=True).twin(model)
    return twin


def _may_submit(function: FunctionType) -> bool:
    """Whether this function names `async_eval`, or a global function that does, however many calls away."""
    seen = {function}
    unread = [function]
    while unread:
        caller = unread.pop()
        if "async_eval" in caller.__code__.co_names:
            return True
        named = [caller.__globals__.get(name) for name in caller.__code__.co_names]
        callees = {each for each in named if isinstance(each, FunctionType)} - seen
        seen |= callees
        unread += callees
    return False


def _settle_and_submit(*arrays: Any) -> None:
    build_ahead.settle()
    mx.async_eval(*arrays)
