"""A tiny config for every family that both we and transformers have, made from transformers' config class."""

import copy
import dataclasses

from transformers import CONFIG_MAPPING, PreTrainedConfig

from mlxmoe.architectures.skeleton import model_classes
from mlxmoe.errors import CheckpointError

LAYERS, VOCABULARY, CONTEXT, WINDOW = 4, 96, 64, 8

LEFT_OUT = {
    "minimax": "in transformers this is MiniMax-Text-01, and in mlx-lm MiniMax-M2",
    "pixtral": "in transformers this is only a vision tower",
    "bitnet": "we refuse its quantization",
    "muse_spark": "mlx-lm runs it only on Metal",
    "step3p5": "transformers runs it only within step3p7, which mlx-lm lacks",
    "nanochat": "we open its makers' tensors, which have other names than transformers'",
    "llama4_text": "in mlx-lm this is a dense model, MobileLLM, and llama4 has the experts",
    "glm5_next_text": "it is swept within glm5_next",
    "qwen4_exp_text": "it is swept within qwen4_exp",
    "qwen4_moe_text": "it is swept within qwen4_moe",
}

# Each family takes those that its config class has.
SIZES = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96, num_hidden_layers=LAYERS, num_attention_heads=4,
    num_key_value_heads=2, head_dim=16, max_position_embeddings=CONTEXT, pad_token_id=0, bos_token_id=1, eos_token_id=2,
    n_embd=64, n_layer=LAYERS, n_head=4, n_positions=CONTEXT, rotary_dim=8, ffn_dim=96, word_embed_proj_dim=64,
    moe_intermediate_size=32, num_experts=8, num_local_experts=8, n_routed_experts=8, num_experts_per_tok=2,
    shared_expert_intermediate_size=32, shared_intermediate_size=32, first_k_dense_replace=1, num_dense_layers=1,
    n_shared_experts=1, n_group=2, topk_group=1, kv_lora_rank=32, q_lora_rank=32, qk_rope_head_dim=16,
    qk_nope_head_dim=16, v_head_dim=16, index_head_dim=32, index_n_heads=16, index_topk=16,
    linear_key_head_dim=32, linear_value_head_dim=32, linear_num_key_heads=2, linear_num_value_heads=4,
    linear_head_dim=32, linear_num_heads=2, mamba_n_heads=4, mamba_d_head=32, mamba_d_state=32, mamba_chunk_size=8,
    vocab_size_per_layer_input=VOCABULARY, hidden_size_per_layer_input=16, original_max_position_embeddings=CONTEXT,
    query_pre_attn_scalar=24, chunk_size=8,
)  # fmt: skip
TOWER_SIZES = dict(
    hidden_size=32, intermediate_size=32, num_hidden_layers=1, depth=1, num_attention_heads=2, num_heads=2,
    num_key_value_heads=2, head_dim=16, out_hidden_size=64, num_position_embeddings=16, position_embedding_size=16,
    pos_emb_height=4, pos_emb_width=4, projection_intermediate_size=32, image_size=32, patch_size=16, embed_dim=32,
    deepstack_visual_indexes=[0], projector_hidden_size=32, projection_hidden_size=32,
    patch_sizes=[2], hidden_sizes=[32], depths=[1],
)  # fmt: skip

_LATENT = dict(num_key_value_heads=4, head_dim=None)
_ALTERNATING = dict(layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=WINDOW)
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=8.0, original_max_position_embeddings=8)
_MROPE = dict(rope_parameters=dict(rope_type="default", rope_theta=1e4, mrope_section=[4, 2, 2]))
_QWEN3_5 = dict(head_dim=32, rope_parameters=_MROPE["rope_parameters"] | dict(partial_rotary_factor=0.5))
_QWEN4 = _QWEN3_5 | dict(
    hc_lowrank=16, indexer_n_heads=16, indexer_kv_heads=1, indexer_head_dim=32, indexer_budget=16,
    indexer_compress_ratio=4,
)  # fmt: skip
_GEMMA3 = _ALTERNATING | dict(num_hidden_layers=6, layer_types=_ALTERNATING["layer_types"][:2] * 3)
_GEMMA4 = _ALTERNATING | dict(global_head_dim=32, num_kv_shared_layers=0, final_logit_softcapping=2.0)
_LLAMA4 = dict(intermediate_size_mlp=96, attention_chunk_size=WINDOW, floor_scale=8, num_experts_per_tok=1)

# What else a family needs, to be valid at this size or to have a layer of each kind. None removes a size.
OWN = {
    "afmoe": _ALTERNATING,
    "bailing_hybrid": _LATENT | dict(
        layer_group_size=2, head_dim=32, expert_swiglu_limit_list=[0] * LAYERS,
        share_expert_swiglu_limit_list=[0] * LAYERS,
    ),
    "cohere2": dict(sliding_window=WINDOW),
    "dbrx": dict(
        d_model=64, n_heads=4, n_layers=LAYERS, max_seq_len=CONTEXT,
        attn_config=dict(kv_n_heads=2, clip_qkv=8.0, rope_theta=1e4),
        ffn_config=dict(hidden_size=64, ffn_hidden_size=32, moe_num_experts=8, moe_top_k=2),
    ),
    "deepseek_v2": _LATENT | dict(rope_parameters=_YARN | dict(mscale=0.707, mscale_all_dim=0.707)),
    "deepseek_v3": _LATENT,
    "deepseek_v32": _LATENT,
    "deepseek_v4": dict(
        num_key_value_heads=1, head_dim=32, o_groups=2, o_lora_rank=16, partial_rotary_factor=0.5,
        intermediate_size=None, sliding_window=WINDOW, compress_ratios=[0, 4, 128, 4], num_hash_layers=1,
    ),
    "ernie4_5_moe": dict(moe_k=2, moe_num_experts=8, moe_layer_end_index=LAYERS - 1),
    "exaone4": dict(
        sliding_window=WINDOW, sliding_window_pattern="LLLG", layer_types=["sliding_attention"] * 3 + ["full_attention"]
    ),
    "exaone_moe": dict(sliding_window=WINDOW),
    "falcon_h1": dict(mamba_d_ssm=128),
    "gemma2": dict(sliding_window=WINDOW, final_logit_softcapping=2.0, attn_logit_softcapping=2.0),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "gemma3n": _ALTERNATING | dict(num_kv_shared_layers=0, laurel_rank=8, activation_sparsity_pattern=[0.5, 0.0] * 2),
    "gemma4": _GEMMA4 | dict(enable_moe_block=True, top_k_experts=2),
    "gemma4_text": _GEMMA4,
    "gemma4_unified": _GEMMA4,
    "gpt_neox": dict(intermediate_size=256),
    "olmo_hybrid": dict(linear_num_key_heads=4),
    "glm4_moe_lite": _LATENT,
    "glm5_next": _LATENT | dict(qk_rope_head_dim=0, index_kpool=4, mlp_layer_types=["dense"] + ["sparse"] * 3),
    "glm_moe_dsa": _LATENT,
    "gpt_bigcode": dict(num_key_value_heads=None, n_inner=96),
    "gpt_oss": dict(sliding_window=WINDOW),
    "granitemoehybrid": dict(layer_types=["mamba", "attention"] * 2, position_embedding_type="rope"),
    "jamba": dict(attn_layer_period=2, attn_layer_offset=1),
    "kimi_k25": _LATENT,
    "kimi_linear": _LATENT | dict(q_lora_rank=None, layer_types=["linear_attention", "full_attention"] * 2),
    "laguna": _ALTERNATING,
    "lfm2": dict(full_attn_idxs=[1, 3], block_multiple_of=16),
    "lfm2_moe": dict(layer_types=["conv", "full_attention"] * 2),
    "llama4": _LLAMA4,
    "llama4_text": _LLAMA4,
    "longcat_flash": _LATENT | dict(
        num_layers=2, head_dim=16, ffn_hidden_size=96, expert_ffn_hidden_size=32, moe_topk=2, zero_expert_num=2
    ),
    "mamba2": dict(num_heads=8, state_size=32, n_groups=2),
    "mellum": _ALTERNATING,
    "mimo_v2_flash": dict(sliding_window=WINDOW, head_dim=24),
    "minicpm3": _LATENT | dict(rope_parameters=dict(
        rope_type="longrope", rope_theta=1e4, short_factor=[1.5] * 8, long_factor=[1.5] * 8,
        original_max_position_embeddings=CONTEXT,
    )),
    "phimoe": dict(attention_bias=True, lm_head_bias=True),
    "minimax_m3_vl": dict(
        dense_intermediate_size=96, index_n_heads=2, index_block_size=4, index_topk_blocks=3, partial_rotary_factor=0.5,
        layer_types=["full_attention", "minimax_m3_sparse"] * 2, mlp_layer_types=["dense"] + ["sparse"] * 3,
    ),
    "mistral4": _LATENT | dict(rope_parameters=_YARN | dict(mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1)),
    "muse_glimmer": dict(sliding_window=WINDOW),
    "muse_spark": dict(sliding_window=WINDOW, moe_hidden_size=32),
    "nemotron_h": dict(
        mamba_num_heads=4, mamba_head_dim=32, ssm_state_size=32, n_groups=2, moe_shared_expert_intermediate_size=32
    ),
    "olmo3": dict(sliding_window=WINDOW),
    "qwen2_5_vl": _MROPE,
    "qwen2_vl": _MROPE,
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _MROPE,
    "qwen3_vl_moe": _MROPE,
    "qwen4_exp": _QWEN4 | dict(output_gate_type="sigmoid"),
    "qwen4_moe": _QWEN4,
    "recurrent_gemma": dict(lru_width=64, attention_window_size=WINDOW, num_key_value_heads=1),
    "step3p5": _ALTERNATING | dict(share_expert_dim=32),
}  # fmt: skip


def _numbers_of(kinds, kind):
    return [number for number, each in enumerate(kinds, 1) if each == kind]


def _kimi_linear_keys(settings):
    kinds = settings["layer_types"]
    linear = dict(
        num_heads=settings["linear_num_heads"], head_dim=settings["linear_head_dim"],
        short_conv_kernel_size=settings["linear_conv_kernel_dim"], kda_layers=_numbers_of(kinds, "linear_attention"),
        full_attn_layers=_numbers_of(kinds, "full_attention"),
    )  # fmt: skip
    return dict(rope_theta=1e4, mla_use_nope=True, first_k_dense_replace=1, linear_attn_config=linear)


def _mimo_keys(settings):
    rope = settings["rope_parameters"]
    return dict(
        hybrid_layer_pattern=[int(kind == "sliding_attention") for kind in settings["layer_types"]],
        moe_layer_freq=[int(kind == "sparse") for kind in settings["mlp_layer_types"]],
        sliding_window_size=settings["sliding_window"], layernorm_epsilon=settings["rms_norm_eps"],
        swa_rope_theta=rope["sliding_attention"]["rope_theta"], swa_num_attention_heads=settings["num_attention_heads"],
        partial_rotary_factor=rope["full_attention"]["partial_rotary_factor"], swa_head_dim=settings["head_dim"],
        swa_num_key_value_heads=2 * settings["num_key_value_heads"], swa_v_head_dim=settings["v_head_dim"],
        add_swa_attention_sink_bias=True, add_full_attention_sink_bias=False, n_shared_experts=None,
        topk_method="noaux_tc", scoring_func="sigmoid",
    )  # fmt: skip


# Keys that the makers' files have and mlx-lm needs, from those that transformers writes in their place.
MAKERS_KEYS = {
    "apertus": lambda _: dict(mlp_bias=False, post_norm=False, qk_norm=True),
    "bailing_hybrid": lambda _: dict(
        architectures=["BailingMoeV3ForCausalLM"], head_dim=32, moe_shared_expert_intermediate_size=32
    ),
    "dbrx": lambda settings: dict(
        attn_config=settings["attn_config"] | dict(rope_theta=settings["rope_parameters"]["rope_theta"])
    ),
    "exaone_moe": lambda settings: dict(is_moe_layer=[kind == "sparse" for kind in settings["mlp_layer_types"]]),
    "gpt2": lambda _: dict(n_ctx=CONTEXT),
    "gpt_neox": lambda settings: dict(
        rotary_emb_base=settings["rope_parameters"]["rope_theta"],
        rotary_pct=settings["rope_parameters"]["partial_rotary_factor"],
    ),
    "kimi_linear": _kimi_linear_keys,
    "lfm2": lambda _: dict(block_dim=64),
    "longcat_flash": lambda _: dict(
        attention_method="MLA", zero_expert_type="identity", mla_scale_q_lora=True, mla_scale_kv_lora=True
    ),
    "mamba2": lambda settings: dict(intermediate_size=settings["expand"] * settings["hidden_size"]),
    "mimo_v2_flash": _mimo_keys,
    "solar_open": lambda _: dict(intermediate_size=96, first_k_dense_replace=0, partial_rotary_factor=1.0),
}


# From transformers' names for tensors to the makers'
MAKERS_NAMES = {
    "bailing_hybrid": [(r"(\.[02]\.attention)\.dense", r"\1.o_proj")],
    "gemma3n": [(r"^model\.", "model.language_model.")],
    "gpt2": [(r"^transformer\.", "")],
    "kimi_k25": [(r"model\.blocks\.", "model.layers."), (r"^model\.", "")],
    "kimi_linear": [(r"layers\.0\.block_sparse_moe", "layers.0.mlp")],
    "olmo_hybrid": [
        ("attention_layer_norm", "input_layernorm"),
        ("feedforward_layer_norm", "post_attention_layernorm"),
    ],
    "muse_glimmer": [(r"^model\.vision_", "vision_")],
}


def shared_families():
    return sorted(family for family in CONFIG_MAPPING if _is_ours(family) and family not in LEFT_OUT)


def _is_ours(family):
    try:
        model_classes({"model_type": family})
    except CheckpointError as error:
        return "mlx-vlm" in str(error)
    return True


def own_fields(config_class):
    inherited = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    return [field for field in dataclasses.fields(config_class) if field.name not in inherited]


def tiny_config(family):
    whole = CONFIG_MAPPING["gemma3n_text" if family == "gemma3n" else family]  # its towers need another library
    if "text_config" not in whole.sub_configs:
        return whole(**_text_settings(whole, family))
    default = whole()
    parts = {}
    for name in whole.sub_configs:
        part = getattr(default, name)
        if name == "text_config":
            parts[name] = _text_settings(type(part), family) | {"model_type": part.model_type}
        elif part is not None:
            parts[name] = _sizes_for(type(part), TOWER_SIZES) | {"model_type": part.model_type}
    return whole(**parts, **_sizes_for(whole, TOWER_SIZES))


def _text_settings(config_class, family):
    settings = _sizes_for(config_class, SIZES) | copy.deepcopy(OWN.get(family, {}))
    return {name: value for name, value in settings.items() if value is not None}


def _sizes_for(config_class, sizes):
    return {field.name: sizes[field.name] for field in own_fields(config_class) if field.name in sizes}
