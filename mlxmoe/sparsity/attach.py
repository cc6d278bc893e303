"""Makes a loaded model's decode steps follow a plan."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn

from mlxmoe.kernels.dtypes import Host
from mlxmoe.kernels.interface import Backend, ForwardContext
from mlxmoe.kv.batched import by_sequence
from mlxmoe.sparsity.estimates import Estimate, estimate_for
from mlxmoe.sparsity.folder import of_another_model
from mlxmoe.sparsity.hooks import Attention, intercept
from mlxmoe.sparsity.kernels import Indices, Kernels
from mlxmoe.sparsity.layout import are_alike, mark_of
from mlxmoe.sparsity.mlx_kernels import MlxKernels
from mlxmoe.sparsity.plan import SparsityPlan

# From a layer's number and its first norm's output, each decoding sequence's key/value groups, or None for all.
ChooseHeads = Callable[[int, Host], Host | None]


def attach(plan: SparsityPlan, model: nn.Module, backend: Backend, context: ForwardContext) -> ChooseHeads | None:
    """Alters the model's layers. A recording does not run those, and takes the function that is returned."""
    origin = plan.routers.origin
    if origin and not are_alike(origin.mark, mark_of(model, plan.layout)):
        raise of_another_model(plan.folder, origin, "(with the same sizes, but other weights)")
    kernels = _kernels_of(backend)
    for number in plan.sparse_mlps:
        _skip_neurons(plan, number, model.layers[number], kernels, context)
    choosers = {n: kernels.head_chooser(plan.routers.heads[n], plan.groups) for n in plan.sparse_attentions}
    for number, choose in choosers.items():
        attend = partial(_attend, kernels, choose, estimate_for(plan.routers, number), context)
        intercept(model.layers[number].self_attn, attend)
    return (lambda number, x: choosers[number](x) if number in choosers else None) if choosers else None


def _kernels_of(backend: Any) -> Kernels:
    if backend.name == "mlx":
        return MlxKernels()
    from mlxmoe.sparsity.native_kernels import NativeKernels  # which needs the C extension

    return NativeKernels(backend.cpu)


def _attend(
    kernels: Kernels,
    choose: Callable[[Any], Indices],
    estimate: Estimate | None,
    context: ForwardContext,
    call: Attention,
) -> mx.array:
    if not context.is_decoding:
        return call.dense()
    groups, rows = choose(call.x), by_sequence(call.queries, call.keys, call.values, call.cache, call.scale, call.mask)
    calls = [Attention(call.x, *row, call.function) for row in rows]
    y = mx.concatenate([kernels.attend(each, groups[n : n + 1]) for n, each in enumerate(calls)])
    if estimate is None:
        return y
    is_kept = (mx.array(groups)[..., None] == mx.arange(estimate.groups)).any(axis=1)
    values = mx.concatenate([each.own_values() for each in calls])
    return estimate.fill(y, is_kept, values, mx.array([each.key_count == 1 for each in calls]))


def _skip_neurons(plan: SparsityPlan, number: int, layer: Any, kernels: Kernels, context: ForwardContext) -> None:
    choose = kernels.neuron_chooser(plan.neuron_router(number), plan.dtype)
    sparse, dense = kernels.mlp(layer.fc1, layer.fc2, plan.dtype), layer.feed_forward
    budget = plan.neurons  # the rest of the plan, which can take gigabytes, is let go

    def feed_forward(x: mx.array, attention_input: mx.array) -> mx.array:
        count = budget.kept(number, len(x)) if context.is_decoding else None
        return sparse(x, choose(attention_input, count)) if count else dense(x, attention_input)

    layer.feed_forward = feed_forward
