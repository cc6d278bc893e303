"""The architectures that we open from GGUF. To add one, add a row to `ARCHITECTURES`."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import mlx.core as mx

from mlxmoe.formats.config import Config
from mlxmoe.formats.gguf import families, heads, hyper_connections
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.settings import Tensors
from mlxmoe.formats.gguf.weights import Weight


@dataclass(frozen=True)
class Architecture:
    model_type: str
    settings: Callable[[Metadata, Tensors, Config], Config] = lambda *_: {}  # given the common ones, any others
    reorder: Callable[[str, Weight, Config], Weight] = lambda _stem, weight, _config: weight
    names: Mapping[str, str] = field(default_factory=dict)  # those that names.py lacks
    split: Callable[[str, Weight, Config], Mapping[str, Weight]] = lambda stem, weight, _: {stem: weight}
    # Parameters that no tensor's name leads to, by their full paths. It takes what it uses from the weights.
    others: Callable[[Metadata, Config, dict[str, Weight]], Mapping[str, Weight | mx.array]] = lambda *_: {}
    offset_norms: re.Pattern[str] | None = None  # those to which the converter has added the 1 that the model adds
    rotates_all: bool = False  # its model cannot leave part of a head unrotated
    is_wrapped: bool = False  # its model takes the settings as a text_config
    interleaves_gate_up: bool = False  # where they are fused, their rows alternate
    # For scales and activations on the mlx back end. float16 is finer, but many models' activations overflow it.
    half_type: str = "bfloat16"


_plain = partial(Architecture, rotates_all=True, half_type="float16")  # one of Llama's near relations
_GEMMA4_NAMES = {
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    **{f"ffn_{name}_exps": f"experts.switch_glu.{name}_proj" for name in ("gate", "up", "down")},
}
_GRANITE_NAMES = {"ffn_gate_up_shexp": "shared_mlp.input_linear", "ffn_down_shexp": "shared_mlp.output_linear"}

ARCHITECTURES = {
    "deepseek2": Architecture("deepseek_v3", families.deepseek2),
    "deepseek32": Architecture("deepseek_v32", families.deepseek32),
    "deepseek4": Architecture("deepseek_v4", hyper_connections.deepseek4, names=hyper_connections.DEEPSEEK4_NAMES),
    "gemma4": Architecture("gemma4_text", families.gemma4, names=_GEMMA4_NAMES),
    "glm4": Architecture("glm4", families.glm4),
    "glm4moe": Architecture("glm4_moe", families.glm4_moe),
    "glm5-next": Architecture("glm5_next", hyper_connections.glm5_next, names=hyper_connections.GLM5_NAMES),
    "glm-dsa": Architecture("glm_moe_dsa", families.glm_dsa),
    "gpt-oss": Architecture("gpt_oss", families.gpt_oss, rotates_all=True),
    "granite": _plain("granite", families.granite, heads.uninterleave_rope),
    "granitemoe": _plain("granitemoe", families.granite, heads.uninterleave_rope),
    "granitehybrid": Architecture(
        "granitemoehybrid", families.granite_hybrid, heads.uninterleave_rope, _GRANITE_NAMES, rotates_all=True
    ),
    "laguna": Architecture("laguna", families.laguna),
    "lfm2": Architecture("lfm2", families.lfm2, rotates_all=True),
    "lfm2moe": Architecture("lfm2_moe", families.lfm2_moe, rotates_all=True),
    "llama": _plain("llama", families.llama, heads.uninterleave_rope),
    "minimax-m2": Architecture("minimax", families.minimax_m2),
    "minimax-m3": Architecture("minimax_m3_vl", families.minimax_m3, is_wrapped=True),
    "mistral3": Architecture("ministral3", families.mistral3, heads.uninterleave_rope, rotates_all=True),
    "mistral4": Architecture("mistral4", families.mistral4),
    # Its Q and K are reordered alike and never rotated, so the order does not matter.
    "nemotron_h": Architecture("nemotron_h", families.nemotron_h),
    "nemotron_h_moe": Architecture("nemotron_h", families.nemotron_h),
    "olmoe": _plain("olmoe"),
    "qwen2": _plain("qwen2"),
    "qwen2moe": _plain("qwen2_moe"),
    "qwen3": _plain("qwen3"),
    "qwen3moe": _plain("qwen3_moe", families.qwen3_moe),
    # Given only text, the vision models rotate as the others do.
    "qwen3vl": Architecture("qwen3", rotates_all=True),
    "qwen3vlmoe": Architecture("qwen3_moe", families.qwen3_moe, rotates_all=True),
    # Qwen3.5's model is Qwen3-Next's with the projections apart, as the file has them, each in its own encoding.
    "qwen3next": Architecture("qwen3_5_moe", families.qwen3_5, split=heads.split_by_key_head),
    "qwen35": Architecture("qwen3_5", families.qwen3_5, heads.group_value_heads),
    "qwen35moe": Architecture("qwen3_5_moe", families.qwen3_5, heads.group_value_heads),
    "qwen4exp": Architecture(
        "qwen4_exp",
        hyper_connections.qwen4,
        heads.group_value_heads,
        hyper_connections.QWEN4_NAMES,
        others=hyper_connections.ngram_parameters,
        offset_norms=hyper_connections.QWEN4_OFFSET_NORMS,
    ),
}
# Ollama's names, and the one under which GLM-5.3-Flash was first published
ARCHITECTURES |= {
    "glm4moelite": ARCHITECTURES["deepseek2"],
    "glm5next": ARCHITECTURES["glm5-next"],
    "gptoss": replace(ARCHITECTURES["gpt-oss"], interleaves_gate_up=True),
    "nemotron_h_omni": ARCHITECTURES["nemotron_h_moe"],
}
