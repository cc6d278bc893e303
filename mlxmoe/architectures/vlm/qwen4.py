"""Qwen3.8-Flash-Next (`qwen4_exp`) and Qwen4 (`qwen4_moe`), which have the same layers."""

import re
from typing import Any

import mlx.core as mx
from mlx_vlm.models.qwen4_exp.config import TextConfig
from mlx_vlm.models.qwen4_exp.language import LanguageModel, QSAKVCache

from mlxmoe.architectures.frequencies import fixed_frequencies, rope_type
from mlxmoe.architectures.vlm.text_model import Arrays, TextModel, prefixed, text_settings
from mlxmoe.errors import CheckpointError


class ModelArgs:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        settings = text_settings(config, "qwen_sparse_attention")
        rope = {"mrope_section": [11, 11, 10], "partial_rotary_factor": 1.0} | settings["rope_parameters"]
        if settings.get("ple_storage"):
            raise CheckpointError(
                f"The architecture {config['model_type']!r} is not supported with its n-gram table in mlx-vlm's "
                "ple_storage. Use a copy that holds the table."
            )
        # These defaults are transformers', and not mlx-vlm's.
        settings["output_gate_type"] = settings.get("output_gate_type") or settings.get("hidden_act", "silu")
        settings.setdefault("split_ngram_parts", 512)
        settings.setdefault("indexer_head_dim", 256)
        unscaled = rope | {"type": "default", "rope_type": "default"}
        arguments = TextConfig.from_dict(settings | {"rope_parameters": unscaled})
        arguments.stated_rope = rope
        return arguments


class IndexedCache(QSAKVCache):  # type: ignore[misc]
    """Keys and values, with the indexer's key and position for each token, and at most as much again for its blocks."""

    @property
    def bytes_per_token(self) -> int:
        index = 2 * (self.index_keys.nbytes + self.index_position_ids.nbytes) // self.offset
        return int((self.keys.nbytes + self.values.nbytes) // self.keys.shape[2] + index)


def _scale(rope: Any, arguments: Any) -> None:
    parameters = arguments.stated_rope | {"max_position_embeddings": arguments.max_position_embeddings}
    if rope_type(parameters) == "default":
        return
    chosen = fixed_frequencies(rope.dim, parameters)
    rope._inv_freq = mx.array((1 / chosen.periods).astype("float32"))
    rope.attention_scaling = chosen.magnitude
    rope.fused_apply &= chosen.magnitude == 1  # its Metal kernel leaves the magnitude out


class Model(TextModel):
    def __init__(self, arguments: Any) -> None:
        super().__init__(LanguageModel(arguments))
        for layer in self.layers:
            if "self_attn" in layer:
                _scale(layer.self_attn.rotary_emb, arguments)

    def make_cache(self) -> list[Any]:
        return [IndexedCache() if type(cache) is QSAKVCache else cache for cache in super().make_cache()]

    def sanitize(self, weights: Arrays) -> Arrays:
        named = {}
        for name, array in self.text_weights(weights).items():
            is_channels_first = name.endswith("conv1d.weight") and array.shape[-1] != 1
            named[re.sub(r"\.shard_(\d+)\.", r".shards.\1.", name)] = (
                array.moveaxis(2, 1) if is_channels_first else array
            )
        return prefixed(named)
