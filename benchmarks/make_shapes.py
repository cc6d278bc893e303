"""Random GGUF models with the layer sizes of current MoEs, but few layers and experts, to time beside llama.cpp.

usage: python -m benchmarks.make_shapes FOLDER [NAME...]      with torch, LLAMA_CPP, and llama-quantize on PATH

Each is Q4_K_M, but gpt-oss has MXFP4 experts. A token's work in a layer is the real model's, and the kinds of layer
are in about the real proportion. The vocabulary is tiny, so the head costs nothing. The sizes were written from memory.
"""

# ruff: noqa: C408

import copy
import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import transformers

from benchmarks import random_blocks
from tests.support import llama_cpp, published_files
from tests.support.published import FAMILIES

SHAPES = {
    "qwen3.5": dict(  # 35B-A3B: gated delta rule, gated attention, a shared expert
        hidden_size=2048, num_hidden_layers=8, layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 2,
        full_attention_interval=4, head_dim=256, num_attention_heads=16, linear_num_key_heads=16,
        linear_num_value_heads=32, linear_key_head_dim=128, linear_value_head_dim=128, moe_intermediate_size=512,
        shared_expert_intermediate_size=512, num_experts=24, num_experts_per_tok=8, mtp_num_hidden_layers=0,
        rope_parameters=dict(
            rope_type="default", rope_theta=1e7, partial_rotary_factor=0.25, mrope_interleaved=True,
            mrope_section=[11, 11, 10],
        ),
    ),
    "gpt-oss": dict(  # 20b: sliding windows, sinks, biases
        hidden_size=2880, intermediate_size=2880, num_hidden_layers=4, num_attention_heads=64, num_key_value_heads=8,
        layer_types=["sliding_attention", "full_attention"] * 2, sliding_window=128, num_local_experts=6,
        num_experts_per_tok=4,
    ),
    "gemma4": dict(  # 26B-A4B: sliding windows, a dense MLP beside the experts
        hidden_size=2816, intermediate_size=2112, moe_intermediate_size=704, num_hidden_layers=6,
        num_attention_heads=16, layer_types=["sliding_attention"] * 5 + ["full_attention"], sliding_window=1024,
        num_key_value_heads=8, head_dim=256, global_head_dim=512, num_global_key_value_heads=2, num_experts=16,
        top_k_experts=8,
    ),
    "glm4.7-flash": dict(  # latent attention, sigmoid routing
        hidden_size=2048, intermediate_size=10240, moe_intermediate_size=1536, num_hidden_layers=5,
        num_attention_heads=20, num_key_value_heads=20, q_lora_rank=768, kv_lora_rank=512, qk_nope_head_dim=192,
        qk_rope_head_dim=64, v_head_dim=256, n_routed_experts=8, num_experts_per_tok=4, num_nextn_predict_layers=0,
    ),
    "nemotron3-nano": dict(  # 30B-A3B: Mamba 2, and experts without a gate
        hidden_size=2688, num_hidden_layers=7, hybrid_override_pattern="MEM*EME", head_dim=128, num_attention_heads=32,
        mamba_num_heads=64, mamba_head_dim=64, n_groups=8, ssm_state_size=128, moe_intermediate_size=1856,
        intermediate_size=1856, moe_shared_expert_intermediate_size=3712, n_routed_experts=10, num_experts_per_tok=6,
    ),
    "granite4": dict(  # H Tiny: Mamba 2, with experts in every layer
        hidden_size=1536, num_hidden_layers=10, layer_types=["mamba"] * 5 + ["attention"] + ["mamba"] * 4,
        num_attention_heads=12, num_key_value_heads=4, mamba_n_heads=48, mamba_d_head=64, mamba_d_state=128,
        intermediate_size=512, shared_intermediate_size=1024, num_local_experts=12, num_experts_per_tok=6,
    ),
    "lfm2": dict(  # 8B-A1B: short convolutions
        hidden_size=2048, num_hidden_layers=4, layer_types=["conv", "conv", "full_attention", "conv"],
        num_attention_heads=32, num_key_value_heads=8, moe_intermediate_size=1792, intermediate_size=7168,
        num_experts=8, num_experts_per_tok=4,
    ),
}  # fmt: skip


def write_folder(name: str, folder: Path) -> None:
    """Only the small tensors matter, as the matrices will be replaced."""
    config = copy.deepcopy(FAMILIES[name].config)
    config.get("text_config", config).update(SHAPES[name])
    (folder / "config.json").write_text(json.dumps(config))
    kind = transformers.AutoModelForImageTextToText if "vision_config" in config else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        model = kind.from_config(transformers.AutoConfig.from_pretrained(folder), dtype=torch.bfloat16)
    torch.manual_seed(0)
    for key, tensor in model.to_empty(device="cpu").state_dict().items():
        if tensor.numel() > 1 << 20:
            tensor.zero_()
        else:
            tensor.normal_(mean=float(tensor.ndim == 1 and "bias" not in key), std=0.02)
    model.tie_weights()
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    published_files._write_tokenizer(folder)


def main() -> None:
    root = Path(sys.argv[1])
    with llama_cpp.tiny_converter(root / "converter.log") as convert:
        for name in sys.argv[2:] or SHAPES:
            with TemporaryDirectory(dir=root) as work:
                write_folder(name, Path(work))
                flags = ["--no-mtp"] if name == "qwen3.5" else []
                floats = convert(Path(work), Path(work) / "floats.gguf", FAMILIES[name].pre_tokenizer, *flags)
                random_blocks.write(floats, root / f"{name}.gguf", "MXFP4_MOE" if name == "gpt-oss" else "Q4_K_M")


if __name__ == "__main__":
    main()
