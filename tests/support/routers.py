"""Random routers for tiny models, and what dense arithmetic gives with their choices masked."""

import json
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.utils import load_model

from mlxmoe.architectures.skeleton import model_classes
from mlxmoe.bench.ours import decode_together
from mlxmoe.sparsity.counts import write_counts
from mlxmoe.sparsity.layout import layout_of, mark_of
from mlxmoe.sparsity.routers import Origin, Routers, write_routers
from tests.support import tiny

SIZES = dict(num_hidden_layers=3, num_attention_heads=8, num_key_value_heads=4)
PROMPTS = [tiny.IDS[:5], tiny.IDS[5:22], tiny.IDS[22:31]]
STEPS = np.reshape(tiny.IDS[31:43], (4, 3)).tolist()  # a token for each prompt


def dense_model(folder):
    model, _ = load_model(folder, get_model_classes=model_classes)
    model.set_dtype(mx.float32)
    return model


def random_routers(folder, rank=16):
    layout = layout_of(json.loads((folder / "config.json").read_text()))
    routers, rng = (
        Routers(origin=Origin("tiny", layout, mark_of(dense_model(folder), layout))),
        np.random.default_rng(1),
    )

    def random(*shape):
        return rng.standard_normal(shape, np.float32)

    for layer in range(layout.layers):
        routers.heads[layer] = random(layout.groups, layout.width), random(layout.groups)
        if layout.neurons:
            routers.neurons[layer] = random(rank, layout.width), random(layout.neurons, rank)
    for layer in range(layout.layers):
        routers.estimates[layer] = random(*layout.by_group) / 2, random(*layout.by_group) / 10
    return routers


def saved(folder, routers, counts=None):
    folder.mkdir(exist_ok=True)
    write_routers(folder, routers)
    write_counts(folder, counts or {})
    return folder


def decoded(model, prompts=PROMPTS):
    """[step, prompt, vocabulary]"""
    caches = [model.new_cache() for _ in prompts]
    for prompt, cache in zip(prompts, caches, strict=True):
        if prompt:
            model.prefill(prompt, cache)
    return np.stack([np.array(decode_together(model, step[: len(prompts)], caches)) for step in STEPS])


class _Altered(nn.Module):
    def __init__(self, linear, alter):
        super().__init__()
        self.linear, self.alter = linear, alter

    def __call__(self, x):
        return self.linear(self.alter(x))


def _ones_at_best(scores, count):
    return mx.array(scores >= np.sort(scores)[..., -count, None])


def masked(folder, routers, groups=None, neurons=None, prompts=PROMPTS):
    """As `decoded`, by the dense layers with estimates or zeros put in. `neurons` has each layer's count, or None."""
    model, inputs = dense_model(folder), []

    def remember(x):
        inputs.append(np.array(x[:, 0]) if x.shape[1] == 1 else None)  # prompts are dense
        return x

    def mask_heads(number, v_proj, y):
        if inputs[-1] is None or not groups or number == 0:
            return y
        keep = _ones_at_best(inputs[-1] @ routers.heads[number][0].T + routers.heads[number][1], groups)
        by_group, others = y.reshape(*keep.shape, -1), 0
        if routers.estimates:
            scale, bias = routers.estimates[number]
            values = np.array(v_proj(mx.array(inputs[-1]))).reshape(*keep.shape, 1, -1)
            others = mx.array(scale * values + bias).reshape(by_group.shape)
            keep |= mx.array([not prompt and len(inputs) <= first_step_end for prompt in prompts])[:, None]
        return mx.where(keep[..., None], by_group, others).reshape(y.shape)

    def mask_neurons(number, hidden):
        if inputs[-1] is None or not neurons[number]:
            return hidden
        inward, outward = routers.neurons[number]
        return hidden * _ones_at_best(np.maximum(inputs[-1] @ inward.T @ outward.T, 0).sum(axis=0), neurons[number])

    for number, layer in enumerate(model.layers):
        attention = layer.self_attn
        output = "o_proj" if "o_proj" in attention else "out_proj"
        attention.k_proj = _Altered(attention.k_proj, remember)
        attention[output] = _Altered(attention[output], partial(mask_heads, number, attention.v_proj))
        if neurons:
            layer.fc2 = _Altered(layer.fc2, lambda hidden, number=number: mask_neurons(number, hidden))
    caches = [make_prompt_cache(model) for _ in prompts]
    for prompt, cache in zip(prompts, caches, strict=True):
        if prompt:
            model(mx.array([prompt]), cache=cache)
    first_step_end = len(inputs) + len(model.layers)  # a sequence's first token comes out as if dense
    merged = [each[0].merge(each) for each in zip(*caches, strict=True)]
    return np.stack([np.array(model(mx.array(step[: len(prompts)])[:, None], cache=merged)[:, 0]) for step in STEPS])
