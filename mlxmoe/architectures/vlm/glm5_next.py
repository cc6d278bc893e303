"""GLM-5.3-Flash."""

from typing import Any

from mlx_vlm.models.glm5_next.config import TextConfig
from mlx_vlm.models.glm5_next.language import LanguageModel

from mlxmoe.architectures.vlm.caches import CacheList
from mlxmoe.architectures.vlm.text_model import Arrays, TextModel, prefixed, text_settings


class ModelArgs:
    @staticmethod
    def from_dict(config: dict[str, Any]) -> Any:
        return TextConfig.from_dict(text_settings(config, "deepseek_sparse_attention"))


class Model(TextModel):
    def __init__(self, arguments: Any) -> None:
        super().__init__(LanguageModel(arguments))

    def make_cache(self) -> list[Any]:
        """Without each list's last cache, which would keep every head's keys and values beside the latent ones."""
        caches = super().make_cache()
        return [CacheList(*each.caches[:-1], None) if isinstance(each, CacheList) else each for each in caches]

    def sanitize(self, weights: Arrays) -> Arrays:
        named: Arrays = self.language_model.sanitize(prefixed(self.text_weights(weights)))
        return named
