"""What a result was measured on."""

import platform
from importlib.metadata import version
from typing import Any

import psutil

import mlxmoe
from mlxmoe import machine

# GB/s, of each chip's fullest configuration. docs/benchmarking.md names the sources.
PUBLISHED = {
    "M1": 68, "M1 Pro": 200, "M1 Max": 400, "M1 Ultra": 800,
    "M2": 100, "M2 Pro": 200, "M2 Max": 400, "M2 Ultra": 800,
    "M3": 100, "M3 Pro": 150, "M3 Max": 400, "M3 Ultra": 819,
    "M4": 120, "M4 Pro": 273, "M4 Max": 546,
    "M5": 153, "M5 Pro": 307, "M5 Max": 614,
}  # fmt: skip
PUBLISHED_WITH_14_CORES = {"M3 Max": 300, "M4 Max": 410}


def published_bandwidth(chip: str, cores: int | None) -> float | None:
    """In bytes a second. A virtual machine's chip has a longer name, and so no figure."""
    name = chip.removeprefix("Apple ")
    figure = (PUBLISHED | PUBLISHED_WITH_14_CORES if cores == 14 else PUBLISHED).get(name)
    return None if figure is None else figure * 1e9


def facts() -> dict[str, Any]:
    chip = machine.chip()
    versions = {"mlxmoe": mlxmoe.__version__, **{name: version(name) for name in ("mlx", "mlx-lm")}}
    return {
        "chip": chip,
        "cores": machine.usable_cores(),
        "gpu": machine.has_gpu(),
        "memory_bytes": psutil.virtual_memory().total,
        "system": platform.platform(terse=True),
        "versions": versions | {"Python": platform.python_version()},
        "published_memory_bytes_s": published_bandwidth(chip, psutil.cpu_count(logical=False)),
    }
