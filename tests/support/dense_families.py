"""A tiny config for every family of mlx-lm that `families.py` lacks. None has experts."""

from mlx.utils import tree_flatten

from tests.support import families, tiny
from tests.support.families import COMMON, DELTA, DENSE, LAYERS, MAIN, MLA, OTHERS, SLIDING, VOCABULARY, config_of

GPT = dict(n_embd=64, n_head=4, n_layer=LAYERS, n_positions=2048, layer_norm_epsilon=1e-5, num_key_value_heads=None)
MAMBA = dict(state_size=32, conv_kernel=4, use_bias=False, use_conv_bias=True, time_step_rank=8)
MINICPM = dict(dim_model_base=32, scale_depth=1.4, scale_emb=2)
GEMMA3 = dict(sliding_window=8, sliding_window_pattern=2, query_pre_attn_scalar=16)
PER_LAYER = dict(hidden_size_per_layer_input=32, vocab_size_per_layer_input=VOCABULARY, num_kv_shared_layers=0)
LFM2 = dict(
    norm_eps=1e-5, conv_bias=False, conv_L_cache=3, block_dim=64, block_ff_dim=128, block_multiple_of=32,
    block_ffn_dim_multiplier=1.0, block_auto_adjust_ff_dim=False, full_attn_idxs=[1],
)  # fmt: skip
MINISTRAL = dict(rope_parameters=dict(rope_theta=5000.0, llama_4_scaling_beta=0.1, original_max_position_embeddings=16))


def _nested(model_type, **more):
    return {"text_config": COMMON | {"model_type": model_type} | more, "vocab_size": VOCABULARY}


MORE_DENSE = {
    **{name: {} for name in (
        "cohere", "gemma", "gemma2", "glm", "internlm2", "internlm3", "iquestloopcoder", "mimo", "muse_glimmer",
        "nanbeige", "nanochat", "olmo2", "phi", "phi3", "qwen2_vl", "qwen3_vl", "seed_oss", "smollm3", "starcoder2",
        "talkie", "telechat3",
    )},
    "afm7": dict(hidden_dim=64, num_layers=3, num_kv_reuse_layers=1, num_heads=4, num_kv_heads=2),
    "apertus": dict(mlp_bias=False, post_norm=False, qk_norm=True),
    "baichuan_m1": dict(sliding_window=8, sliding_window_layers=[0], conv_window=2),
    "cohere2": dict(sliding_window=8, sliding_window_pattern=2),
    "ernie4_5": dict(use_bias=False),
    "exaone": dict(num_layers=LAYERS, layer_norm_epsilon=1e-5),
    "exaone4": dict(sliding_window=8, sliding_window_pattern="LG"),
    "falcon_h1": dict(mamba_d_ssm=64, mamba_n_heads=4, mamba_d_head=16, mamba_d_state=32),
    "gear": dict(num_hidden_layers=3, layer_types=["conv_mixer", *SLIDING["layer_types"]], sliding_window=8),
    "gemma3": _nested("gemma3_text", **GEMMA3),
    "gemma3_text": GEMMA3,
    "gemma3n": _nested(
        "gemma3n_text", **SLIDING, **PER_LAYER, rope_local_base_freq=1000.0, final_logit_softcapping=30.0,
        activation_sparsity_pattern=[0.5, 0.0], altup_num_inputs=2, altup_coef_clip=120.0, altup_correct_scale=True,
        altup_active_idx=0, laurel_rank=32,
    ),
    "gemma4": _nested("gemma4_text", **SLIDING, **PER_LAYER, global_head_dim=16),
    "glm4": dict(partial_rotary_factor=0.5),
    "gpt2": GPT | dict(n_ctx=2048),
    "gpt_bigcode": GPT | dict(n_inner=128),
    "gpt_neox": dict(
        layer_norm_eps=1e-5, rotary_emb_base=5000, rotary_pct=0.5, num_key_value_heads=4, attention_bias=True
    ),
    "gptj": GPT | dict(rotary_dim=8),
    "helium": dict(mlp_bias=False),
    "hunyuan_v1_dense": dict(rope_scaling=dict(alpha=1000.0, factor=1.0, type="dynamic")),
    "lfm2": LFM2,
    "lfm2-vl": _nested("lfm2", **LFM2),
    "lille-130m": GPT | dict(block_size=2048, layer_norm_eps=1e-5, n_kv_heads=2),
    "llama4_text": dict(intermediate_size_mlp=128, no_rope_layers=[1, 0], use_qk_norm=True),
    "mamba": MAMBA,
    "mamba2": MAMBA | dict(num_heads=8, layer_norm_epsilon=1e-5, n_groups=1, time_step_limit=[0.0, 100.0]),
    "minicpm": MINICPM,
    "minicpm3": MINICPM | MLA | dict(
        qk_nope_head_dim=16, rope_scaling=dict(original_max_position_embeddings=2048, long_factor=[1.0] * 8,
        short_factor=[1.0] * 8, type="longrope"),
    ),
    "ministral3": MINISTRAL,
    "mistral3": _nested("ministral3", **MINISTRAL),
    "nemotron": dict(hidden_act="relu2", norm_eps=1e-5),
    "nemotron-nas": dict(block_configs=[dict(attention=dict(n_heads_in_group=2), ffn=dict(ffn_mult=1.0))] * LAYERS),
    "olmo3": SLIDING,
    "olmo_hybrid": DELTA | dict(linear_allow_neg_eigval=True, layer_types=["linear_attention", "full_attention"]),
    "openelm": dict(
        num_transformer_layers=LAYERS, model_dim=64, ffn_dim_divisor=32, num_query_heads=[4, 4], num_kv_heads=[2, 2],
        ffn_multipliers=[1.0, 2.0],
    ),
    "phi3small": dict(
        dense_attention_every_n_layers=1, ff_intermediate_size=128, gegelu_limit=20.0, layer_norm_epsilon=1e-5,
        vocab_size=100352,  # it writes to the logits of its unused tokens, whether or not they are there
    ),
    "pixtral": _nested("llama"),
    "plamo": dict(n_shared_head=2),
    "plamo2": dict(hidden_size_per_head=16, mamba_num_heads=4, mamba_d_state=32),
    "plamo3": dict(sliding_window=8, sliding_window_pattern=2),
    "qwen": dict(kv_channels=16, num_key_value_heads=4),
    "qwen3_5": _nested("qwen3_5_text", **DELTA, num_experts=0, rope_parameters=families.QWEN3_5_ROPE),
    "recurrent_gemma": dict(
        conv1d_width=4, logits_soft_cap=30.0, attention_window_size=8, block_types=["recurrent", "attention"]
    ),
    "rwkv7": dict(norm_eps=1e-5, head_dim=32) | {f"{name}_low_rank_dim": 32 for name in ("a", "v", "gate", "decay")},
    "spark2_5": SLIDING | dict(rope_parameters={kind: dict(rope_theta=5000.0) for kind in SLIDING["layer_types"]}),
    "stablelm": dict(use_qkv_bias=True, partial_rotary_factor=0.5, layer_norm_eps=1e-5),
    "youtu_llm": MLA,
}  # fmt: skip

CANNOT_RUN = {
    "bitnet": "it has only Metal kernels",
    "muse_spark": "it has only Metal kernels",
    "olmo": "it needs the package ai2-olmo",
    "prism_hadamard_qwen35": "it needs a pack of rotated weights",
}
WITH_EXPERTS = [name for name in (*MAIN, *OTHERS) if name not in CANNOT_RUN]
EVERY_FAMILY = [*WITH_EXPERTS, *DENSE, "opt", *MORE_DENSE]

# These make the sparse attention choose among the keys of a short text.
_BLOCKS = dict(
    use_sparse_attention=True, sparse_index_dim=16, sparse_num_index_heads=2, sparse_topk_blocks=3, sparse_block_size=4,
    sparse_init_block=0, sparse_local_block=1, sparse_attention_freq=[0, 1],
)  # fmt: skip
CHANGES = {
    "minimax_m3_vl": {"text_config": OTHERS["minimax_m3_vl"]["text_config"] | {"sparse_attention_config": _BLOCKS}},
}


def write_family(folder, family, settings=None, **options):
    """A tiny model of any family."""
    if family in MORE_DENSE:
        own = MORE_DENSE[family]
        config = ({} if "text_config" in own else COMMON) | own | {"model_type": family}
    else:
        config = config_of(family, **CHANGES.get(family, {}))
    model = tiny.random_model(config, **options)
    if settings:
        tiny.quantize(model, config, settings)
    return tiny.save(folder, config, dict(tree_flatten(model.parameters())))
