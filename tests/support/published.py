"""The MoE families that people run, as tiny configs that are spelled as their makers spell them.

Each has the keys of the config.json that `LAID_OUT_AS` names, without those for training, generating and pictures.
The sizes differ from one another, so that a matrix that is turned or cut wrongly cannot fit by chance.
"""

from dataclasses import dataclass

from mlxmoe.architectures import vlm

VOCABULARY, WIDTH, EXPERT_WIDTH, EXPERTS = 352, 192, 128, 10


def without(settings, *keys):
    return {key: value for key, value in settings.items() if key not in keys}


BASE = dict(
    vocab_size=VOCABULARY, hidden_size=WIDTH, intermediate_size=EXPERT_WIDTH, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=131072, rms_norm_eps=1e-6,
    attention_bias=False, hidden_act="silu", tie_word_embeddings=False, bos_token_id=1, eos_token_id=2, pad_token_id=0,
    num_experts_per_tok=3,
)  # fmt: skip
QWEN = BASE | dict(head_dim=32, moe_intermediate_size=EXPERT_WIDTH, num_experts=EXPERTS, mlp_only_layers=[])
QWEN3 = QWEN | dict(decoder_sparse_step=1, norm_topk_prob=True, rope_theta=1e6, rope_scaling=None)
DELTA = dict(
    num_hidden_layers=3, head_dim=64, full_attention_interval=3, linear_conv_kernel_dim=4, linear_key_head_dim=32,
    linear_value_head_dim=32, linear_num_key_heads=2, linear_num_value_heads=6, shared_expert_intermediate_size=64,
)  # fmt: skip
QWEN35 = without(QWEN, "intermediate_size", "tie_word_embeddings") | DELTA | dict(
    layer_types=["linear_attention"] * 2 + ["full_attention"], attn_output_gate=True, mtp_num_hidden_layers=1,
    mtp_use_dedicated_embeddings=False, mamba_ssm_dtype="float32",
    rope_parameters=dict(
        rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_interleaved=True, mrope_section=[3, 3, 2]
    ),
)  # fmt: skip
QWEN4 = without(QWEN35, "mlp_only_layers", "attn_output_gate") | dict(
    hc_count=4, hc_lowrank=32, indexer_n_heads=2, indexer_kv_heads=1, indexer_head_dim=64, indexer_budget=64,
    indexer_compress_ratio=4, tie_word_embeddings=False,
)  # fmt: skip
QWEN38 = QWEN4 | dict(
    output_gate_type="sigmoid", partial_rotary_factor=0.25, ple_layer_ids=[2], ple_embed_dim=128,
    ple_conv_kernel_size=4, ngram_size=3, heads_per_ngram=2, ngram_vocab_size_base=500, split_ngram_parts=4,
    make_ngram_vocab_size_divisible_by=128,
    mtp=dict(hybrid=True, layer_types=["full_attention"], num_hidden_layers=1, rope_theta=1e7),
)  # fmt: skip
ROUTED = BASE | dict(
    moe_intermediate_size=EXPERT_WIDTH, intermediate_size=256, n_routed_experts=EXPERTS, n_shared_experts=1, n_group=1,
    topk_group=1, first_k_dense_replace=1, norm_topk_prob=True, routed_scaling_factor=2.5, num_hidden_layers=3,
)  # fmt: skip
MLA = ROUTED | dict(
    num_key_value_heads=4, kv_lora_rank=64, q_lora_rank=128, qk_rope_head_dim=16, qk_nope_head_dim=64, v_head_dim=32,
    topk_method="noaux_tc", scoring_func="sigmoid", moe_layer_freq=1, num_nextn_predict_layers=1,
)  # fmt: skip
YARN = dict(type="yarn", factor=32, original_max_position_embeddings=4096, beta_fast=32, beta_slow=1)
DEEPSEEK = MLA | dict(n_group=2, rope_theta=10000, rope_scaling=YARN | dict(mscale=1.0, mscale_all_dim=1.0))
INDEXER = dict(index_head_dim=32, index_n_heads=16, index_topk=16)
GLM5 = MLA | INDEXER | dict(
    rms_norm_eps=1e-5, rope_interleave=True, indexer_rope_interleave=True, head_dim=16, qk_head_dim=80,
    rope_parameters=dict(rope_type="default", rope_theta=1e6),
)  # fmt: skip
SLIDING = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=8)
NEMOTRON = without(ROUTED, "rms_norm_eps", "hidden_act", "first_k_dense_replace") | dict(
    num_hidden_layers=4, hybrid_override_pattern="ME*E", head_dim=32, mamba_num_heads=12, mamba_head_dim=32, n_groups=2,
    ssm_state_size=32, conv_kernel=4, chunk_size=16, expand=2, mamba_proj_bias=False, mlp_bias=False, use_bias=False,
    use_conv_bias=True, layer_norm_epsilon=1e-5, norm_eps=1e-5, mlp_hidden_act="relu2", time_step_min=0.001,
    time_step_max=0.1, time_step_floor=0.0001, moe_shared_expert_intermediate_size=64, rope_theta=10000,
    mamba_hidden_act="silu", mamba_ssm_cache_dtype="float32", partial_rotary_factor=1.0, residual_in_fp32=False,
    sliding_window=None, use_mamba_kernels=True,
)  # fmt: skip
VISION = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
QWEN_VISION = dict(
    depth=1, hidden_size=32, intermediate_size=32, num_heads=2, out_hidden_size=WIDTH, num_position_embeddings=16
)


@dataclass(frozen=True)
class Family:
    title: str
    config: dict
    pre_tokenizer: str  # llama.cpp's name for it
    gguf_architecture: str | None
    releases: tuple[str, ...] = ()  # the quantized forms in which it is published; see releases.py


def plain(model_type, architecture, settings, **more):
    return settings | more | dict(model_type=model_type, architectures=[architecture + "ForCausalLM"])


def with_vision(model_type, architecture, text_type, text, vision, **more):
    return dict(
        model_type=model_type, architectures=[architecture + "ForConditionalGeneration"], tie_word_embeddings=False,
        text_config=text | dict(model_type=text_type), vision_config=vision,
    ) | more  # fmt: skip


FAMILIES = {
    "qwen3": Family(
        "Qwen3",
        plain("qwen3_moe", "Qwen3Moe", QWEN3, max_window_layers=2, sliding_window=None, use_sliding_window=False),
        "qwen2", "qwen3moe", ("fp8",),
    ),
    "qwen3-vl": Family(
        "Qwen3-VL",
        with_vision(
            "qwen3_vl_moe", "Qwen3VLMoe", "qwen3_vl_moe_text",
            without(QWEN3, "tie_word_embeddings")
            | dict(rope_scaling=dict(rope_type="default", mrope_interleaved=True, mrope_section=[6, 5, 5])),
            QWEN_VISION | dict(deepstack_visual_indexes=[0]),
        ),
        "qwen2", "qwen3vlmoe",
    ),
    "qwen3-next": Family(
        "Qwen3-Next",
        plain(
            "qwen3_next", "Qwen3Next", without(QWEN3, "attention_bias") | DELTA, partial_rotary_factor=0.25,
            use_sliding_window=False,
        ),
        "qwen2", "qwen3next", ("fp8",),
    ),
    "qwen3.5": Family(
        "Qwen3.5", with_vision("qwen3_5_moe", "Qwen3_5Moe", "qwen3_5_moe_text", QWEN35, QWEN_VISION),
        "qwen35", "qwen35moe", ("fp8", "nvfp4"),
    ),
    "qwen3.8-flash": Family(
        "Qwen3.8-Flash-Next", with_vision("qwen4_exp", "Qwen4Exp", "qwen4_exp_text", QWEN38, QWEN_VISION),
        "qwen35", "qwen4exp",
    ),
    "qwen4": Family(
        "Qwen4", with_vision("qwen4_moe", "Qwen4Moe", "qwen4_moe_text", QWEN4, QWEN_VISION), "qwen35", None
    ),
    "gpt-oss": Family(
        "gpt-oss",
        plain(
            "gpt_oss", "GptOss", BASE | SLIDING, head_dim=64, num_local_experts=EXPERTS, attention_bias=True,
            experts_per_token=3, initial_context_length=4096,
            rms_norm_eps=1e-5, swiglu_limit=7.0, rope_theta=150000, rope_scaling=dict(
                rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, beta_fast=32.0, beta_slow=1.0,
                truncate=False,
            ),
        ),
        "gpt-4o", "gpt-oss", ("mxfp4",),
    ),
    "gemma4": Family(
        "Gemma 4",
        with_vision(
            "gemma4", "Gemma4", "gemma4_text", without(BASE, "hidden_act", "num_experts_per_tok") | SLIDING | dict(
                head_dim=32, global_head_dim=64, num_global_key_value_heads=1, attention_k_eq_v=True,
                enable_moe_block=True, num_experts=EXPERTS, top_k_experts=3, moe_intermediate_size=EXPERT_WIDTH,
                hidden_size_per_layer_input=0, vocab_size_per_layer_input=VOCABULARY, num_kv_shared_layers=0,
                use_double_wide_mlp=False, final_logit_softcapping=30.0, tie_word_embeddings=True,
                use_bidirectional_attention="vision", hidden_activation="gelu_pytorch_tanh", rope_parameters=dict(
                    sliding_attention=dict(rope_type="default", rope_theta=1e4),
                    full_attention=dict(rope_type="proportional", rope_theta=1e6, partial_rotary_factor=0.25),
                ),
            ),
            VISION | dict(model_type="gemma4_vision", num_key_value_heads=2, head_dim=16, position_embedding_size=16),
            audio_config=None, tie_word_embeddings=True,
        ),
        "gemma4", "gemma4",
    ),
    "glm4.5": Family(
        "GLM-4.5",
        plain(
            "glm4_moe", "Glm4Moe", ROUTED, head_dim=32, attention_bias=True, use_qk_norm=True, rope_theta=1e6,
            partial_rotary_factor=0.5, rope_scaling=None, num_nextn_predict_layers=1,
        ),
        "glm4", "glm4moe", ("ct-fp8",),
    ),
    "glm4.7-flash": Family(
        "GLM-4.7-Flash",
        plain(
            "glm4_moe_lite", "Glm4MoeLite", without(MLA, "scoring_func", "moe_layer_freq"), rope_theta=1e6,
            rope_scaling=None, rms_norm_eps=1e-5, partial_rotary_factor=1.0,
        ),
        "glm4", "deepseek2",
    ),
    "glm5": Family("GLM-5", plain("glm_moe_dsa", "GlmMoeDsa", GLM5), "glm4", "glm-dsa", ("fp8",)),
    "glm5.2": Family(
        "GLM-5.2",
        plain(
            "glm_moe_dsa", "GlmMoeDsa", GLM5, indexer_types=["full", "full", "shared"], head_dim=64, index_topk_freq=2,
            index_skip_topk_offset=2, index_topk_pattern=None, index_share_for_mtp_iteration=True,
            mlp_layer_types=["dense", "sparse", "sparse"], moe_router_dtype="float32",
        ),
        "glm4", "glm-dsa",
    ),
    "glm5.3-flash": Family(
        "GLM-5.3-Flash",
        with_vision(
            "glm5_next", "Glm5Next", "glm5_next_text", without(MLA, "moe_layer_freq") | INDEXER | dict(
                num_hidden_layers=4, qk_rope_head_dim=0, head_dim=0, qk_head_dim=64, mla_use_nope=True, index_kpool=4,
                index_kpool_always_select_tail=True, index_kpool_compress=True, indexer_rope_interleave=True,
                indexer_types=["full"] * 4, mlp_layer_types=["dense"] + ["sparse"] * 3, num_nextn_predict_layers=0,
                layer_types=["linear_attention"] * 3 + ["deepseek_sparse_attention"], moe_router_dtype="float32",
                mhc=True, hc_mult=4, hc_sinkhorn_iters=20, hc_eps=1e-6, swiglu_limit=10.0, linear_attn_config=dict(
                    num_heads=2, head_dim=32, short_conv_kernel_size=4, gate_lower_bound=-5.0, kda_layers=[0, 1, 2],
                    full_attn_layers=[3],
                ),
            ),
            QWEN_VISION | dict(projection_intermediate_size=32),
        ),
        "glm4", "glm5-next",
    ),
    "deepseek-v3": Family(
        "DeepSeek V3", plain("deepseek_v3", "DeepseekV3", DEEPSEEK, num_nextn_predict_layers=0),
        "deepseek-v3", "deepseek2", ("fp8",),
    ),
    "deepseek-v3.2": Family(
        "DeepSeek V3.2", plain("deepseek_v32", "DeepseekV32", DEEPSEEK | INDEXER), "deepseek-v3", "deepseek32"
    ),
    "deepseek-v4": Family(
        "DeepSeek V4",
        plain(
            "deepseek_v4", "DeepseekV4", without(BASE, "intermediate_size") | INDEXER, num_hidden_layers=4,
            num_key_value_heads=1, head_dim=64, n_shared_experts=1, norm_topk_prob=True, routed_scaling_factor=1.5,
            scoring_func="sqrtsoftplus", topk_method="noaux_tc", swiglu_limit=10.0, hc_mult=4, hc_sinkhorn_iters=20,
            hc_eps=1e-6, rope_theta=10000, compress_rope_theta=160000, rope_scaling=YARN, num_nextn_predict_layers=0,
            moe_intermediate_size=EXPERT_WIDTH, n_routed_experts=EXPERTS, q_lora_rank=64, o_groups=2, o_lora_rank=32,
            qk_rope_head_dim=16, sliding_window=8, compress_ratios=[0, 0, 4, 128], num_hash_layers=1,
        ),
        "deepseek-v3", "deepseek4", ("fp8-fp4",),
    ),
    "kimi-k2.5": Family(
        "Kimi K2.5",
        with_vision(
            "kimi_k25", "KimiK25", "kimi_k2", DEEPSEEK | dict(n_group=1, num_nextn_predict_layers=0),
            VISION | dict(pos_emb_height=4, pos_emb_width=4), projection_hidden_size=32,
        ),
        "kimi-k2", "deepseek2", ("ct-int4",),
    ),
    "minimax-m2": Family(
        "MiniMax-M2",
        plain(
            "minimax_m2", "MiniMaxM2", without(BASE, "attention_bias"), head_dim=32, rotary_dim=16, rope_theta=5e6,
            num_local_experts=EXPERTS, shared_intermediate_size=0, use_qk_norm=True, qk_norm_type="per_layer",
            scoring_func="sigmoid", use_routing_bias=True, attn_type_list=[1, 1], use_mtp=True, num_mtp_modules=3,
            mtp_transformer_layers=1,
        ),
        "minimax-m2", "minimax-m2", ("fp8",),
    ),
    "minimax-m3": Family(
        "MiniMax-M3",
        with_vision(
            "minimax_m3_vl", "MiniMaxM3Sparse", "minimax_m3_vl_text", without(BASE, "attention_bias") | dict(
                hidden_act="swigluoai", swiglu_alpha=1.702, swiglu_limit=7.0, use_gemma_norm=True, use_qk_norm=True,
                qk_norm_type="per_head", attention_output_gate=False, use_routing_bias=True, num_mtp_modules=1,
                head_dim=32, rotary_dim=16, partial_rotary_factor=0.5, rope_theta=5e6, num_local_experts=EXPERTS,
                dense_intermediate_size=256, shared_intermediate_size=128, moe_layer_freq=[0, 1], n_shared_experts=1,
                routed_scaling_factor=2.0, scoring_func="sigmoid", sparse_attention_config=dict(
                    use_sparse_attention=True, sparse_index_dim=32, sparse_num_index_heads=2, sparse_topk_blocks=3,
                    sparse_block_size=4, sparse_init_block=0, sparse_local_block=1, sparse_attention_freq=[0, 1],
                    sparse_disable_index_value=[0, 1], sparse_score_type="max",
                ),
            ),
            VISION, projector_hidden_size=32,
        ),
        "minimax-m2", "minimax-m3",
    ),
    "nemotron3-nano": Family(
        "Nemotron 3 Nano", plain("nemotron_h", "NemotronH", NEMOTRON), "pixtral", "nemotron_h_moe", ("nvfp4",)
    ),
    "nemotron3-super": Family(
        "Nemotron 3 Super",
        plain(
            "nemotron_h", "NemotronH", NEMOTRON, moe_latent_size=64, moe_shared_expert_overlap=False,
            time_step_limit=[0.0, float("inf")],
        ),
        "pixtral", "nemotron_h_moe",
    ),
    "lfm2": Family(
        "LFM2",
        plain(
            "lfm2_moe", "Lfm2Moe", without(BASE, "rms_norm_eps", "attention_bias", "hidden_act"), num_hidden_layers=3,
            layer_types=["conv", "full_attention", "conv"], rope_parameters=dict(rope_type="default", rope_theta=5e6),
            moe_intermediate_size=EXPERT_WIDTH, intermediate_size=256, num_experts=EXPERTS, num_dense_layers=1,
            use_expert_bias=True, norm_eps=1e-5, norm_topk_prob=True, routed_scaling_factor=1.0, conv_bias=False,
            conv_L_cache=3, tie_word_embeddings=True,
        ),
        "lfm2", "lfm2moe",
    ),
    "granite4": Family(
        "Granite 4",
        plain(
            "granitemoehybrid", "GraniteMoeHybrid", BASE, layer_types=["mamba", "attention"], num_local_experts=EXPERTS,
            shared_intermediate_size=64, mamba_n_heads=12, mamba_d_head=32, mamba_d_state=32, mamba_d_conv=4,
            mamba_expand=2, mamba_n_groups=1, mamba_chunk_size=16, mamba_conv_bias=True, mamba_proj_bias=False,
            position_embedding_type="nope", rope_theta=10000, logits_scaling=6, attention_multiplier=0.1,
            embedding_multiplier=12, residual_multiplier=0.22, tie_word_embeddings=True, rms_norm_eps=1e-5,
            normalization_function="rmsnorm", rope_scaling=None,
        ),
        "dbrx", "granitehybrid",
    ),
    "mistral-small4": Family(
        "Mistral Small 4",
        with_vision(
            "mistral3", "Mistral3", "mistral4", ROUTED | dict(
                num_key_value_heads=4, kv_lora_rank=64, q_lora_rank=128, qk_rope_head_dim=64, qk_nope_head_dim=64,
                v_head_dim=64, head_dim=128, first_k_dense_replace=0, routed_scaling_factor=1.0, rope_interleave=True,
                mlp_bias=False, qk_head_dim=128, sliding_window=None, num_hidden_layers=2, rope_parameters=YARN | dict(
                    rope_type="yarn", rope_theta=1e4, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.1
                ),
            ),
            VISION | dict(model_type="pixtral", head_dim=16, image_size=28, patch_size=14),
        ),
        "tekken", "mistral4", ("fp8-static",),
    ),
    "laguna": Family(
        "Laguna",
        plain(
            "laguna", "Laguna", without(BASE, "hidden_act"), layer_types=["full_attention", "sliding_attention"],
            sliding_window=8, partial_rotary_factor=0.5, moe_apply_router_weight_on_input=False,
            head_dim=32, num_attention_heads_per_layer=[4, 8], mlp_layer_types=["dense", "sparse"], num_experts=EXPERTS,
            gating=True, intermediate_size=256, moe_intermediate_size=EXPERT_WIDTH, shared_expert_intermediate_size=64,
            moe_routed_scaling_factor=2.5, rope_parameters=dict(
                sliding_attention=dict(rope_type="default", rope_theta=1e4, partial_rotary_factor=1.0),
                full_attention=dict(
                    rope_type="yarn", rope_theta=5e5, factor=32.0, original_max_position_embeddings=4096,
                    beta_fast=64.0, beta_slow=1.0, partial_rotary_factor=0.5, attention_factor=1.3465735902799727,
                ),
                original_max_position_embeddings=4096,
            ),
        ),
        "laguna", "laguna",
    ),
}  # fmt: skip

# No config of Qwen4 was found, so it has the keys of transformers' class.
LAID_OUT_AS = {
    "qwen3": "Qwen/Qwen3-30B-A3B",
    "qwen3-vl": "Qwen/Qwen3-VL-30B-A3B-Instruct",
    "qwen3-next": "Qwen/Qwen3-Next-80B-A3B-Instruct",
    "qwen3.5": "Qwen/Qwen3.5-35B-A3B",
    "qwen3.8-flash": "Qwen/Qwen3.8-Flash-Next",
    "gpt-oss": "openai/gpt-oss-20b",
    "gemma4": "google/gemma-4-26B-A4B",
    "glm4.5": "zai-org/GLM-4.5",
    "glm4.7-flash": "zai-org/GLM-4.7-Flash",
    "glm5": "zai-org/GLM-5",
    "glm5.2": "zai-org/GLM-5.2",
    "glm5.3-flash": "zai-org/GLM-5.3-Flash",
    "deepseek-v3": "deepseek-ai/DeepSeek-V3",
    "deepseek-v3.2": "deepseek-ai/DeepSeek-V3.2",
    "deepseek-v4": "deepseek-ai/DeepSeek-V4-Flash",
    "kimi-k2.5": "moonshotai/Kimi-K2.5",
    "minimax-m2": "MiniMaxAI/MiniMax-M2.7",
    "minimax-m3": "nvidia/MiniMax-M3-NVFP4",
    "nemotron3-nano": "nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16",
    "nemotron3-super": "nvidia/NVIDIA-Nemotron-3-Super-120B-A12B-FP8",
    "lfm2": "LiquidAI/LFM2.5-8B-A1B",
    "granite4": "ibm-granite/granite-4.0-h-tiny",
    "mistral-small4": "mistralai/Mistral-Small-4-119B-2603",
    "laguna": "poolside/Laguna-XS.2",
}

EVERY_FAMILY_RELEASES = ("fp8", "nvfp4", "ct-int4")  # each is tested in these, whether or not it is published so


def needs_vlm(family):
    return bool(vlm.module_name(FAMILIES[family].config))
