"""Makes kernels of the Metal files beside this one."""

from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import mlx.core as mx
import numpy as np

LANES = 32  # of a SIMD group


@cache
def kernel(
    name: str,
    inputs: tuple[str, ...],
    outputs: str | tuple[str, ...],
    variant: str = "",
    definitions: str = "",
    body: str | None = None,
) -> Any:
    """The kernel named `family_job`. Each variant has its own definitions.

    Its header is `family_shared.metal`. Its body is `family_job.metal`, unless one is given.
    """
    family = name.partition("_")[0]
    header = definitions + _read(f"{family}_shared")
    output_names = [outputs] if isinstance(outputs, str) else list(outputs)
    return mx.fast.metal_kernel(
        f"mlxmoe_{name}{variant}", list(inputs), output_names, body or _read(name), header=header
    )


def _read(name: str) -> str:
    return files(__package__).joinpath(f"{name}.metal").read_text()


@lru_cache(maxsize=32)
def numbers(count: int, step: int) -> mx.array:
    return mx.array(np.arange(count, dtype=np.uint32) * step)


@lru_cache(maxsize=256)
def sizes(*values: int) -> mx.array:
    """Sizes are inputs, not template arguments, so that every model runs the very code that was checked."""
    return mx.array(values, mx.uint32)
