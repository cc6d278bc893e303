"""DeepSeek V4."""

import functools
import re
from typing import Any

import mlx.core as mx
from mlx_vlm.models.deepseek_v4.config import ModelConfig
from mlx_vlm.models.deepseek_v4.language import Compressor, DeepseekV4RoPE, LanguageModel

from mlxmoe.architectures.frequencies import Parameters, fixed_frequencies
from mlxmoe.architectures.rope import stated_scaling
from mlxmoe.architectures.vlm.caches import CacheList, PoolingCache
from mlxmoe.architectures.vlm.text_model import Arrays, TextModel, prefixed
from mlxmoe.patches import override

OVERLAPPING_RATIO = 4  # the layers whose windows have this many tokens pool the window before as well

_VISION = re.compile(r"(model\.)?(vision|aligner|image_)|.*\.bias_vl$")
_AS_TRANSFORMERS_SAVES = {".attn.norm.": ".attn.kv_norm.", "hc_head.hc_": "hc_head."}


class ModelArgs:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        # With an index_block, mlx-vlm's indexer scores only the likeliest blocks of a long context.
        ours = {"index_block": 0, "vision_n_layers": 0, "rope_scaling": None}
        arguments = ModelConfig.from_dict(_older_keys(config) | config | ours)
        arguments.rope_by_use = _rope_by_use(config, arguments)
        share = arguments.rope_by_use["main"].get("partial_rotary_factor") or config.get("partial_rotary_factor")
        if share:
            arguments.qk_rope_head_dim = int(arguments.head_dim * share)
        return arguments


def _rope_by_use(config: dict[str, Any], arguments: Any) -> dict[str, Parameters]:
    """Layers with compressed keys have a RoPE of their own. DeepSeek's YaRN is for those, and keeps their size."""
    main = {"rope_theta": arguments.rope_theta, "max_position_embeddings": arguments.max_position_embeddings}
    compress = main | {"rope_theta": arguments.compress_rope_theta}
    stated = config.get("rope_parameters") or {}
    if "compress" in stated:
        return {"main": main | stated.get("main", {}), "compress": compress | stated["compress"]}
    return {"main": main, "compress": {"attention_factor": 1.0} | stated_scaling(config) | compress}


def _older_keys(config: dict[str, Any]) -> dict[str, Any]:
    """DeepSeek's keys, from those that transformers writes in their place."""
    older: dict[str, Any] = {}
    if config.get("layer_types"):
        rates = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
        rates |= config.get("compress_rates") or {}
        older["compress_ratios"] = [rates.get(kind, 0) for kind in config["layer_types"]]
    if config.get("mlp_layer_types"):
        older["num_hash_layers"] = config["mlp_layer_types"].count("hash_moe")
    return older


def _set_frequencies(rope: Any, parameters: Parameters) -> None:
    chosen = fixed_frequencies(rope.dims, parameters)
    rope._freqs = mx.array(chosen.periods.astype("float32"))

    def rotate_and_scale(rope: Any, x: mx.array, offset: Any = 0, inverse: bool = False) -> Any:
        return DeepseekV4RoPE.__call__(rope, x.at[..., -rope.dims :].multiply(chosen.magnitude), offset, inverse)

    if chosen.magnitude != 1:
        override(rope, __call__=rotate_and_scale)


class Model(TextModel):
    def __init__(self, arguments: Any) -> None:
        super().__init__(LanguageModel(arguments))
        for layer, ratio in zip(self.layers, arguments.compress_ratios, strict=True):
            for module in layer.modules():
                if isinstance(module, DeepseekV4RoPE):
                    _set_frequencies(module, arguments.rope_by_use["compress" if ratio else "main"])

    def make_cache(self) -> list[Any]:
        def corrected(cache: Any) -> Any:
            if isinstance(cache, CacheList):
                return CacheList(*map(corrected, cache.caches))
            overlaps = isinstance(cache, PoolingCache) and cache.ratio == OVERLAPPING_RATIO
            return OverlappingCache(cache.ratio) if overlaps and library_forgets_last_window() else cache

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


@functools.cache
def library_forgets_last_window() -> bool:
    """Tried on a tiny layer, so that a release of mlx-vlm that mends it is not corrected a second time."""
    size = 2 * OVERLAPPING_RATIO
    layer = Compressor(ModelConfig(hidden_size=size, qk_rope_head_dim=2), OVERLAPPING_RATIO, size)
    layer.wkv.weight = layer.wgate.weight = mx.sin(mx.arange(2 * size * size)).reshape(-1, size)
    inputs = mx.eye(size)[None]  # two windows
    at_once = layer(inputs, PoolingCache(OVERLAPPING_RATIO), 0)
    cache = PoolingCache(OVERLAPPING_RATIO)
    layer(inputs[:, :OVERLAPPING_RATIO], cache, 0)
    in_turn = layer(inputs[:, OVERLAPPING_RATIO:], cache, OVERLAPPING_RATIO)
    return not mx.allclose(at_once, in_turn, atol=1e-3).item()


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
