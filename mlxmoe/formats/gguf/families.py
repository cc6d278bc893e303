"""Each family's settings beyond the common ones, as mlx-lm's model of it takes them."""

import math

from mlxmoe.formats.config import Config
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.settings import (
    KEY_HEADS,
    Tensors,
    original_context,
    rope_parameters,
    rotated_share,
    rotated_size,
)

SOFTMAX, SIGMOID = 1, 2  # values of expert_gating_func


# Parts that several families have


def _partial_rope(file: Metadata, config: Config) -> Config:
    size = rotated_size(file, config["head_dim"])
    return {"rotary_dim": size, "partial_rotary_factor": rotated_share(size, config["head_dim"])}


def routing(file: Metadata, tensors: Tensors, config: Config) -> Config:
    """DeepSeek's: leading dense layers, shared experts, groups of experts, and a bias that steers the choice."""
    experts, width = config.get("num_experts"), config.get("moe_intermediate_size", 1)
    # Files from before these keys leave out the groups of DeepSeek V3 and R1.
    usual = (8, 4) if (experts, tensors.layer_count, config["hidden_size"]) == (256, 61, 7168) else (1, 1)
    groups = file.get("expert_group_count", int, usual[0]) or 1
    used = file.get("expert_group_used_count", int, usual[1]) or groups
    if not 0 < used <= groups or (experts or groups) % groups:
        raise file.unusable("expert_group_count")
    return {
        "n_routed_experts": experts,
        "moe_intermediate_size": width,
        "num_experts_per_tok": config.get("num_experts_per_tok", 1),
        "n_shared_experts": config.get("shared_expert_intermediate_size", 0) // width or None,
        "first_k_dense_replace": min(tensors.layers_with("ffn_up_exps"), default=tensors.layer_count),
        "moe_layer_freq": 1,
        "n_group": groups,
        "topk_group": used,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "norm_topk_prob": file.get("expert_weights_norm", bool, False),
        "routed_scaling_factor": file.get("expert_weights_scale", float, 0.0) or 1.0,
    }


def _with_mscale(file: Metadata, config: Config, unit: float) -> Config | None:
    """The file holds `unit` times mscale_all_dim. Every published model has the same mscale."""
    scaling: Config | None = config["rope_scaling"]
    mscale = round(file.get("rope.scaling.yarn_log_multiplier", float, 0.0) / unit, 6)
    return scaling | {"mscale": mscale, "mscale_all_dim": mscale} if scaling and mscale else scaling


def _position_scaling(file: Metadata, config: Config, usual: float = 0.0) -> Config:
    """Llama 4's, by which Mistral's models sharpen attention beyond their original context."""
    length = file.count("attention.temperature_length", original_context(file))
    beta = file.get("attention.temperature_scale", float, usual)
    own = {"llama_4_scaling_beta": beta, "original_max_position_embeddings": length}
    return {"rope_parameters": own | rope_parameters(config)}


def _latent_attention(file: Metadata, tensors: Tensors, config: Config) -> Config:
    heads, rotated = config["num_attention_heads"], file.get("rope.dimension_count", int)
    query_size = tensors.size("attn_q_b" if "attn_q_b" in tensors else "attn_q") // heads
    if not 0 <= rotated < query_size:
        raise file.unusable("rope.dimension_count")
    return {
        "num_key_value_heads": heads,
        "head_dim": query_size,
        "q_lora_rank": tensors.size("attn_q_a") if "attn_q_a" in tensors else None,
        "kv_lora_rank": file.count("attention.kv_lora_rank"),
        "qk_rope_head_dim": rotated,
        "qk_nope_head_dim": query_size - rotated,
        "v_head_dim": tensors.size("attn_v_b") if "attn_v_b" in tensors else tensors.size("attn_output", -1) // heads,
        "rope_scaling": _with_mscale(file, config, 0.1),
    }


def indexer(file: Metadata) -> Config:
    return {
        "index_n_heads": file.count("attention.indexer.head_count"),
        "index_head_dim": file.count("attention.indexer.key_length"),
        "index_topk": file.count("attention.indexer.top_k"),
    }


def indexer_types(file: Metadata, usual: list[bool]) -> list[str]:
    """A layer has an indexer of its own, or shares the choice of the last one that has."""
    key = "attention.indexer.types"
    return ["full" if each else "shared" for each in (file.for_each_layer(key, len(usual)) if key in file else usual)]


def _mamba(file: Metadata, tensors: Tensors, *keys: str) -> Config:
    """Under the family's own keys, in this order."""
    heads = file.count("ssm.time_step_rank")
    sizes = (file.count(f"ssm.{key}") for key in ("state_size", "conv_kernel", "group_count"))
    values = (heads, tensors.size("ssm_out", -1) // heads, *sizes, "ssm_conv1d.bias" in tensors)
    return dict(zip(keys, values, strict=True)) | {"mamba_proj_bias": "ssm_in.bias" in tensors}


# The families


def llama(file: Metadata, tensors: Tensors, config: Config) -> Config:
    return {"model_type": "mixtral"} if "num_experts" in config else {}


def mistral3(file: Metadata, tensors: Tensors, config: Config) -> Config:
    scaling = {"rope_scaling": _with_mscale(file, config, 1.0)}
    return scaling | _position_scaling(file, config | scaling)


def mistral4(file: Metadata, tensors: Tensors, config: Config, usual_beta: float = 0.1) -> Config:
    """The converter leaves out Mistral Small 4's llama_4_scaling_beta, which is 0.1."""
    settings = routing(file, tensors, config) | _latent_attention(file, tensors, config)
    return settings | _position_scaling(file, config | settings, usual_beta) | {"scoring_func": "softmax"}


def deepseek2(file: Metadata, tensors: Tensors, config: Config) -> Config:
    """The name covers DeepSeek V2 and V3, Kimi K2, GLM-4.7-Flash and Mistral Large 3."""
    settings = routing(file, tensors, config) | _latent_attention(file, tensors, config)
    has_bias, is_early = "exp_probs_b.bias" in tensors, "attn_k_b" not in tensors
    if file.get("expert_gating_func", int, 0) not in (0, SIGMOID if has_bias else SOFTMAX):
        raise file.unsupported("expert_gating_func")
    if not has_bias and is_early:
        method = "group_limited_greedy" if settings["n_group"] > 1 else "greedy"
        return settings | {"model_type": "deepseek_v2", "topk_method": method, "scoring_func": "softmax"}
    if is_early:
        raise file.refusal("has latent attention in the layout of before April 2025", "Use a newer conversion")
    if not has_bias and settings["n_group"] > 1:  # V2 ranks its groups in a way of its own
        raise file.unsupported("expert_group_count")
    return settings if has_bias else mistral4(file, tensors, config, 0.0) | {"model_type": "mistral4"}


def deepseek32(file: Metadata, tensors: Tensors, config: Config) -> Config:
    return routing(file, tensors, config) | _latent_attention(file, tensors, config) | indexer(file)


def glm_dsa(file: Metadata, tensors: Tensors, config: Config) -> Config:
    settings = deepseek32(file, tensors, config)
    is_5_2 = config["max_position_embeddings"] >= 1 << 20  # how llama.cpp knows its first files, which do not say
    usual = [not is_5_2 or layer < 2 or layer % 4 == 2 for layer in range(tensors.layer_count)]
    return settings | {
        "rope_parameters": rope_parameters(config | settings),
        "indexer_types": indexer_types(file, usual),
    }


def glm4(file: Metadata, tensors: Tensors, config: Config) -> Config:
    # The converter reorders Q and K of the vision models, which is the same as rotating other pairs.
    is_reordered = "rope.dimension_sections" in file
    width = tensors.size("ffn_down", -1)
    return _partial_rope(file, config) | {"intermediate_size": width, "rope_traditional": not is_reordered}


def glm4_moe(file: Metadata, tensors: Tensors, config: Config) -> Config:
    return routing(file, tensors, config) | _partial_rope(file, config) | {"use_qk_norm": "attn_q_norm" in tensors}


def granite(file: Metadata, tensors: Tensors, config: Config) -> Config:
    return {
        "attention_multiplier": file.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": file.number("embedding_scale", 1.0),
        "residual_multiplier": file.number("residual_scale", 1.0),
        "logits_scaling": file.number("logit_scale", 1.0),
    }


def granite_hybrid(file: Metadata, tensors: Tensors, config: Config) -> Config:
    keys = ("n_heads", "d_head", "d_state", "d_conv", "n_groups", "conv_bias")
    return {
        **granite(file, tensors, config),
        **_mamba(file, tensors, *(f"mamba_{key}" for key in keys)),
        "layer_types": tensors.kinds("attention", ssm_a="mamba"),
        "shared_intermediate_size": config.get("shared_expert_intermediate_size"),
        "position_embedding_type": "rope" if file.get("rope.scaling.finetuned", bool, True) else "nope",
        "time_step_limit": [0.0, 1e30],  # mlx-lm's default would clip it
    }


def nemotron_h(file: Metadata, tensors: Tensors, config: Config) -> Config:
    keys = ("mamba_num_heads", "mamba_head_dim", "ssm_state_size", "conv_kernel", "n_groups", "use_conv_bias")
    shared = config.get("shared_expert_intermediate_size")
    return {
        **routing(file, tensors, config),
        **_mamba(file, tensors, *keys),
        "hybrid_override_pattern": "".join(tensors.kinds("-", ssm_a="M", attn_output="*", ffn_up_exps="E")),
        "layer_norm_epsilon": file.number("attention.layer_norm_epsilon", config["rms_norm_eps"]),
        "n_shared_experts": 1 if shared else None,
        "moe_shared_expert_intermediate_size": shared,
        "moe_latent_size": tensors.size("ffn_latent_down") if "ffn_latent_down" in tensors else None,
        "use_bias": False,
    }


def lfm2(file: Metadata, tensors: Tensors, config: Config) -> Config:
    if file.get("attention.sliding_window", int, 0):
        raise file.unsupported("attention.sliding_window")
    return {
        "layer_types": tensors.kinds("conv", attn_output="full_attention"),
        "conv_L_cache": file.count("shortconv.l_cache"),
        "conv_bias": "shortconv.conv.bias" in tensors,
        "norm_eps": config["rms_norm_eps"],
        "block_dim": config["hidden_size"],
        "block_auto_adjust_ff_dim": False,
        "block_multiple_of": 1,
        "block_ffn_dim_multiplier": 1.0,
    }


def lfm2_moe(file: Metadata, tensors: Tensors, config: Config) -> Config:
    routed = routing(file, tensors, config)
    return lfm2(file, tensors, config) | {
        "num_dense_layers": routed["first_k_dense_replace"],
        "routed_scaling_factor": routed["routed_scaling_factor"],
        "use_expert_bias": "exp_probs_b.bias" in tensors,
        "norm_topk_prob": True,
    }


def qwen3_moe(file: Metadata, tensors: Tensors, config: Config) -> Config:
    return {"norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": []}


def qwen3_5(file: Metadata, tensors: Tensors, config: Config) -> Config:
    kinds = tensors.kinds("full_attention", ssm_a="linear_attention")
    keys, values = file.count("ssm.group_count"), file.count("ssm.time_step_rank")
    if values % keys:
        raise file.unusable("ssm.group_count")
    if "ssm_alpha" in tensors and not file.get("ssm.v_head_reordered", bool, True):
        raise file.unsupported("ssm.v_head_reordered")
    rope = _partial_rope(file, config)
    return {
        **rope,
        "rope_parameters": rope_parameters(config) | {"partial_rotary_factor": rope["partial_rotary_factor"]},
        "layer_types": kinds,
        "full_attention_interval": [*kinds, "full_attention"].index("full_attention") + 1,
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
        "linear_key_head_dim": file.count("ssm.state_size"),
        "linear_value_head_dim": file.count("ssm.inner_size") // values,
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "norm_topk_prob": True,
    }


def gpt_oss(file: Metadata, tensors: Tensors, config: Config) -> Config:
    scaling = config["rope_scaling"] and {"truncate": False} | config["rope_scaling"]  # older files do not say
    return {"sliding_window": file.count("attention.sliding_window"), "rope_scaling": scaling}


def gemma4(file: Metadata, tensors: Tensors, config: Config) -> Config:
    layers, full_size = tensors.layer_count, config["head_dim"]
    slides = file.for_each_layer("attention.sliding_window_pattern", layers)
    key_heads = dict(zip(map(bool, slides), file.for_each_layer(KEY_HEADS, layers), strict=True))
    divisors = tensors.rope_divisors(full_size)  # 1 for the pairs that turn, and huge for the rest
    turning = 0.25 if divisors is None else rotated_share(2 * int((divisors < 2).sum()), full_size)
    return {
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
        "sliding_window": file.count("attention.sliding_window"),
        "head_dim": file.count("attention.key_length_swa"),
        "global_head_dim": full_size,
        "num_key_value_heads": key_heads.get(True, config["num_key_value_heads"]),
        "num_global_key_value_heads": key_heads.get(False),
        "attention_k_eq_v": len(tensors.layers_with("attn_v")) < len(tensors.layers_with("attn_k")),
        "num_kv_shared_layers": file.get("attention.shared_kv_layers", int, 0),
        "use_double_wide_mlp": tensors.size("ffn_up", layer=layers - 1) != config["intermediate_size"],
        "hidden_size_per_layer_input": file.get("embedding_length_per_layer_input", int, 0),
        "vocab_size_per_layer_input": tensors.size("per_layer_token_embd") if "per_layer_token_embd" in tensors else 0,
        "final_logit_softcapping": file.get("final_logit_softcapping", float, 0.0) or None,
        "enable_moe_block": "num_experts" in config,
        "top_k_experts": config.get("num_experts_per_tok"),
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": file.number("rope.freq_base_swa", 10000.0)},
            "full_attention": {
                "rope_type": "proportional",
                "rope_theta": config["rope_theta"],
                "partial_rotary_factor": turning,
            },
        },
    }


def minimax_m2(file: Metadata, tensors: Tensors, config: Config) -> Config:
    return _partial_rope(file, config) | {"shared_intermediate_size": 0}


def minimax_m3(file: Metadata, tensors: Tensors, config: Config) -> Config:
    return {
        **_partial_rope(file, config),
        **indexer(file),
        "rope_parameters": rope_parameters(config),
        "index_topk_blocks": file.count("attention.indexer.top_k"),
        "index_block_size": file.count("attention.indexer.block_size"),
        "index_local_blocks": file.get("attention.indexer.local_blocks", int),
        "layer_types": tensors.kinds("full_attention", **{"indexer.k_proj": "minimax_m3_sparse"}),
        "mlp_layer_types": tensors.kinds("dense", ffn_up_exps="sparse"),
        "intermediate_size": tensors.size("ffn_up_exps"),
        "dense_intermediate_size": config["intermediate_size"],
        "shared_intermediate_size": tensors.size("ffn_up_shexp"),
        "routed_scaling_factor": file.number("expert_weights_scale", 1.0),
        "use_gemma_norm": False,  # the converter has added the 1
    }


def laguna(file: Metadata, tensors: Tensors, config: Config) -> Config:
    layers, size, window = tensors.layer_count, config["head_dim"], file.get("attention.sliding_window", int, 0)
    heads = file.for_each_layer("attention.head_count", layers)
    if "attn_gate" in tensors and tensors.size("attn_gate", layer=0) != heads[0]:
        raise file.refusal("gates each channel of attention, as Laguna M.1 does", "Choose another Laguna model")
    if file.get("expert_gating_func", int, SIGMOID) != SIGMOID:
        raise file.unsupported("expert_gating_func")
    slides = file.items("attention.sliding_window_pattern", int, [layer % 4 for layer in range(layers)])
    full = rope_parameters(config) | {"partial_rotary_factor": rotated_share(rotated_size(file, size), size)}
    stated = file.get("rope.scaling.yarn_attn_factor", float, file.get("rope.scaling.attn_factor", float, 0.0))
    if stated and full["type"] == "yarn":  # the mscale that gives this attention factor
        full |= {"attention_factor": stated, "mscale": (stated - 1) / (0.1 * math.log(full["factor"]))}
    sliding = {
        "rope_type": "default",
        "rope_theta": file.number("rope.freq_base_swa", config["rope_theta"]),
        "partial_rotary_factor": rotated_share(rotated_size(file, size, "rope.dimension_count_swa"), size),
    }
    return {
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
        "mlp_layer_types": tensors.kinds("dense", ffn_up_exps="sparse"),
        "sliding_window": window or None,
        "num_attention_heads_per_layer": heads,
        "gating": "attn_gate" in tensors,
        "moe_routed_scaling_factor": file.number("expert_weights_scale", 1.0),
        "rope_parameters": {"full_attention": full, "sliding_attention": sliding},
    }
