"""Qwen3.8-Flash-Next, DeepSeek V4 and GLM-5.3-Flash: the families with several residual streams.

Their models come from mlx-vlm, and have many parameters that no other family has.
"""

import re
from collections.abc import Mapping

import mlx.core as mx

from mlxmoe.formats.config import Config
from mlxmoe.formats.gguf import families
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.settings import Tensors, rotated_size
from mlxmoe.formats.gguf.weights import Weight

SHARD_WEIGHTS = 1 << 29  # of the n-gram table; MLX counts an array's elements in 32 bits
MAX_ITERATIONS = 1000  # published models have 20
_NGRAM_TABLE = "per_layer_token_embd"

_MIXERS = {"norm": "hc_norm", "down": "input_mix_weight_down", "up": "input_mix_weight_up"}
QWEN4_NAMES = {
    **{f"output_hc_{name}": f"hyper_connection_mixer.{path}" for name, path in _MIXERS.items()},
    **{
        f"hc_{site}_{name}": f"{block}_hyper_connection.{path}"
        for site, block in (("attn", "attn"), ("ffn", "mlp"))
        for name, path in (_MIXERS | {"inject": "block_inject_weight"}).items()
    },
    **{f"indexer.{name}_norm": f"self_attn.indexer.{name}_layernorm" for name in "qk"},
    "indexer.qk_proj": "self_attn.indexer.index_qk_proj",
    **{f"ple_{name}": f"ple.{name}_proj" for name in ("key", "value")},
    **{f"ple_{name}": f"ple.{name}" for name in ("norm_key", "norm_query", "norm_conv", "conv1d")},
}
QWEN4_OFFSET_NORMS = re.compile(r"(?<!linear_attn\.)norm(_key|_query|_conv)?\.weight$")

_STREAMS = {f"hc_{site}_{name}": f"{site}_hc.{name}" for site in ("attn", "ffn") for name in ("fn", "base", "scale")}
_COMPRESSOR = {"kv": "wkv", "gate": "wgate", "ape": "ape", "norm": "norm"}
DEEPSEEK4_NAMES = {
    **_STREAMS,
    **{f"output_hc_{name}": f"hc_head.{name}" for name in ("fn", "base", "scale")},
    **{f"attn_compressor_{name}": f"attn.compressor.{path}" for name, path in _COMPRESSOR.items()},
    **{f"indexer_compressor_{name}": f"attn.indexer.compressor.{path}" for name, path in _COMPRESSOR.items()},
    "attn_norm": "attn_norm",
    "attn_q_a": "attn.wq_a",
    "attn_q_a_norm": "attn.q_norm",
    "attn_q_b": "attn.wq_b",
    "attn_kv": "attn.wkv",
    "attn_kv_a_norm": "attn.kv_norm",
    "attn_output_a": "attn.wo_a",
    "attn_output_b": "attn.wo_b",
    "attn_sinks": "attn.attn_sink",
    "ffn_gate_tid2eid": "ffn.gate.tid2eid",
}
GLM5_NAMES = {
    **_STREAMS,
    **{f"indexer_compressor_{name}": f"self_attn.indexer.index_kpool_compress_{name}" for name in ("gate", "ape")},
    "attn_qkv": "self_attn.qkv_proj",
    "attn_qkv_a": "self_attn.qkv_a_proj",
    "ssm_conv1d_qkv": "self_attn.qkv_conv.conv",
    "ssm_fbg_a": "self_attn.fbg_a_proj",
    "ssm_f_b": "self_attn.f_b_proj",
    "ssm_g_b": "self_attn.g_b_proj",
    "ssm_a": "self_attn.A_log",
    "ssm_dt": "self_attn.dt_bias",
    "ssm_norm": "self_attn.o_norm",
    "ffn_gate_up": "mlp.gate_up_proj",
    "ffn_gate_up_shexp": "mlp.shared_experts.gate_up_proj",
}


def qwen4(file: Metadata, tensors: Tensors, config: Config) -> Config:
    settings = families.qwen3_5(file, tensors, config)
    sections = file.items("rope.dimension_sections", int)[:3]
    return settings | _ngram_embedding(file, tensors) | {
        "rope_parameters": settings["rope_parameters"] | {"mrope_section": sections},
        "hc_count": file.count("hyper_connection.count"),
        "hc_lowrank": file.count("hyper_connection.low_rank"),
        "indexer_n_heads": file.count("attention.indexer.head_count"),
        "indexer_head_dim": file.count("attention.indexer.key_length"),
        "indexer_budget": file.count("attention.indexer.top_k"),
        "indexer_compress_ratio": file.largest("attention.compress_ratios"),
        "output_gate_type": "sigmoid",  # a file does not say; this is the published model's, and llama.cpp's
    }  # fmt: skip


def _ngram_embedding(file: Metadata, tensors: Tensors) -> Config:
    if not (layers := file.items("ple.layers", int, [])):
        return {}
    sizes, heads = file.items("ple.head_vocab_sizes", int), file.count("ple.heads_per_ngram")
    rows, width = tensors.size(_NGRAM_TABLE), tensors.size(_NGRAM_TABLE, -1)
    if len(layers) > 1:
        raise file.unsupported("ple.layers")
    if not 0 < len(sizes) == (file.count("ple.ngram_size") - 1) * heads or min(sizes) < 1 or sum(sizes) > rows:
        raise file.unusable("ple.head_vocab_sizes")
    return {
        "ple_layer_ids": [layers[0] + 1],
        "ple_embed_dim": len(sizes) * width,
        "ple_conv_kernel_size": file.count("ple.conv_kernel"),
        "ngram_size": file.count("ple.ngram_size"),
        "heads_per_ngram": heads,
        "ngram_vocab_size_base": sizes[0],  # the first prime from the base on, so it gives the same sizes
        "make_ngram_vocab_size_divisible_by": rows,
        "split_ngram_parts": -(-rows * width // SHARD_WEIGHTS),
        "eos_token_id": file.get("ple.eos_token_id", int),
    }


def ngram_parameters(file: Metadata, config: Config, weights: dict[str, Weight]) -> Mapping[str, Weight | mx.array]:
    """The table is one tensor, which is taken from `weights`, and the constants of its hash are metadata."""
    if "ple_layer_ids" not in config:
        return {}
    table, count = weights.pop(f"{_NGRAM_TABLE}.weight"), config["split_ngram_parts"]
    size, longer = divmod(table.shape[0], count)
    starts = [shard * size + min(shard, longer) for shard in range(count + 1)]
    found: dict[str, Weight | mx.array] = {
        f"ngram_embedding.shards.{shard}.weight": table.rows([slice(starts[shard], starts[shard + 1])])
        for shard in range(count)
    }
    keys = {"layer_multipliers": "layer_multipliers", "ngram_heads_offsets": "head_offsets"}
    for name, key in (keys | {"ngram_heads_vocab_sizes": "head_vocab_sizes"}).items():
        if not all(0 <= value < 2**63 for value in file.items(f"ple.{key}", int)):
            raise file.unusable(f"ple.{key}")
        found[name] = mx.array(file.items(f"ple.{key}", int), mx.int64)
    start = f"language_model.model.layers.{config['ple_layer_ids'][0] - 1}.ple.ple_embedding."
    return {start + name: value for name, value in found.items()}


def _streams(file: Metadata) -> Config:
    limits = file.items("swiglu_clamp_exp", float)
    if file.count("hyper_connection.sinkhorn_iterations") > MAX_ITERATIONS:
        raise file.unusable("hyper_connection.sinkhorn_iterations")
    if not limits or len(set(limits + file.items("swiglu_clamp_shexp", float, limits))) != 1:
        raise file.unsupported("swiglu_clamp_exp")
    return {
        "hc_mult": file.count("hyper_connection.count"),
        "hc_sinkhorn_iters": file.count("hyper_connection.sinkhorn_iterations"),
        "hc_eps": file.number("hyper_connection.epsilon"),
        "swiglu_limit": limits[0],
    }


def deepseek4(file: Metadata, tensors: Tensors, config: Config) -> Config:
    scoring = {1: "softmax", 2: "sigmoid", 4: "sqrtsoftplus"}.get(file.get("expert_gating_func", int, 4))
    if scoring is None:
        raise file.unsupported("expert_gating_func")
    return families.routing(file, tensors, config) | families.indexer(file) | _streams(file) | {
        "scoring_func": scoring,
        "q_lora_rank": file.count("attention.q_lora_rank"),
        "qk_rope_head_dim": rotated_size(file, config["head_dim"]),
        "sliding_window": file.count("attention.sliding_window"),
        "o_groups": file.count("attention.output_group_count"),
        "o_lora_rank": file.count("attention.output_lora_rank"),
        "compress_ratios": file.for_each_layer("attention.compress_ratios", tensors.layer_count),
        "compress_rope_theta": file.number("attention.compress_rope_freq_base"),
        "num_hash_layers": len(tensors.layers_with("ffn_gate_tid2eid")),
    }  # fmt: skip


def glm5_next(file: Metadata, tensors: Tensors, config: Config) -> Config:
    return families.deepseek32(file, tensors, config) | _streams(file) | {
        "layer_types": tensors.kinds("deepseek_sparse_attention", ssm_a="linear_attention"),
        "indexer_types": families.indexer_types(file, [True] * tensors.layer_count),
        "index_kpool": file.count("attention.indexer.kpool"),
        "index_kpool_always_select_tail": file.get("attention.indexer.kpool_select_tail", bool, True),
        "linear_num_heads": tensors.size("ssm_beta"),
        "linear_head_dim": file.count("kda.head_dim"),
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "linear_lower_bound": file.get("kda.gate_lower_bound", float, -5.0),
    }  # fmt: skip
