"""Where mlx-lm's arithmetic departs from that of transformers, which is what the makers test against."""

import math
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.rope_utils import YarnRoPE, initialize_rope

from mlxmoe.patches import override

Config = dict[str, Any]

# Their norms multiply by 1 + weight, and `sanitize` stores that sum.
_OFFSET_NORMS = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "step3p5")


def is_offset_norm(config: Config, name: str) -> bool:
    """Such a tensor is kept as float32 until the activations' type is known: in 16 bits, adding 1 rounds it."""
    return config["model_type"] in _OFFSET_NORMS and name.endswith("norm.weight")


def correct(model: nn.Module, config: Config) -> None:
    _apply_rope_scaling(model, config)
    _complete_yarn(model, text if isinstance(text := config.get("text_config"), dict) and text else config)
    if config["model_type"] == "qwen2_moe":
        _apply_norm_topk_prob(model, config)


def _apply_rope_scaling(model: nn.Module, config: Config) -> None:
    """These families of mlx-lm ignore it, though Qwen's long-context models depend on it."""
    if config["model_type"] in ("mixtral", "qwen2_moe", "qwen3_moe") and config.get("rope_scaling"):
        for layer in model.layers:
            plain, longest = layer.self_attn.rope, config.get("max_position_embeddings")
            layer.self_attn.rope = initialize_rope(
                plain.dims, plain.base, plain.traditional, config["rope_scaling"], longest
            )


def _complete_yarn(model: nn.Module, config: Config) -> None:
    """mlx-lm's YaRN has neither `truncate`, which gpt-oss turns off, nor `attention_factor`."""
    scaling = config.get("rope_scaling")
    if not isinstance(scaling, dict) or "factor" not in scaling:
        return
    for rope in (module for module in model.modules() if isinstance(module, YarnRoPE)):
        if scaling.get("attention_factor"):
            rope.mscale = scaling["attention_factor"]
        if scaling.get("truncate") is False:
            rope._freqs = _untruncated_periods(rope.dims, config["rope_theta"], scaling)


def _untruncated_periods(dims: int, base: float, scaling: Config) -> mx.array:
    """Positions per radian, for each pair of channels. The ramp's ends are not rounded to whole pairs."""

    def pair_that_turns(times: float) -> float:
        length = scaling.get("original_max_position_embeddings", 4096)
        return dims * math.log(length / (2 * math.pi * times)) / (2 * math.log(base))

    first = max(pair_that_turns(scaling.get("beta_fast") or 32), 0)
    last = min(pair_that_turns(scaling.get("beta_slow") or 1), dims - 1)
    pairs = mx.arange(dims // 2, dtype=mx.float32)
    stretched = mx.clip((pairs - first) / (last - first or 0.001), 0, 1)
    periods: mx.array = base ** (2 * pairs / dims) / (1 - stretched + stretched / scaling["factor"])
    return periods


def _apply_norm_topk_prob(model: nn.Module, config: Config) -> None:
    for layer in model.layers:
        layer.mlp.norm_topk_prob = bool(config.get("norm_topk_prob"))
        if layer.mlp.norm_topk_prob:
            override(layer.mlp, __call__=_qwen2_block_with_shares_that_sum_to_one)


def _qwen2_block_with_shares_that_sum_to_one(block: nn.Module, x: mx.array) -> mx.array:
    scores = block.gate(x)
    chosen = mx.argpartition(-scores, kth=block.top_k - 1, axis=-1)[..., : block.top_k]
    shares = mx.softmax(mx.take_along_axis(scores, chosen, axis=-1), axis=-1, precise=True)
    routed: mx.array = (block.switch_mlp(x, chosen) * shares[..., None]).sum(axis=-2)
    shared: mx.array = mx.sigmoid(block.shared_expert_gate(x)) * block.shared_expert(x)
    return routed + shared
