"""A tiny config for every MoE family of mlx-lm. Each family ignores the keys that it does not know."""

LAYERS, EXPERTS, VOCABULARY = 2, 8, 320

COMMON = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=128, moe_intermediate_size=64, num_hidden_layers=LAYERS,
    num_attention_heads=4, num_key_value_heads=2, head_dim=16, max_position_embeddings=2048, rope_theta=5000.0,
    rms_norm_eps=1e-5, attention_bias=False, tie_word_embeddings=False, rope_scaling=None,
    num_experts=EXPERTS, num_local_experts=EXPERTS, n_routed_experts=EXPERTS, num_experts_per_tok=2,
    n_shared_experts=1, num_shared_experts=1, shared_expert_intermediate_size=64, norm_topk_prob=True,
    n_group=1, topk_group=1, routed_scaling_factor=1.5, first_k_dense_replace=0,
    decoder_sparse_step=1, mlp_only_layers=[],
)  # fmt: skip

MLA = dict(
    kv_lora_rank=64, q_lora_rank=64, qk_rope_head_dim=16, qk_nope_head_dim=64, v_head_dim=32, num_key_value_heads=4,
    topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1,
)  # fmt: skip
SPARSE_MLA = MLA | dict(index_head_dim=32, index_n_heads=2, index_topk=8)
GRANITE = dict(logits_scaling=2.0, attention_multiplier=0.2, embedding_multiplier=3.0, residual_multiplier=0.5)
DELTA = dict(
    linear_num_value_heads=4, linear_num_key_heads=2, linear_key_head_dim=32, linear_value_head_dim=32,
    linear_conv_kernel_dim=4, partial_rotary_factor=0.5, full_attention_interval=2,
)  # fmt: skip
QWEN3_5_ROPE = dict(rope_type="default", rope_theta=100000, partial_rotary_factor=0.25)
SLIDING = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=8)
LONGCAT = MLA | dict(
    attention_method="MLA", zero_expert_type="identity", ffn_hidden_size=64, expert_ffn_hidden_size=64, moe_topk=2,
    zero_expert_num=2, num_layers=LAYERS, mla_scale_q_lora=True, mla_scale_kv_lora=True,
)  # fmt: skip
KDA = dict(
    linear_attn_config=dict(num_heads=2, head_dim=32, kda_layers=[1], full_attn_layers=[2], short_conv_kernel_size=4)
)


def nested(model_type, **more):
    return {"text_config": COMMON | {"model_type": model_type} | more}


# The families that are tested in every layout, encoding, placement and back end.
MAIN = {
    "olmoe": dict(norm_topk_prob=False),
    "mixtral": {},
    "granitemoe": GRANITE | dict(tie_word_embeddings=True),
    "qwen2_moe": dict(norm_topk_prob=False),
    "qwen3_moe": {},
    "qwen3_next": DELTA,
    "qwen3_5_moe": nested("qwen3_5_moe_text", **DELTA, rope_parameters=QWEN3_5_ROPE),
    "deepseek_v3": MLA | dict(n_group=2),
    "glm4_moe": dict(use_qk_norm=True, partial_rotary_factor=0.5),
    "gpt_oss": SLIDING | dict(attention_bias=True),
    "nemotron_h": dict(
        num_hidden_layers=4, hybrid_override_pattern="ME*E", mamba_num_heads=4, mamba_head_dim=16, ssm_state_size=32,
        mamba_proj_bias=False, conv_kernel=4, n_groups=2, mlp_bias=False, layer_norm_epsilon=1e-5, use_bias=False,
        use_conv_bias=True, moe_shared_expert_intermediate_size=64,
    ),
}  # fmt: skip

OTHERS = {
    "Klear": {},
    "afmoe": SLIDING | dict(num_dense_layers=0),
    "bailing_hybrid": MLA | dict(layer_group_size=2, group_norm_size=2),
    "bailing_moe": {},
    "bailing_moe_linear": dict(layer_group_size=2, group_norm_size=2),
    "bailing_moe_v3": MLA | dict(layer_group_size=2, head_dim=32),
    "dbrx": dict(
        d_model=64, n_layers=LAYERS, n_heads=4, attn_config=dict(kv_n_heads=2, clip_qkv=8, rope_theta=5000),
        ffn_config=dict(ffn_hidden_size=64, moe_num_experts=EXPERTS, moe_top_k=2),
    ),
    "deepseek": {},
    "deepseek_v2": MLA | dict(
        topk_method="greedy", rope_scaling=dict(type="yarn", factor=2, original_max_position_embeddings=1024)
    ),
    "deepseek_v32": SPARSE_MLA,
    "deepseek_v41": dict(
        head_dim=48, q_lora_rank=32, qk_rope_head_dim=16, o_groups=2, o_lora_rank=32, sliding_window=8,
        compress_ratios=[0, 0],
    ),
    "dots1": {},
    "ernie4_5_moe": dict(use_bias=False, moe_num_experts=EXPERTS, moe_k=2),
    "exaone_moe": SLIDING | dict(is_moe_layer=[True, True]),
    "gemma4_text": SLIDING | dict(
        enable_moe_block=True, top_k_experts=2, num_kv_shared_layers=0, hidden_size_per_layer_input=0,
        global_head_dim=16,
    ),
    "glm4_moe_lite": MLA,
    "glm_moe_dsa": SPARSE_MLA | dict(rope_parameters=dict(rope_theta=5000.0, rope_type="default")),
    "granitemoehybrid": GRANITE | dict(
        layer_types=["mamba", "attention"], shared_intermediate_size=64, mamba_n_heads=8, mamba_d_head=16,
        mamba_proj_bias=False, mamba_d_state=32, mamba_d_conv=4, mamba_n_groups=1, mamba_conv_bias=True,
    ),
    "hunyuan": dict(
        moe_topk=2, num_shared_expert=1, use_mixed_mlp_moe=True, use_qk_norm=True, use_cla=False, cla_share_factor=1,
        rope_scaling=dict(alpha=1000.0, factor=1.0, type="dynamic"),
    ),
    "jamba": dict(
        attn_layer_offset=1, attn_layer_period=2, expert_layer_offset=0, expert_layer_period=1, mamba_d_conv=4,
        mamba_d_state=16, mamba_expand=2,
    ),
    "kimi_k25": nested("deepseek_v3", **MLA),
    "kimi_k3": nested("kimi_linear", **MLA, **KDA, num_experts_per_token=2),
    "kimi_linear": MLA | KDA | dict(model_max_length=2048, num_experts_per_token=2),
    "kimi_vl": nested("deepseek_v3", **MLA),
    "laguna": SLIDING,
    "lfm2_moe": dict(
        use_expert_bias=True, num_dense_layers=0, norm_eps=1e-5, conv_bias=False, conv_L_cache=3, full_attn_idxs=[1]
    ),
    "llama4": nested(
        "llama4_text", num_hidden_layers=4, attention_chunk_size=8, interleave_moe_layer_step=2,
        intermediate_size_mlp=64, num_experts_per_tok=1, use_qk_norm=True,
    ),
    "longcat_flash": LONGCAT,
    "longcat_flash_ngram": LONGCAT | dict(ngram_vocab_size_ratio=2, emb_neighbor_num=3, emb_split_num=2),
    "mellum": SLIDING | dict(rope_parameters={kind: dict(rope_theta=5000.0) for kind in SLIDING["layer_types"]}),
    "mimo_v2_flash": dict(
        hybrid_layer_pattern=[0, 1], moe_layer_freq=[1, 1], add_swa_attention_sink_bias=True, sliding_window_size=8,
        add_full_attention_sink_bias=False, topk_method="noaux_tc", scoring_func="sigmoid", layernorm_epsilon=1e-5,
        swa_rope_theta=1000.0, swa_num_attention_heads=4, swa_num_key_value_heads=2, swa_head_dim=16, swa_v_head_dim=16,
        v_head_dim=16, partial_rotary_factor=0.5,
    ),
    "minimax": dict(shared_intermediate_size=64, rotary_dim=8),
    "minimax_m3_vl": nested("minimax_m3", rotary_dim=8, dense_intermediate_size=64, shared_intermediate_size=64),
    "mistral4": MLA | dict(
        rope_parameters=dict(rope_theta=5000.0, llama_4_scaling_beta=0.1, original_max_position_embeddings=16)
    ),
    "muse_spark": nested(
        "muse_spark", **SLIDING, post_norm_eps=1e-5, rope_parameters=dict(rope_theta=5000.0), moe_hidden_size=32,
        layer_rope_theta=[5000.0, 0], final_logit_softcapping=20.0, output_multiplier=0.5, num_shared_experts=0,
    ),
    "phimoe": dict(
        original_max_position_embeddings=1024, attention_bias=True,
        # The same for both lengths, as mlx-lm has only the long ones
        rope_scaling=dict(short_factor=[2.0] * 8, long_factor=[2.0] * 8, short_mscale=1.2, long_mscale=1.2),
    ),
    "phixtral": dict(num_vocab=VOCABULARY, model_dim=64, num_heads=4, num_layers=LAYERS, rotary_dim=8, rope_theta=1e4),
    "qwen3_vl_moe": nested("qwen3_moe"),
    "solar_open": dict(partial_rotary_factor=1.0),
    "step3p5": SLIDING | dict(num_attention_groups=2, moe_num_experts=EXPERTS, moe_top_k=2, share_expert_dim=64),
}  # fmt: skip

DENSE = {"llama": {}, "qwen2": {}, "qwen3": {}, "granite": GRANITE | dict(mlp_bias=False)}
OPT = dict(
    model_type="opt", vocab_size=VOCABULARY, hidden_size=64, ffn_dim=256, num_hidden_layers=LAYERS,
    num_attention_heads=4, max_position_embeddings=2048,
)  # fmt: skip


def config_of(family, **changes):
    if family == "opt":  # which mlx-lm lacks
        return OPT | changes
    own = (MAIN | OTHERS | DENSE)[family]
    return ({} if "text_config" in own else COMMON) | own | {"model_type": family} | changes
