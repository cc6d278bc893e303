"""DeepSeek V4."""

import re
from typing import Any

import mlx.core as mx
from mlx_vlm.models.deepseek_v4.config import ModelConfig
from mlx_vlm.models.deepseek_v4.language import LanguageModel

from mlxmoe.architectures.vlm.caches import CacheList, PoolingCache
from mlxmoe.architectures.vlm.text_model import Arrays, TextModel, prefixed

OVERLAPPING_RATIO = 4  # the layers whose windows have this many tokens pool the window before as well

_VISION = re.compile(r"(model\.)?(vision|aligner|image_)|.*\.bias_vl$")
_AS_TRANSFORMERS_SAVES = {".attn.norm.": ".attn.kv_norm.", "hc_head.hc_": "hc_head."}


class ModelArgs:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        # With an index_block, mlx-vlm's indexer scores only the likeliest blocks of a long context.
        return ModelConfig.from_dict(_older_keys(config) | config | {"index_block": 0, "vision_n_layers": 0})


def _older_keys(config: dict[str, Any]) -> dict[str, Any]:
    """DeepSeek's keys, from those that transformers writes in their place."""
    older: dict[str, Any] = {}
    if "layer_types" in config:
        rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
        rates |= config.get("compress_rates") or {}
        older["compress_ratios"] = [rates.get(kind, 0) for kind in config["layer_types"]]
    if "mlp_layer_types" in config:
        older["num_hash_layers"] = config["mlp_layer_types"].count("hash_moe")
    if "compress" in (config.get("rope_parameters") or {}):
        older["rope_scaling"] = config["rope_parameters"]["compress"]
    return older


class Model(TextModel):
    def __init__(self, arguments: Any) -> None:
        super().__init__(LanguageModel(arguments))

    def make_cache(self) -> list[Any]:
        def corrected(cache: Any) -> Any:
            if isinstance(cache, CacheList):
                return CacheList(*map(corrected, cache.caches))
            overlaps = isinstance(cache, PoolingCache) and cache.ratio == OVERLAPPING_RATIO
            return OverlappingCache(cache.ratio) if overlaps else cache

        return list(map(corrected, super().make_cache()))

    def sanitize(self, weights: Arrays) -> Arrays:
        named = {}
        for name, array in self.text_weights(weights).items():
            for theirs, usual in _AS_TRANSFORMERS_SAVES.items():
                name = name.replace(theirs, usual)
            if not _VISION.match(name) and not self._is_bias_for_images(name):
                named[name] = array
        return prefixed(self.language_model.sanitize(named))

    def _is_bias_for_images(self, name: str) -> bool:
        """A layer that routes by token has a router's bias only in the models that see."""
        match = re.search(r"layers\.(\d+)\.\w+\.gate\.(e_score_correction_)?bias$", name)
        return bool(match and int(match[1]) < self.args.num_hash_layers)


class OverlappingCache(PoolingCache):
    """mlx-vlm pools the first window of each call as if none came before, which in decoding is every window.

    So the last whole window is handed out again before the new ones, and the entry that it then makes again is dropped.
    """

    def __init__(self, ratio: int) -> None:
        super().__init__(ratio)
        self.last_window: list[mx.array] = []  # its inputs and their gates

    def accumulate_windows(self, inputs: mx.array, gates: mx.array, offset: int) -> tuple[mx.array, mx.array, int]:
        *ready, start = super().accumulate_windows(inputs, gates, offset)
        if length := ready[0].shape[1]:
            earlier = self.last_window
            # Copies, as a slice would keep the whole chunk alive.
            self.last_window = [each[:, mx.arange(length - self.ratio, length)] for each in ready]
            if earlier:
                ready = [mx.concatenate(list(pair), axis=1) for pair in zip(earlier, ready, strict=True)]
                start -= self.ratio
        return ready[0], ready[1], start

    def update_and_fetch(self, entries: mx.array) -> mx.array:
        return super().update_and_fetch(entries if self.pooled is None else entries[:, 1:])

    @property
    def state(self) -> tuple[Any, ...]:
        return *super().state, *self.last_window
