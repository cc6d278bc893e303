"""Refuses a config that has a setting which would change the answer, and which nothing applies.

mlx-lm's classes drop the keys that they do not declare, and have some settings built in. Those are found by
`tests/models/test_settings.py`, which changes each setting of each family and compares with transformers.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.nn as nn
from mlx_lm.models.cache import ArraysCache, ChunkedKVCache, RotatingKVCache, make_prompt_cache
from mlx_lm.models.switch_layers import SwitchGLU, SwitchMLP

from mlxmoe.architectures.config_keys import Config, config_class_of, unsupported_setting
from mlxmoe.architectures.library_code import family_of, names_read
from mlxmoe.architectures.windows import can_apply_window, stated_window

TANH_GELUS = ("gelu_pytorch_tanh", "gelu_new", "gelu_fast")
_GELUS = ("gelu", *TANH_GELUS)
_GEMMAS = "gemma gemma2 gemma3_text gemma3n gemma4_text recurrent_gemma"
_WITHOUT_ATTENTION_BIAS = (
    f"{_GEMMAS} afmoe apertus bailing_moe_v3 dots1 kimi_linear laguna mellum mimo_v2_flash muse_glimmer qwen3 qwen3_moe"
)
_ANY_THAT_DOES_NOT_READ_IT = ""
_READ_BY_CORRECTIONS = {"olmoe": {"clip_qkv"}}
_CACHE_OF_KIND = {
    "sliding_attention": RotatingKVCache,
    "chunked_attention": ChunkedKVCache,
    "linear_attention": ArraysCache,
}


class BuiltIn(NamedTuple):
    """A setting that some classes cannot change. A config may also leave it out, or give it as null."""

    name: str  # with a dot if it is within another
    values: tuple[Any, ...] | Callable[[Config], tuple[Any, ...]]
    families: str = _ANY_THAT_DOES_NOT_READ_IT


def _every_fourth_without_rope(settings: Config) -> tuple[Any, ...]:
    return [], [int(number % 4 != 3) for number in range(settings["num_hidden_layers"])]


def _layers_at_moe_step(settings: Config) -> tuple[Any, ...]:
    step = settings["interleave_moe_layer_step"]
    return (list(range(step - 1, settings["num_hidden_layers"], step)),)


def _share_that_rotary_dim_gives(settings: Config) -> tuple[Any, ...]:
    return (settings["rotary_dim"] / settings["head_dim"],)


# A row that names a family takes the place of the row for any family.
BUILT_IN = [
    BuiltIn("hidden_act", ("silu", "swish")),
    BuiltIn("hidden_act", _GELUS, f"{_GEMMAS} gpt_neox phi starcoder2"),
    BuiltIn("hidden_act", ("relu2",), "bitnet nanochat nemotron"),
    BuiltIn("hidden_act", ("silu", "swish"), "qwen4_exp"),  # which reads it only for a gate
    BuiltIn("hidden_act", ("sqrelu",), "rwkv7"),
    BuiltIn("hidden_act", ("xielu",), "apertus"),
    BuiltIn("hidden_act", ("gegelu",), "phi3small"),
    BuiltIn("hidden_act", ("silu", "swigluoai"), "gpt_oss minimax_m3_vl"),
    BuiltIn("hidden_activation", ("silu", "swish")),
    BuiltIn("hidden_activation", TANH_GELUS, _GEMMAS),
    BuiltIn("activation_function", _GELUS, "gpt2 gpt_bigcode gptj"),
    BuiltIn("mlp_hidden_act", ("relu2",)),
    BuiltIn("mamba_hidden_act", ("silu", "swish")),
    BuiltIn("swiglu_alpha", (1.702,), "gpt_oss"),
    BuiltIn("swiglu_limit", (7.0,), "gpt_oss"),
    BuiltIn("attn_logit_softcapping", ()),
    BuiltIn("final_logit_softcapping", ()),
    BuiltIn("final_logit_softcapping", (15.0,), "nanochat"),
    BuiltIn("clip_qkv", ()),
    BuiltIn("alibi", (False,)),
    BuiltIn("use_bidirectional_attention", (False, "vision")),
    BuiltIn("scale_attn_weights", (True,)),
    BuiltIn("scale_attn_by_inverse_layer_idx", (False,)),
    BuiltIn("add_cross_attention", (False,), "gpt2 gpt_bigcode"),
    BuiltIn("multi_query", (True,), "gpt_bigcode"),
    BuiltIn("index_kpool_always_select_tail", (True,), "glm5_next"),
    BuiltIn("rope_interleave", (True,)),
    BuiltIn("rope_scaling.mscale_all_dim", (0,), "minicpm3"),
    BuiltIn("rope_local_theta", lambda settings: (settings.get("rope_theta", 10000),), "plamo2"),
    BuiltIn("partial_rotary_factor", (0.5,), "recurrent_gemma"),
    BuiltIn("partial_rotary_factor", _share_that_rotary_dim_gives, "minimax minimax_m3_vl"),
    BuiltIn("no_rope_layers", _every_fourth_without_rope, "llama4"),
    BuiltIn("moe_layers", _layers_at_moe_step, "llama4"),
    BuiltIn("rms_norm_eps", (1e-5, 1e-6), "llama4 recurrent_gemma"),  # one norm has its own, as small
    BuiltIn("time_step_limit", ([0, float("inf")], (0, float("inf"))), "falcon_h1"),
    BuiltIn("attention_in_multiplier", (1,), "falcon_h1"),
    BuiltIn("ffn_config.moe_normalize_expert_weights", (1,), "dbrx"),
    BuiltIn("ffn_config.ffn_act_fn.name", ("silu",), "dbrx"),
    BuiltIn("attention_bias", (False,), _WITHOUT_ATTENTION_BIAS),
    BuiltIn("attention_bias", (True,), "gpt_neox gpt_oss phimoe"),
    BuiltIn("lm_head_bias", (True,), "phimoe"),
    BuiltIn("mlp_bias", (False,), "deepseek_v2 deepseek_v4 minicpm3"),
    BuiltIn("qkv_bias", (True,), "qwen2_moe"),
    BuiltIn("use_bias", (True,), "starcoder2"),
    BuiltIn("qk_layernorm", (False,), "phi"),
    BuiltIn("decoder_sparse_step", (1,), "qwen2_moe"),
    BuiltIn("mlp_only_layers", ([],), "qwen2_moe"),
]


def check_settings(model: nn.Module, settings: Config) -> None:
    family = family_of(model)
    read = names_read(model) | _READ_BY_CORRECTIONS.get(family, set())
    _check_built_in(settings, family, read)
    if "mlp_layer_types" not in read:
        _check_expert_layers(model, settings)
    if "layer_types" not in read and not can_apply_window(settings):
        _check_layer_types(model, settings)
    if config_class_of(settings["model_type"]) is None:
        _check_unknown_family(settings, read)


def _check_built_in(settings: Config, family: str, read: frozenset[str]) -> None:
    rows = {row.name: row for row in BUILT_IN if not row.families and row.name not in read}
    rows |= {row.name: row for row in BUILT_IN if family in row.families.split()}
    for name, row in rows.items():
        value = _value_of(settings, name)
        if value is None:
            continue
        supported = row.values(settings) if callable(row.values) else row.values
        if value not in supported:
            raise unsupported_setting(name, value, supported)


def _check_expert_layers(model: nn.Module, settings: Config) -> None:
    """The class has a rule of its own for which layers have experts."""
    kinds = settings.get("mlp_layer_types") or []
    for kind, layer in zip(kinds, model.layers, strict=False):
        has_experts = any(isinstance(module, SwitchGLU | SwitchMLP) for module in layer.modules())
        if has_experts == (kind == "dense"):
            raise unsupported_setting("mlp_layer_types", kinds)


def _check_layer_types(model: nn.Module, settings: Config) -> None:
    """The class has a rule of its own for the kinds of its layers, which their caches show."""
    kinds = settings.get("layer_types") or []
    caches = make_prompt_cache(model)
    if len(kinds) != len(caches):
        return
    for kind, cache in zip(kinds, caches, strict=True):
        if kind == "sliding_attention" and stated_window(settings) is None:
            continue
        found = next((name for name, cache_class in _CACHE_OF_KIND.items() if isinstance(cache, cache_class)), None)
        if kind in (*_CACHE_OF_KIND, "full_attention") and kind != (found or "full_attention"):
            raise unsupported_setting("layer_types", kinds)


def _check_unknown_family(settings: Config, read: frozenset[str]) -> None:
    """transformers shows where these two mean nothing, as in Llama. In a family that it lacks, they may matter."""
    if stated_window(settings) and "sliding_window" not in read and not can_apply_window(settings):
        raise unsupported_setting("sliding_window", settings["sliding_window"])
    share = settings.get("partial_rotary_factor")
    if share not in (None, 1) and read.isdisjoint(("partial_rotary_factor", "rotary_dim", "qk_rope_head_dim")):
        raise unsupported_setting("partial_rotary_factor", share)


def _value_of(settings: Any, name: str) -> Any:
    for key in name.split("."):
        settings = settings.get(key) if isinstance(settings, dict) else None
    return settings
