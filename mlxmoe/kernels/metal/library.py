"""Makes kernels of the Metal files beside this one."""

from functools import cache, lru_cache
from importlib.resources import files
from typing import Any

import mlx.core as mx
import numpy as np

LANES = 32  # of a SIMD group


@cache
def kernel(name: str, inputs: tuple[str, ...], output: str, variant: str = "", definitions: str = "") -> Any:
    """`family_job.metal` is the body, and `family_shared.metal` the header. Each variant has its own definitions."""
    family = name.partition("_")[0]
    header, source = (files(__package__).joinpath(f"{part}.metal").read_text() for part in (f"{family}_shared", name))
    return mx.fast.metal_kernel(f"mlxmoe_{name}{variant}", list(inputs), [output], source, header=definitions + header)


@lru_cache(maxsize=32)
def numbers(count: int, step: int) -> mx.array:
    return mx.array(np.arange(count, dtype=np.uint32) * step)


@lru_cache(maxsize=256)
def sizes(*values: int) -> mx.array:
    """Sizes are inputs, not template arguments, so that every model runs the very code that was checked."""
    return mx.array(values, mx.uint32)
