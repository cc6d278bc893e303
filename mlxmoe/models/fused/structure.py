"""Recognises the models whose layers are all the common one: norm, attention, norm, and an MLP or experts."""

from typing import Any

import mlx.nn as nn
from mlx_lm.models.rope_utils import Llama3RoPE, YarnRoPE

# mlx-lm's families whose code is that layer, and whether each rescales the chosen experts' weights to sum to one.
# None leaves that to the block's own `norm_topk_prob`. Attributes tell the other differences.
FAMILIES = {
    "granite": None, "granitemoe": True, "llama": None, "mixtral": True, "olmoe": None,
    "qwen2": None, "qwen2_moe": None, "qwen3": None, "qwen3_moe": None,
}  # fmt: skip
FIXED_ROTATIONS = (nn.RoPE, Llama3RoPE, YarnRoPE)  # others depend on the sequence's length, or leave channels alone


def _name(model: nn.Module) -> str:
    original = next(kind for kind in type(model).__mro__ if kind.__module__.startswith(("mlx_lm.", "mlx.")))
    return original.__module__.rpartition(".")[2]


def feed_forward(layer: nn.Module) -> Any:
    return layer["mlp"] if "mlp" in layer else layer["block_sparse_moe"]


def renormalizes(model: nn.Module, block: nn.Module) -> bool:
    stated = FAMILIES[_name(model)]
    return bool(block.norm_topk_prob) if stated is None else stated


def can_fuse(model: nn.Module) -> bool:
    return _name(model) in FAMILIES and all(map(_is_common, model.layers))


def _is_common(layer: nn.Module) -> bool:
    rope = layer.self_attn.rope
    has_biases = any("bias" in module for module in feed_forward(layer).modules())
    is_rotated = type(rope) in FIXED_ROTATIONS and rope.dims % 2 == 0
    return is_rotated and not has_biases and not getattr(layer, "use_sliding", False)
