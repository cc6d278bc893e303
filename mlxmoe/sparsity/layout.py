"""What routers must agree with: a model's sizes, and a mark of its weights."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx_lm.models.cache import make_prompt_cache

from mlxmoe.architectures.skeleton import build_skeleton
from mlxmoe.errors import RouterError
from mlxmoe.formats.config import Config
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.patches import calls_attention
from mlxmoe.sparsity.hooks import Attention, intercept

MARK_SIZE = 64  # numbers for each layer
LEAST_LIKENESS = 0.7  # a cosine; 2-bit weights keep 0.9, and unrelated ones give about 0


@dataclass(frozen=True)
class Layout:
    architecture: str
    layers: int
    width: int
    heads: int
    groups: int  # key/value heads
    head_size: int
    neurons: int  # of an MLP with ReLU; 0 for any other

    def __str__(self) -> str:
        neurons = f", {self.neurons} ReLU neurons" if self.neurons else ""
        return (
            f"{self.architecture}, {self.layers} layers of width {self.width}, "
            f"{self.heads} heads of {self.head_size} in {self.groups} groups{neurons}"
        )

    @property
    def by_group(self) -> tuple[int, int, int]:
        """The shape of a token's output of attention: [group, head of the group, channel]."""
        return self.groups, self.heads // self.groups, self.head_size

    def groups_kept(self, density: float) -> int:
        return share_of(self.groups, density)


def share_of(count: int, density: float) -> int:
    return max(1, int(count * density + 1e-6))  # 100 * 0.29 falls just short of 29


def layout_of(config: Config) -> Layout:
    """Found by passing a token through placeholders, unevaluated, as each family names its sizes in its own way."""
    model, architecture = build_skeleton(config), config["model_type"]
    refusal = RouterError(
        f"Routers need Llama's or OPT's kind of attention in every layer, which {architecture} does not have. "
        "Run this model without them."
    )
    seen: list[tuple[int, int, int, int]] = []

    def note(call: Attention) -> mx.array:
        seen.append((call.x.shape[-1], call.queries.shape[1], call.groups, call.values.shape[-1]))
        return call.dense()

    for layer in model.layers:
        attention = layer.get("self_attn")
        if not (calls_attention(attention) and "k_proj" in attention and output_of(layer)):
            raise refusal
        intercept(attention, note)
    try:
        model(mx.zeros((1, 1), mx.int32), cache=make_prompt_cache(model))
    except (TypeError, AttributeError):  # attention sinks, or an input that is more than an array
        raise refusal from None
    if len(seen) != len(model.layers) or len(set(seen)) != 1:
        raise refusal
    has_relu = architecture == "opt" and model.args.activation_function == "relu"
    return Layout(architecture, len(seen), *seen[0], model.args.ffn_dim if has_relu else 0)


def output_of(layer: nn.Module) -> Any:
    """Attention's output projection."""
    return layer.self_attn.get("o_proj", layer.self_attn.get("out_proj"))


def multiply(linear: Any, x: HostArray) -> HostArray:
    """By the layer's matrix, whatever its encoding and back end, and without its bias."""
    y = np.array(linear(mx.array(np.concatenate([x, np.zeros_like(x[:1])]))).astype(mx.float32))
    product: HostArray = y[:-1] - y[-1]
    return product


def mark_of(model: nn.Module, layout: Layout) -> HostArray:
    """What each output projection makes of a fixed vector. It survives quantizing, and differs between models."""
    probe = np.sin(np.arange(layout.heads * layout.head_size, dtype=np.float64) ** 2).astype(np.float32)
    marks = np.stack([multiply(output_of(layer), probe[None])[0, :MARK_SIZE] for layer in model.layers])
    scaled: HostArray = marks / np.maximum(np.linalg.norm(marks, axis=1, keepdims=True), 1e-30)
    return scaled


def are_alike(mark: HostArray, other: HostArray) -> bool:
    return mark.shape == other.shape and float((mark * other).sum(axis=1).mean()) >= LEAST_LIKENESS
