"""Ollama's own converter spells some things differently from llama.cpp's. This respells them."""

import re
from typing import Any

from mlxmoe.formats.gguf.container import Container
from mlxmoe.formats.gguf.names import parts_of
from mlxmoe.text.own_templates import own_template

KEYS = {
    "rope.scaling.beta_fast": "rope.scaling.yarn_beta_fast",
    "rope.scaling.beta_slow": "rope.scaling.yarn_beta_slow",
    "rope.scaling.mscale_all_dim": "rope.scaling.yarn_log_multiplier",
    "rope.scaling_beta": "attention.temperature_scale",
    "rope.swa.dimension_count": "rope.dimension_count_swa",
    "rope.swa.freq_base": "rope.freq_base_swa",
}
STEMS = {
    "attn_out": "attn_output",
    "attn_g": "attn_gate",
    "ffn_latent_in": "ffn_latent_down",
    "ffn_latent_out": "ffn_latent_up",
    "ffn_gate_inp.per_expert_scale": "ffn_down_exps.scale",
}
# It chooses the pre-tokenizer by the architecture, so the one that its files name may be wrong, or "default".
PRE_TOKENIZERS = {"gptoss": "gpt-4o", "glm4moelite": "glm4"}
DEFAULT_PRE_TOKENIZERS = {
    "gpt-oss": "gpt-4o", "mistral3": "tekken", "lfm2": "lfm2", "lfm2moe": "lfm2", "qwen35": "qwen35",
    "qwen35moe": "qwen35", **dict.fromkeys(("qwen3", "qwen3moe", "qwen3vl", "qwen3vlmoe", "qwen3next"), "qwen2"),
}  # fmt: skip
# It keeps vision and audio towers, their projectors, and draft heads in the model's own file.
_OTHER_MODELS = re.compile(r"(v|a|mm|mtp|model\.vision_tower)\.")


def respelled(container: Container) -> Container:
    """Any other file comes back as it is."""
    tensors = {
        name.replace(stem := parts_of(name)[1], STEMS.get(stem, stem)): entry
        for name, entry in container.tensors.items()
        if not _OTHER_MODELS.match(name)
    }
    unreadable = {name: kind for name, kind in container.unreadable.items() if not _OTHER_MODELS.match(name)}
    return Container(container.files, _metadata(container.metadata), tensors, unreadable)


def _metadata(stated: dict[str, Any]) -> dict[str, Any]:
    name, pre = str(stated.get("general.architecture")), "tokenizer.ggml.pre"
    metadata = {f"{name}.{new}": stated[key] for old, new in KEYS.items() if (key := f"{name}.{old}") in stated}
    metadata |= stated
    if name in PRE_TOKENIZERS:
        metadata[pre] = PRE_TOKENIZERS[name]
    elif name in DEFAULT_PRE_TOKENIZERS and stated.get(pre, "default") == "default":
        metadata[pre] = DEFAULT_PRE_TOKENIZERS[name]
    if name == "gemma4" and stated.get("tokenizer.ggml.model") == "llama":
        metadata["tokenizer.ggml.model"] = "gemma4"
        # Ollama lays out Gemma 4's chats in its own code. Anyone else's file without a template is a base model.
        metadata["tokenizer.chat_template"] = stated.get("tokenizer.chat_template") or _gemma4_template(stated)
    if name in ("gptoss", "gpt-oss"):
        metadata.setdefault(f"{name}.rope.scaling.type", "yarn")
    return metadata


def _gemma4_template(stated: dict[str, Any]) -> str:
    is_small = bool(stated.get("gemma4.embedding_length_per_layer_input"))  # only E2B and E4B have these embeddings
    return ("{% set is_small_model = true %}\n" if is_small else "") + own_template("gemma4")
