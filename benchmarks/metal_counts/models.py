"""Writes models that have real ones' layers, experts and vocabulary. They are narrow, and every weight is the same."""

from pathlib import Path
from typing import Any, NamedTuple

import gguf
import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxmoe.architectures.skeleton import model_classes
from tests.support import gguf_files, tiny

WIDTH = 64
NARROW = {
    "hidden_size": WIDTH, "intermediate_size": WIDTH, "moe_intermediate_size": WIDTH, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": WIDTH, "max_position_embeddings": 32768, "rms_norm_eps": 1e-6,
}  # fmt: skip


class Family(NamedTuple):
    layers: int
    period: int  # layers, after which their kinds repeat
    experts: int
    per_token: int
    vocabulary: int


FAMILIES = {
    "hybrid": Family(40, 4, 256, 8, 248_320),  # Qwen3.5-35B-A3B
    "plain": Family(48, 1, 128, 8, 151_936),  # Qwen3-30B-A3B
    "gpt-oss": Family(24, 2, 32, 4, 201_088),  # gpt-oss-20b
    "gemma4": Family(30, 6, 128, 8, 262_144),  # Gemma 4 26B-A4B
    "hybrid-gguf": Family(40, 4, 256, 8, 248_320),
}


def write_model(folder: Path, name: str, family: Family) -> Path:
    """Returns the path to load. MLX's models have 4-bit weights and compute in bfloat16."""
    if name.endswith("gguf"):
        return _write_gguf(folder, family)
    config = _config(name, family)
    model_class, arguments = model_classes(config)
    model = model_class(arguments.from_dict(config))
    model.set_dtype(mx.bfloat16)
    affine = {"group_size": 64, "bits": 4}
    tiny.quantize(model, config, lambda path: (name == "gpt-oss" and tiny.mxfp4_experts(path)) or affine)
    weights = {path: mx.ones(array.shape, array.dtype) for path, array in tree_flatten(model.parameters())}
    return tiny.save(folder, config, weights)


def _config(name: str, family: Family) -> dict[str, Any]:
    common = NARROW | {
        "num_hidden_layers": family.layers, "vocab_size": family.vocabulary, "num_experts": family.experts,
        "num_experts_per_tok": family.per_token,
    }  # fmt: skip
    kinds = ["full_attention" if _is_full(layer, family) else "sliding_attention" for layer in range(family.layers)]
    if name == "hybrid":
        text = common | {
            "model_type": "qwen3_5_moe_text", "full_attention_interval": family.period, "norm_topk_prob": True,
            "shared_expert_intermediate_size": WIDTH, "linear_num_value_heads": 4, "linear_num_key_heads": 2,
            "linear_key_head_dim": WIDTH, "linear_value_head_dim": WIDTH, "linear_conv_kernel_dim": 4,
        }  # fmt: skip
        return {"model_type": "qwen3_5_moe", "text_config": text}
    if name == "plain":
        return common | {
            "model_type": "qwen3_moe", "norm_topk_prob": True, "decoder_sparse_step": 1, "mlp_only_layers": [],
            "rope_theta": 1e6, "tie_word_embeddings": False,
        }  # fmt: skip
    if name == "gpt-oss":
        yarn = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
        return common | {
            "model_type": "gpt_oss", "num_local_experts": family.experts, "layer_types": kinds, "sliding_window": 128,
            "attention_bias": True, "rope_theta": 150_000, "rope_scaling": yarn, "max_position_embeddings": 131_072,
        }  # fmt: skip
    return common | {
        "model_type": "gemma4_text", "layer_types": kinds, "sliding_window": 1024, "enable_moe_block": True,
        "top_k_experts": family.per_token, "num_kv_shared_layers": 0, "hidden_size_per_layer_input": 0,
        "global_head_dim": 2 * WIDTH, "num_global_key_value_heads": 1, "attention_k_eq_v": True,
        "final_logit_softcapping": 30.0, "use_double_wide_mlp": False,
    }  # fmt: skip


def _is_full(layer: int, family: Family) -> bool:
    """True for a layer that attends to the whole context."""
    return (layer + 1) % family.period == 0


def _write_gguf(folder: Path, family: Family) -> Path:
    """The hybrid model as llama.cpp writes it, in Q4_0: a row of this width cannot hold a block of Q4_K."""
    matrices = {"token_embd": (family.vocabulary, WIDTH), "output": (family.vocabulary, WIDTH)}
    floats = {"output_norm.weight": (WIDTH,)}
    for layer in range(family.layers):
        own_matrices, own_floats = _gguf_layer(family, _is_full(layer, family))
        matrices |= {f"blk.{layer}.{name}": shape for name, shape in own_matrices.items()}
        floats |= {f"blk.{layer}.{name}": shape for name, shape in own_floats.items()}
    kind = gguf.GGMLQuantizationType
    tensors = {name: (np.full(shape, -1, np.float32), kind.F32) for name, shape in floats.items()}
    for name, shape in matrices.items():
        tensors[f"{name}.weight"] = np.zeros(gguf.quant_shape_to_byte_shape(shape, kind.Q4_0), np.uint8), kind.Q4_0

    settings = {
        "block_count": family.layers, "context_length": 32768, "embedding_length": WIDTH, "attention.head_count": 4,
        "attention.head_count_kv": 2, "attention.key_length": WIDTH, "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": WIDTH // 4, "expert_count": family.experts, "expert_used_count": family.per_token,
        "ssm.group_count": 2, "ssm.time_step_rank": 4, "ssm.state_size": WIDTH, "ssm.inner_size": 4 * WIDTH,
        "ssm.conv_kernel": 4,
    }  # fmt: skip
    borrowed, _ = gguf_files.tiny_gguf(folder / "tokenizer")
    metadata = {"general.architecture": "qwen35moe"}
    metadata |= {f"qwen35moe.{key}": value for key, value in settings.items()}
    metadata |= {key: value for key, value in borrowed.items() if key.startswith("tokenizer.")}
    return gguf_files.write_gguf(folder / "model.gguf", metadata, tensors)


def _gguf_layer(family: Family, attends: bool) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """The shapes of a layer's quantized matrices, and of its tensors of floats."""
    matrices = {}
    for projection in ("gate", "up", "down"):
        matrices[f"ffn_{projection}_exps"] = family.experts, WIDTH, WIDTH
        matrices[f"ffn_{projection}_shexp"] = WIDTH, WIDTH
    floats = {
        "attn_norm.weight": (WIDTH,), "post_attention_norm.weight": (WIDTH,),
        "ffn_gate_inp.weight": (family.experts, WIDTH), "ffn_gate_inp_shexp.weight": (WIDTH,),
    }  # fmt: skip
    if attends:
        matrices |= {
            "attn_q": (8 * WIDTH, WIDTH), "attn_k": (2 * WIDTH, WIDTH), "attn_v": (2 * WIDTH, WIDTH),
            "attn_output": (WIDTH, 4 * WIDTH),
        }  # fmt: skip
        floats |= {"attn_q_norm.weight": (WIDTH,), "attn_k_norm.weight": (WIDTH,)}
    else:
        matrices |= {
            "attn_qkv": (8 * WIDTH, WIDTH), "attn_gate": (4 * WIDTH, WIDTH), "ssm_alpha": (4, WIDTH),
            "ssm_beta": (4, WIDTH), "ssm_out": (WIDTH, 4 * WIDTH),
        }  # fmt: skip
        floats |= {"ssm_conv1d.weight": (8 * WIDTH, 4), "ssm_a": (4,), "ssm_dt.bias": (4,), "ssm_norm.weight": (WIDTH,)}
    return matrices, floats
