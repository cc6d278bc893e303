"""What a release's `quantization_config` says, and whether we can run it."""

from typing import Any

from mlxmoe.architectures.config_keys import Config, sections
from mlxmoe.errors import CheckpointError

_METHODS = (None, "mxfp4", "mxfp8", "fp8", "fbgemm_fp8", "compressed-tensors", "modelopt", "awq", "exl3")
_E4M3_SPELLINGS = ("e4m3", "e4m3fn", "fp8_e4m3", "float8_e4m3fn")
_MODELOPT_ALGORITHMS = (
    None, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "MXFP8", "NVFP4", "W4A16_NVFP4", "W4A8_NVFP4_FP8", "MIXED_PRECISION",
)  # fmt: skip
_COMPRESSED_FORMATS = (
    None, "dense", "float-quantized", "int-quantized", "naive-quantized", "pack-quantized", "nvfp4-pack-quantized",
    "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision",
)  # fmt: skip


def _dict(value: Any) -> Config:
    return value if isinstance(value, dict) else {}


def settings_of(config: Config) -> Config:
    """Empty for an MLX copy, whose config may still describe its source."""
    found = (_dict(section.get("quantization_config")) for section in sections(config))
    return {} if "quantization" in config else next(filter(None, found), {})


def weight_schemes(settings: Config) -> list[Config]:
    """The ways in which compressed-tensors has quantized weights."""
    schemes = (_dict(_dict(group).get("weights")) for group in _dict(settings.get("config_groups")).values())
    return list(filter(None, schemes))


def check_settings(config: Config) -> None:
    if encoding := _unsupported(settings_of(config)):
        raise CheckpointError(f"Weights quantized with {encoding} are not supported. Use the original or an MLX copy.")


def _unsupported(settings: Config) -> str | None:
    method = settings.get("quant_method")
    if method not in _METHODS:
        return str(method)
    if method == "fp8" and settings.get("fmt", "e4m3") not in _E4M3_SPELLINGS:
        return f"FP8 {settings['fmt']}"
    if (algorithm := _dict(settings.get("quantization", settings)).get("quant_algo")) not in _MODELOPT_ALGORITHMS:
        return f"ModelOpt's {algorithm}"
    feature = _unsupported_compression(settings) if method == "compressed-tensors" else None
    return feature and f"compressed-tensors' {feature}"


def _unsupported_compression(settings: Config) -> str | None:
    if settings.get("format") not in _COMPRESSED_FORMATS:
        return f"format {settings['format']}"
    if settings.get("transform_config"):
        return "rotations (transform_config)"
    if (sparse := _dict(settings.get("sparsity_config")).get("format")) not in (None, "dense"):
        return f"format {sparse}"
    for scheme in weight_schemes(settings):
        if scheme.get("num_bits") not in (4, 8):
            return f"{scheme.get('num_bits')}-bit codes"
        if scheme.get("symmetric") is False and settings.get("format") not in ("pack-quantized", "mixed-precision"):
            return "asymmetric codes that are not packed"
        if scheme.get("actorder") in (True, "group", "dynamic"):
            return "groups in activation order (actorder)"
    return None
