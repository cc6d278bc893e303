"""Gives one of mlx-vlm's language models the interface of mlx-lm's, which is all that the rest of mlxmoe knows."""

from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.models import switch_layers
from mlx_vlm.models import switch_layers as vlm_switch_layers

from mlxmoe.architectures.tree import put
from mlxmoe.architectures.vlm.caches import adapted

Arrays = dict[str, mx.array]

PREFIX = "language_model."
_NOT_TEXT = ("vision_tower.", "model.visual.", "model.language_model.visual.", "mtp.", "model.mtp.")


class TextModel(nn.Module):
    """Its parameters have the names that they have in mlx-vlm. There is no vision tower."""

    def __init__(self, language_model: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.language_model = language_model
        self.args, self.model_type = language_model.args, language_model.model_type
        for path, module in language_model.named_modules():
            if isinstance(module, vlm_switch_layers.SwitchGLU):
                put(language_model, path, _mlx_lm_experts(module))

    def __call__(self, inputs: mx.array, cache: list[Any] | None = None) -> mx.array:
        # mlx-vlm's own call remembers positions from one call to the next, whichever sequence they were of.
        body = self.language_model.model
        hidden = body(inputs, cache=self.make_cache() if cache is None else cache)
        head = self.language_model.get("lm_head", body.embed_tokens.as_linear)
        logits: mx.array = head(hidden)
        return logits

    @property
    def layers(self) -> list[nn.Module]:
        return list(self.language_model.model.layers)

    @property
    def cast_predicate(self) -> Callable[[str], bool]:
        predicate: Callable[[str], bool] = self.language_model.cast_predicate
        return predicate

    @property
    def quant_predicate(self) -> Any:
        return self.language_model.quant_predicate

    def make_cache(self) -> list[Any]:
        return [adapted(cache) for cache in self.language_model.make_cache()]

    def text_weights(self, weights: Arrays) -> Arrays:
        """The language model's weights, under names that begin with `model.` or `lm_head.` if they were wrapped."""
        kept = {
            name.removeprefix(PREFIX).replace("model.language_model.", "model.", 1): array
            for name, array in weights.items()
            if not name.removeprefix(PREFIX).startswith(_NOT_TEXT)
        }
        if "lm_head" not in self.language_model:
            kept.pop("lm_head.weight", None)
        return kept


def prefixed(weights: Arrays) -> Arrays:
    return {PREFIX + name: array for name, array in weights.items()}


def text_settings(config: dict[str, Any], sparse_attention: str) -> dict[str, Any]:
    """A copy of the language model's config, in which attention with an indexer has mlx-vlm's name for it."""
    settings = dict(config.get("text_config") or config)
    if kinds := settings.get("layer_types"):
        settings["layer_types"] = [sparse_attention if kind == "indexed_attention" else kind for kind in kinds]
    return settings


def _mlx_lm_experts(theirs: Any) -> nn.Module:
    experts, width, inputs = theirs.up_proj.weight.shape
    is_usual = type(theirs.activation) is vlm_switch_layers.SwiGLU
    activation = switch_layers.SwiGLU() if is_usual else theirs.activation
    return switch_layers.SwitchGLU(inputs, width, experts, activation, bias="bias" in theirs.up_proj)
