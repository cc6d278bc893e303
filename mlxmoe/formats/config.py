"""Reads a model folder's JSON files."""

import json
import math
from pathlib import Path
from typing import Any

from mlxmoe.errors import CheckpointError
from mlxmoe.files import decode_text
from mlxmoe.formats.safetensors import refuse_lfs_pointer
from mlxmoe.options import is_whole

Config = dict[str, Any]


def read_json(path: Path) -> Config:
    """The object in the file, or an empty one if there is no file."""
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data)
        content = json.loads(decode_text(data), object_hook=_untag_float)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Fix it, or download it again.") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} does not hold a JSON object. Fix it, or download it again.")
    return content


def write_json(path: Path, content: Config) -> None:
    path.write_text(json.dumps(_tag_floats(content), indent=2) + "\n")


def _untag_float(content: Config) -> Any:
    # transformers writes infinity as {"__float__": "Infinity"}, to keep the file valid JSON.
    return float(str(content["__float__"])) if content.keys() == {"__float__"} else content


def _tag_floats(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _tag_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tag_floats(item) for item in value]
    return {"__float__": json.dumps(value)} if isinstance(value, float) and not math.isfinite(value) else value


def read_config(folder: Path) -> Config:
    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise adapter_error(folder)
        raise CheckpointError(f"{folder} has no config.json. Give the folder that holds a model's config and weights.")
    config = read_json(folder / "config.json")
    for section in sections(config):
        _spell_out_rope(section)
        _restore_older_keys(section)
        _check_positive(section, folder)
    if config.get("model_type") in ("qwen3_5_text", "qwen3_5_moe_text"):  # saved without the vision tower
        config["model_type"] = config["model_type"].removesuffix("_text")
    return config


def adapter_error(place: object) -> CheckpointError:
    return CheckpointError(
        f"{place} is a LoRA adapter, not a model. Merge it into its base model first, with `mlx_lm.fuse` or PEFT."
    )


def sections(config: Config) -> list[Config]:
    return [section for section in (config.get("text_config"), config) if isinstance(section, dict)]


def _check_positive(config: Config, folder: Path) -> None:
    """A model is built whatever these are, and would fail only in use."""
    has_experts = any(config.get(key) for key in ("num_experts", "num_local_experts", "n_routed_experts"))
    for key in ("rope_theta", "num_experts_per_tok") if has_experts else ("rope_theta",):
        if isinstance(value := config.get(key), int | float) and not 0 < value < math.inf:
            raise CheckpointError(f"The {key} in {folder / 'config.json'} must be above 0, not {value}. Fix it.")


def _spell_out_rope(config: Config) -> None:
    """transformers 5 writes `rope_parameters`, which many mlx-lm families ignore in favour of a wrong default."""
    rope = config.get("rope_parameters")
    if not isinstance(rope, dict) or "rope_theta" not in rope:
        return
    for key in ("rope_theta", "partial_rotary_factor"):
        if key in rope and config.get(key) is None:
            config[key] = rope[key]
    if rope.get("rope_type", "default") != "default" and config.get("rope_scaling") is None:
        config["rope_scaling"] = {"type": rope["rope_type"], **rope}
    config.setdefault("rope_scaling", None)


def _restore_older_keys(config: Config) -> None:
    """Others that transformers 5 no longer writes, and mlx-lm still reads."""
    if config.get("model_type") in ("qwen3_moe", "qwen3_vl_moe_text") and "num_local_experts" in config:
        config.setdefault("num_experts", config["num_local_experts"])
    kinds = config.get("layer_types")
    if not isinstance(kinds, list):
        return
    if config.get("model_type") == "granitemoehybrid":
        older = {"linear_attention": "mamba", "full_attention": "attention"}
        config["layer_types"] = [older.get(str(kind), kind) for kind in kinds]
    elif "linear_attention" in kinds and "full_attention" in kinds:
        config.setdefault("full_attention_interval", kinds.index("full_attention") + 1)
    if str(config.get("model_type")).startswith("gemma4") and isinstance(config.get("per_layer_config"), dict):
        # Its full-attention layers are all alike. If they differed, the tensors' shapes would show it.
        own = next((each for each in config["per_layer_config"].values() if isinstance(each, dict)), {})
        config.setdefault("global_head_dim", own.get("head_dim", config.get("head_dim")))
        config.setdefault("num_global_key_value_heads", own.get("num_key_value_heads"))


def first_count(config: Config, *keys: str) -> int | None:
    values = (section.get(key) for section in sections(config) for key in keys)
    return next((int(value) for value in values if value is not None and is_whole(value) and value > 0), None)


def trained_context(config: Config) -> int | None:
    """None for models that state no limit, such as recurrent ones."""
    stated = first_count(config, "max_position_embeddings", "max_seq_len", "n_positions", "seq_length", "n_ctx")
    scaling = sections(config)[0].get("rope_scaling")
    if stated and isinstance(scaling, dict) and scaling.get("rope_type", scaling.get("type")) == "yarn":
        # Users switch YaRN on without raising the stated length.
        return max(stated, int(scaling.get("factor", 1) * scaling.get("original_max_position_embeddings", 0)))
    return stated
