"""Selects a router's experts with one small kernel, where MLX's `argpartition` runs a whole merge sort."""

from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.kernels.metal import library
from mlxmoe.patches import with_stand_in

MOST_EXPERTS, THREADS = 1024, 256  # the first as in router_order.metal
LEAST_EXPERTS = 8  # a smaller input would be `constant`, which Metal compiles apart


def order_of(scores: mx.array) -> mx.array:
    """`argsort` along the last axis."""
    count = scores.shape[-1]
    order: mx.array = library.kernel("router_order", ("scores", "sizes"), "order")(
        inputs=[scores, library.sizes(count)],
        output_shapes=[scores.shape],
        output_dtypes=[mx.uint32],
        grid=(min(count, THREADS), scores.size // count, 1),
        threadgroup=(min(count, THREADS), 1, 1),
    )[0]
    return order


def with_router_kernel(model: nn.Module, dtypes: list[mx.Dtype]) -> nn.Module:
    """A twin whose routers use the kernel for scores of these types. Each family keeps its own way of scoring."""

    def argpartition(a: mx.array, kth: int, axis: int | None = -1, **more: Any) -> mx.array:
        is_scores = a.dtype in dtypes and a.size and a.ndim and LEAST_EXPERTS <= a.shape[-1] <= MOST_EXPERTS
        return order_of(a) if is_scores and axis in (-1, a.ndim - 1) else mx.argpartition(a, kth, axis, **more)

    return with_stand_in(model, "argpartition", {id(mx): SimpleNamespace(**vars(mx) | {"argpartition": argpartition})})
