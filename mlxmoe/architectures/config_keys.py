"""Completes a config.json, so that the library's class finds each setting under the key that it reads.

A file means what transformers takes it to mean. mlx-lm's classes have other defaults, and read only the keys that the
makers' own files had.
"""

import copy
import dataclasses
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig

from mlxmoe.errors import CheckpointError

Config = dict[str, Any]

# In transformers these names are of other models: MiniMax-Text-01, and a vision tower.
NOT_THE_SAME_MODEL = ("minimax", "pixtral")
_DERIVED = ("layer_types", "rope_parameters")  # from other settings, if they are left out
# What transformers has built in, and mlx-lm wants to be told
_CONSTANT_KEYS: dict[str, Config] = {
    "gemma3n_text": {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
    "gemma4_unified_text": {"hidden_size_per_layer_input": 0},
    "glm_moe_dsa": {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1},
    "minimax_m2": {"shared_intermediate_size": 0},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
}
_NEED_ROPE_PARAMETERS = (
    "glm_moe_dsa", "ministral3", "mistral4", "qwen3_5_text", "qwen3_5_moe_text", "qwen4_exp_text", "qwen4_moe_text",
)  # fmt: skip


def sections(config: Config) -> list[Config]:
    """The language model's settings, and then those of the model around it, if there is one."""
    return [section for section in (config.get("text_config"), config) if isinstance(section, dict)]


def text_settings(config: Config) -> Config:
    return sections(config)[0] or config


def unsupported_setting(name: str, value: object, supported: tuple[Any, ...] = ()) -> CheckpointError:
    only = f" It runs only with {' or '.join(f'{each!r:.60}' for each in supported)}." if supported else ""
    return CheckpointError(
        f"The setting {name} = {value!r:.200} changes this model's answers, and mlxmoe cannot apply it to its "
        f"architecture.{only} Check config.json, or choose another model."
    )


def complete(config: Config) -> None:
    text = text_settings(config)
    stated_ties = [each["tie_word_embeddings"] for each in sections(config) if "tie_word_embeddings" in each]
    # A config with neither key was written for mlx-lm, as are those that we derive from GGUF files.
    if "architectures" in config or "transformers_version" in config:
        _add_transformers_defaults(config)
    _spell_out_rope(text)
    _add_makers_keys(text, str(text.get("model_type") or config.get("model_type")))
    if text is not config:
        _share_with_wrapper(config, text, stated_ties)
    if config.get("model_type") in ("qwen3_5_text", "qwen3_5_moe_text"):  # saved without the vision tower
        config["model_type"] = config["model_type"].removesuffix("_text")


def config_class_of(model_type: object) -> type[PreTrainedConfig] | None:
    if not isinstance(model_type, str) or model_type in NOT_THE_SAME_MODEL or model_type not in CONFIG_MAPPING:
        return None
    return CONFIG_MAPPING[model_type]


def _add_transformers_defaults(config: Config) -> None:
    whole_class = config_class_of(config.get("model_type"))
    if whole_class is None:
        return
    text = text_settings(config)
    text_class: Any = whole_class
    if "text_config" in whole_class.sub_configs:
        if hasattr(whole_class, "tie_word_embeddings"):
            config.setdefault("tie_word_embeddings", whole_class.tie_word_embeddings)
        named_class = config_class_of(text.get("model_type")) if text is not config else None
        text_class = named_class or whole_class.sub_configs["text_config"]
    if not dataclasses.is_dataclass(text_class):  # the wrapper takes any language model, and names an unknown one
        return
    _add_defaults_of(text_class, text)


def _add_defaults_of(config_class: Any, settings: Config) -> None:
    for one, other in config_class.attribute_map.items():
        if one in settings:
            settings.setdefault(other, settings[one])
        elif other in settings:
            settings[one] = settings[other]
    about_the_file = {field.name for field in dataclasses.fields(PreTrainedConfig)}
    for field in dataclasses.fields(config_class):
        is_about_the_model = field.name not in about_the_file and not field.name.endswith("token_id")
        has_default = field.default is not dataclasses.MISSING
        if is_about_the_model and has_default and field.name not in _DERIVED:
            settings.setdefault(field.name, copy.deepcopy(field.default))
    if hasattr(config_class, "rope_parameters"):
        defaults = config_class(bos_token_id=None, eos_token_id=None)  # it warns of some default ids
        _add_default_rope(defaults.rope_parameters or {}, settings)
    _derive_head_sizes(settings)


def _add_default_rope(default: Config, settings: Config) -> None:
    states_scaling = "rope_parameters" in settings or "rope_scaling" in settings
    if any(isinstance(value, dict) for value in default.values()):  # one for each kind of layer
        if not states_scaling and "rope_theta" not in settings:
            settings["rope_parameters"] = default
        return
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in default:
            settings.setdefault(key, default[key])
    if not states_scaling and default.get("rope_type", "default") != "default":
        settings["rope_parameters"] = default | {"rope_theta": settings["rope_theta"]}


def _derive_head_sizes(settings: Config) -> None:
    width = settings.get("hidden_size")
    heads = settings.get("num_attention_heads")
    if not (isinstance(width, int) and isinstance(heads, int) and heads > 0):
        return
    if settings.get("head_dim") is None:
        settings["head_dim"] = width // heads
    if "num_key_value_heads" in settings and settings["num_key_value_heads"] is None:
        settings["num_key_value_heads"] = heads


def _spell_out_rope(settings: Config) -> None:
    """Some classes read `rope_parameters`, and others `rope_theta` and `rope_scaling`. Both get the same."""
    parameters = settings.get("rope_parameters")
    scaling = settings.get("rope_scaling")
    if not isinstance(parameters, dict):
        return
    if isinstance(parameters.get("full_attention"), dict):  # rope.py applies those of each kind of layer
        settings["rope_theta"] = parameters["full_attention"].get("rope_theta", settings.get("rope_theta"))
    if any(isinstance(value, dict) for value in parameters.values()):
        return
    if isinstance(scaling, dict) and scaling:  # model cards tell users to add it
        parameters.pop("type", None)
        parameters |= scaling | {"rope_type": scaling.get("rope_type") or scaling.get("type", "default")}
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in parameters:
            settings[key] = parameters[key]
        elif settings.get(key) is not None:
            parameters[key] = settings[key]
    kind = parameters.get("rope_type") or parameters.get("type", "default")
    settings["rope_scaling"] = None if kind == "default" else parameters | {"type": kind}


def _share_with_wrapper(config: Config, text: Config, stated_ties: list[Any]) -> None:
    """Makers state the tie in either place. Where they disagree, the tensors settle it."""
    if stated_ties:
        config["tie_word_embeddings"] = any(stated_ties)
    if "tie_word_embeddings" in config:
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
    if "vocab_size" in text:  # Gemma's wrappers would put a default of their own in its place
        config["vocab_size"] = text["vocab_size"]


def _add_makers_keys(settings: Config, family: str) -> None:
    """The keys that transformers does not write, from those that it writes in their place."""
    for key, value in _CONSTANT_KEYS.get(family, {}).items():
        settings.setdefault(key, value)
    if family in ("qwen3_moe", "qwen3_vl_moe_text") and "num_local_experts" in settings:
        settings.setdefault("num_experts", settings["num_local_experts"])
    if family == "minimax_m2" and isinstance(settings.get("head_dim"), int):
        settings.setdefault("rotary_dim", int(settings["head_dim"] * (settings.get("partial_rotary_factor") or 1)))
    if family == "granitemoehybrid" and settings.get("position_embedding_type", "rope") != "rope":
        settings["position_embedding_type"] = "nope"
    if family in ("deepseek_v2", "minicpm3") and not settings.get("rope_scaling"):  # their classes need one
        settings["rope_scaling"] = {"rope_type": "default", "factor": 1.0}
    if family in _NEED_ROPE_PARAMETERS and not settings.get("rope_parameters"):
        older = {key: settings[key] for key in ("rope_theta", "partial_rotary_factor") if key in settings}
        settings["rope_parameters"] = older | (settings.get("rope_scaling") or {"rope_type": "default"})
    if isinstance(settings.get("layer_types"), list):
        _add_layer_patterns(settings, settings["layer_types"], family)


def _add_layer_patterns(settings: Config, kinds: list[Any], family: str) -> None:
    if family == "granitemoehybrid":
        older = {"linear_attention": "mamba", "full_attention": "attention"}
        settings["layer_types"] = [older.get(str(kind), kind) for kind in kinds]
    elif "linear_attention" in kinds and "full_attention" in kinds:
        settings.setdefault("full_attention_interval", kinds.index("full_attention") + 1)
    if family == "gemma3_text" and "full_attention" in kinds:
        settings["sliding_window_pattern"] = kinds.index("full_attention") + 1
    if family.startswith("gemma4") and isinstance(settings.get("per_layer_config"), dict):
        # Its full-attention layers are all alike. If they differed, the tensors' shapes would show it.
        own = next((each for each in settings["per_layer_config"].values() if isinstance(each, dict)), {})
        settings.setdefault("global_head_dim", own.get("head_dim", settings.get("head_dim")))
        settings.setdefault("num_global_key_value_heads", own.get("num_key_value_heads"))
