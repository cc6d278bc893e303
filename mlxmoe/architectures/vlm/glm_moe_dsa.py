"""GLM-5.2, in which some layers attend to the tokens that an earlier layer's indexer chose."""

from collections.abc import Callable
from typing import Any

from mlx_vlm.models.glm_moe_dsa.config import ModelConfig
from mlx_vlm.models.glm_moe_dsa.language import LanguageModel

from mlxmoe.architectures.vlm.text_model import Arrays, TextModel, prefixed

ModelArgs = ModelConfig


class Model(TextModel):
    def __init__(self, arguments: Any) -> None:
        super().__init__(LanguageModel(arguments))

    @property
    def cast_predicate(self) -> Callable[[str], bool]:
        """mlx-vlm's own raises a TypeError."""
        return lambda name: "e_score_correction_bias" not in name

    def sanitize(self, weights: Arrays) -> Arrays:
        return prefixed(self.language_model.sanitize(self.text_weights(weights)))
