"""Where mlx-lm's arithmetic departs from that of transformers, which is what the makers test against."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import scaled_dot_product_attention
from mlx_lm.models.cache import KVCache, RotatingKVCache

from mlxmoe.architectures.config_keys import Config
from mlxmoe.architectures.library_code import family_of
from mlxmoe.architectures.refusals import TANH_GELUS
from mlxmoe.architectures.rope import apply_rope_settings
from mlxmoe.architectures.windows import apply_windows
from mlxmoe.patches import override, replace_global

# Their norms multiply by 1 + weight, and `sanitize` stores that sum.
_OFFSET_NORMS = ("qwen3_next", "qwen3_5", "qwen3_5_moe", "step3p5")
_ERNIE_BIAS = "mlp.moe_statics.e_score_correction_bias"


def is_offset_norm(config: Config, name: str) -> bool:
    """Such a tensor is kept as float32 until the activations' type is known: in 16 bits, adding 1 rounds it."""
    return config["model_type"] in _OFFSET_NORMS and name.endswith("norm.weight")


def correct(model: nn.Module, settings: Config) -> None:
    """`settings` are the language model's."""
    family = family_of(model)
    apply_rope_settings(model, settings)
    apply_windows(model, settings)
    if family in _BY_FAMILY:
        _BY_FAMILY[family](model, settings)


def _apply_norm_topk_prob(model: nn.Module, settings: Config) -> None:
    if settings.get("norm_topk_prob"):
        for layer in model.layers:
            override(layer.mlp, __call__=_qwen2_block_with_shares_that_sum_to_one)


def _top(scores: mx.array, count: int) -> mx.array:
    return mx.argpartition(-scores, kth=count - 1, axis=-1)[..., :count]


def _qwen2_block_with_shares_that_sum_to_one(block: nn.Module, x: mx.array) -> mx.array:
    scores = block.gate(x)
    chosen = _top(scores, block.top_k)
    shares = mx.softmax(mx.take_along_axis(scores, chosen, axis=-1), axis=-1, precise=True)
    routed: mx.array = (block.switch_mlp(x, chosen) * shares[..., None]).sum(axis=-2)
    shared: mx.array = mx.sigmoid(block.shared_expert_gate(x)) * block.shared_expert(x)
    return routed + shared


def _leave_shares_unnormalized(model: nn.Module, settings: Config) -> None:
    """Jamba takes its softmax over all the experts. mlx-lm takes it over the chosen ones."""
    for layer in model.layers:
        if "router" in layer.feed_forward:
            override(layer.feed_forward, __call__=_jamba_block)


def _jamba_block(block: nn.Module, x: mx.array) -> mx.array:
    scores = mx.softmax(block.router(x), axis=-1, precise=True)
    chosen = _top(scores, block.num_experts_per_tok)
    shares = mx.take_along_axis(scores, chosen, axis=-1)
    routed: mx.array = (block.switch_mlp(x, chosen) * shares[..., None]).sum(axis=-2)
    return routed


def _keep_router_biases(model: nn.Module, settings: Config) -> None:
    """mlx-lm drops the biases with which ERNIE 4.5 chooses its experts, so its own copies have none."""
    original: Any = type(model)
    biases = {}
    for number, layer in enumerate(model.layers):
        if "switch_mlp" in layer.mlp:
            zeros = biases[f"model.layers.{number}.{_ERNIE_BIAS}"] = mx.zeros((1, settings["moe_num_experts"]))
            layer.mlp.moe_statics = nn.Module()
            layer.mlp.moe_statics.e_score_correction_bias = zeros
            override(layer.mlp, __call__=_ernie_block)

    def sanitize(model: nn.Module, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        kept = {name: weights.get(name, zeros) for name, zeros in biases.items()}
        others: dict[str, mx.array] = model.sanitize_others(weights)
        return others | kept

    # As a method, the original stays within reach of formats/tracing.py.
    override(model, sanitize_others=original.sanitize)
    override(model, sanitize=sanitize, cast_predicate=lambda _, name: not name.endswith(_ERNIE_BIAS))


def _ernie_block(block: nn.Module, x: mx.array) -> mx.array:
    scores = block.gate_act(block.gate(x).astype(mx.float32))
    chosen = _top(scores + block.moe_statics.e_score_correction_bias[0], block.k)
    shares = mx.take_along_axis(scores, chosen, axis=-1)
    shares = shares / mx.maximum(shares.sum(axis=-1, keepdims=True), 1e-12)
    routed: mx.array = (block.switch_mlp(x, chosen) * shares[..., None]).sum(axis=-2).astype(x.dtype)
    return routed if block.shared_experts is None else routed + block.shared_experts(x)


def _apply_clip_qkv(model: nn.Module, settings: Config) -> None:
    if settings.get("clip_qkv") is not None:
        for layer in model.layers:
            layer.self_attn.clip = float(settings["clip_qkv"])
            override(layer.self_attn, __call__=_clipped_attention)


def _clipped_attention(layer: nn.Module, x: mx.array, mask: Any = None, cache: Any = None) -> mx.array:
    def clipped_heads(projected: mx.array, count: int) -> mx.array:
        clipped = mx.clip(projected, -layer.clip, layer.clip)
        return mx.unflatten(clipped, -1, (count, -1)).swapaxes(1, 2)  # [batch, heads, tokens, channels]

    offset = 0 if cache is None else cache.offset
    queries = layer.rope(clipped_heads(layer.q_norm(layer.q_proj(x)), layer.n_heads), offset=offset)
    keys = layer.rope(clipped_heads(layer.k_norm(layer.k_proj(x)), layer.n_kv_heads), offset=offset)
    values = clipped_heads(layer.v_proj(x), layer.n_kv_heads)
    if cache is not None:
        keys, values = cache.update_and_fetch(keys, values)
    attended = scaled_dot_product_attention(queries, keys, values, cache=cache, scale=layer.scale, mask=mask)
    output: mx.array = layer.o_proj(attended.swapaxes(1, 2).flatten(2))
    return output


def _choose_gelu(model: nn.Module, settings: Config) -> None:
    """Each of these classes has either the exact GELU or its tanh form, whichever the config names."""
    name = settings.get("activation_function") or settings.get("hidden_act")
    if name:
        _use_gelu(model, nn.gelu_approx if name in TANH_GELUS else nn.gelu)


def _use_tanh_gelu(model: nn.Module, settings: Config) -> None:
    """Gemma was trained with it, though its first configs say "gelu"."""
    _use_gelu(model, nn.gelu_approx)


def _use_gelu(model: nn.Module, gelu: Callable[[mx.array], mx.array]) -> None:
    for layer in model.layers:
        replace_global(layer.mlp, "nn", SimpleNamespace(gelu=gelu, gelu_approx=gelu))


def _drop_tied_head(model: nn.Module, settings: Config) -> None:
    """Gemma 3's class drops it only in `sanitize`, which does nothing else."""
    language_model = model.get("language_model", model)
    if settings.get("tie_word_embeddings"):
        language_model.tie_word_embeddings = True
        del language_model["lm_head"]
        override(language_model, sanitize=lambda _, weights: weights)


def _scale_tied_head(model: nn.Module, settings: Config) -> None:
    """MiniCPM's classes scale down the input of a head of their own, and leave that out for a tied one."""
    if model.args.tie_word_embeddings:
        model.args.tie_word_embeddings = False
        model.lm_head = nn.Linear(model.args.hidden_size, model.args.vocab_size, bias=False)


def _apply_mamba_epsilon(model: nn.Module, settings: Config) -> None:
    for norm in (*(layer.norm for layer in model.layers), model.backbone.norm_f):
        norm.eps = settings.get("layer_norm_epsilon", norm.eps)


def _normalize_each_group(model: nn.Module, settings: Config) -> None:
    """Mamba 2's gated norm is over each group of heads, of which Codestral Mamba has eight."""
    _apply_mamba_epsilon(model, settings)
    for layer in model.layers:
        layer.mixer.norm.groups = settings["n_groups"]
        override(layer.mixer.norm, __call__=_grouped_gated_norm)


def _grouped_gated_norm(norm: nn.Module, x: mx.array, gate: mx.array) -> mx.array:
    groups = mx.unflatten(nn.silu(gate) * x, -1, (norm.groups, -1))
    normalized: mx.array = mx.fast.rms_norm(groups, None, norm.eps).flatten(-2) * norm.weight
    return normalized


def _apply_key_multiplier(model: nn.Module, settings: Config) -> None:
    """Falcon-H1's `sanitize` folds its multipliers into the weights, but for this one, whose tensor it misnames."""
    for layer in model.layers:
        layer.self_attn.scale *= model.args.key_multiplier


def _widen_window_caches(model: nn.Module, settings: Config) -> None:
    """PLaMo 3's window does not count the token itself. Its class allows for that in prefill, and not in decoding."""
    size = model.config.window_size + 1

    def make_cache(model: nn.Module) -> list[Any]:
        return [KVCache() if layer.full_attn else RotatingKVCache(size) for layer in model.layers]

    override(model, make_cache=make_cache)


def _use_latent_norms_epsilon(model: nn.Module, settings: Config) -> None:
    """In transformers, as in DeepSeek's own code, `rms_norm_eps` is not for these two norms."""
    for path, module in model.named_modules():
        if path.endswith(("q_a_layernorm", "kv_a_layernorm")):
            module.eps = 1e-6


# By the library's module
_BY_FAMILY: dict[str, Callable[[nn.Module, Config], None]] = {
    "ernie4_5_moe": _keep_router_biases,
    "falcon_h1": _apply_key_multiplier,
    "gemma": _use_tanh_gelu,
    "gemma3_text": _drop_tied_head,
    "jamba": _leave_shares_unnormalized,
    "mamba": _apply_mamba_epsilon,
    "mamba2": _normalize_each_group,
    "minicpm": _scale_tied_head,
    "minicpm3": _scale_tied_head,
    "olmoe": _apply_clip_qkv,
    "plamo3": _widen_window_caches,
    "qwen2_moe": _apply_norm_topk_prob,
    **dict.fromkeys(("bailing_moe_v3", "glm4_moe_lite", "kimi_linear"), _use_latent_norms_epsilon),
    **dict.fromkeys(("gpt2", "gpt_bigcode", "gpt_neox", "gptj", "phi", "starcoder2"), _choose_gelu),
}
