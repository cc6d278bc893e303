"""Sliding windows, for the families whose classes attend to everything.

Their caches stay whole, and a mask hides what is outside the window. So prefixes and `kv_bits` work as without one.
"""

import inspect
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models.base import create_attention_mask

from mlxmoe.architectures.config_keys import Config
from mlxmoe.patches import override


def _every_layer(settings: Config, number: int) -> bool:
    return True


def _later_layers(settings: Config, number: int) -> bool:
    return bool(number >= settings.get("max_window_layers", 0))


def _even_layers(settings: Config, number: int) -> bool:
    return number % 2 == 0


def _early_even_layers(settings: Config, number: int) -> bool:
    return _even_layers(settings, number) and not _later_layers(settings, number)


def _layers_without_rope(settings: Config, number: int) -> bool:
    if settings.get("no_rope_layers"):
        return not settings["no_rope_layers"][number]
    return bool((number + 1) % settings.get("no_rope_layer_interval", 4) == 0)


def _layers_not_listed_as_full(settings: Config, number: int) -> bool:
    return number not in (settings.get("full_attention_idx") or ())


# By model_type: which layers slide, if there are no `layer_types` to say so.
_SLIDING_LAYERS: dict[str, Callable[[Config, int], bool]] = {
    **dict.fromkeys(("ministral3", "mistral", "mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2"), _every_layer),
    **dict.fromkeys(("dots1", "qwen2", "qwen3"), _later_layers),
    **dict.fromkeys(("qwen2_vl", "qwen2_vl_text", "qwen2_5_vl", "qwen2_5_vl_text"), _later_layers),
    "gemma2": _even_layers,
    "plamo2": _layers_not_listed_as_full,
    "qwen2_moe": _early_even_layers,
    "smollm3": _layers_without_rope,
}


def can_apply_window(settings: Config) -> bool:
    return settings["model_type"] in _SLIDING_LAYERS


def stated_window(settings: Config) -> int | None:
    """None if it is switched off, or no shorter than the context."""
    window = settings.get("sliding_window")
    if settings["model_type"] == "plamo2":  # which does not count the token itself
        window = settings.get("attention_window_size", 2048) + 1
    is_on = settings.get("use_sliding_window", not settings["model_type"].startswith(("qwen", "smollm3")))
    if not window or not is_on or window >= (settings.get("max_position_embeddings") or math.inf):
        return None
    return int(window)


def apply_windows(model: nn.Module, settings: Config) -> None:
    window = stated_window(settings)
    if window is None or not can_apply_window(settings):
        return
    kinds = settings.get("layer_types")
    rule = _SLIDING_LAYERS[settings["model_type"]]
    for number, layer in enumerate(model.layers):
        slides = kinds[number] == "sliding_attention" if kinds else rule(settings, number)
        if slides and not getattr(layer, "is_mamba", False):
            _mask_to_window(layer, window)


def _mask_to_window(layer: nn.Module, window: int) -> None:
    original = type(layer).__call__
    names = list(inspect.signature(original).parameters)[2:]  # after the layer and its input

    def call(layer: nn.Module, x: mx.array, *positional: Any, **named: Any) -> Any:
        named |= zip(names, positional, strict=False)
        # Gemma 2 applies its mask by hand, and so needs an array even for a short prompt.
        needs_array = isinstance(named.get("mask"), mx.array)
        named["mask"] = create_attention_mask(x, named.get("cache"), window, return_array=needs_array)
        return original(layer, x, **named)

    override(layer, __call__=call)
