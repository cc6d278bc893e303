"""Lets a family's code submit arrays in mid-pass while streamed experts are built ahead."""

from types import FunctionType, SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.experts import build_ahead
from mlxmoe.patches import with_stand_in


def with_settled_submissions(model: nn.Module) -> nn.Module:
    """The model, or if its layers call `mx.async_eval`, a twin that settles the open expert layer before each call.

    DeepSeek V4 and GLM-5 call it when they verify a draft.
    """
    kinds = {kind for module in model.modules() for kind in type(module).__mro__}
    methods = [each for kind in kinds for each in vars(kind).values() if isinstance(each, FunctionType)]
    if not any("async_eval" in method.__code__.co_names for method in methods):
        return model
    stand_in = SimpleNamespace(**vars(mx) | {"async_eval": _settle_and_submit})
    return with_stand_in(model, "async_eval", {id(mx): stand_in})


def _settle_and_submit(*arrays: Any) -> None:
    build_ahead.settle()
    mx.async_eval(*arrays)
