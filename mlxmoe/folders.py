"""Where we keep things. `MLXMOE_HOME` moves them all."""

import os
from pathlib import Path

import platformdirs


def _folder(default: Path, name: str) -> Path:
    home = os.environ.get("MLXMOE_HOME")
    return (Path(home).expanduser() if home else default) / name


def converted_models() -> Path:
    return _folder(platformdirs.user_cache_path("mlxmoe"), "models")


def expert_usage() -> Path:
    return _folder(platformdirs.user_cache_path("mlxmoe"), "usage")


def tunings() -> Path:
    return _folder(platformdirs.user_data_path("mlxmoe"), "tuning")


def benchmarks() -> Path:
    return _folder(platformdirs.user_data_path("mlxmoe"), "benchmarks")
