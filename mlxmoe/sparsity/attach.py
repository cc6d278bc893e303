"""Makes the decode steps of mlx-lm's layers follow a plan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.kernels.interface import ForwardContext
from mlxmoe.kv.batched import by_sequence
from mlxmoe.sparsity import mlx_kernels
from mlxmoe.sparsity.estimates import Estimate, estimate_for
from mlxmoe.sparsity.hooks import Attention, intercept
from mlxmoe.sparsity.plan import SparsityPlan


def attach(plan: SparsityPlan, model: nn.Module, context: ForwardContext) -> None:
    for number in plan.sparse_mlps:
        _skip_neurons(plan, number, model.layers[number], context)
    for number in plan.sparse_attentions:
        choose = mlx_kernels.head_chooser(plan.routers.heads[number], plan.groups)
        intercept(model.layers[number].self_attn, partial(_attend, choose, estimate_for(plan.routers, number), context))


def _attend(
    choose: Callable[[mx.array], mx.array], estimate: Estimate | None, context: ForwardContext, call: Attention
) -> mx.array:
    if not context.is_decoding:
        return call.dense()
    groups, rows = choose(call.x), by_sequence(call.queries, call.keys, call.values, call.cache, call.scale, call.mask)
    calls = [Attention(call.x, *row, call.function) for row in rows]
    y = mx.concatenate([mlx_kernels.attend(each, groups[n : n + 1]) for n, each in enumerate(calls)])
    if estimate is None:
        return y
    is_kept = (groups[..., None] == mx.arange(estimate.groups)).any(axis=1)
    values = mx.concatenate([each.own_values() for each in calls])
    return estimate.fill(y, is_kept, values, mx.array([each.key_count == 1 for each in calls]))


def _skip_neurons(plan: SparsityPlan, number: int, layer: Any, context: ForwardContext) -> None:
    choose = mlx_kernels.neuron_chooser(plan.neuron_router(number), plan.dtype)
    sparse, dense = mlx_kernels.mlp(layer.fc1, layer.fc2, plan.dtype), layer.feed_forward
    budget = plan.neurons  # the rest of the plan, which can take gigabytes, is let go

    def feed_forward(x: mx.array, attention_input: mx.array) -> mx.array:
        count = budget.kept(number, len(x)) if context.is_decoding else None
        return sparse(x, choose(attention_input, count)) if count else dense(x, attention_input)

    layer.feed_forward = feed_forward
