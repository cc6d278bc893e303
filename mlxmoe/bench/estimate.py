"""Predicts decoding speed from the bytes that a token reads, and how fast this machine reads them."""

from dataclasses import dataclass
from pathlib import Path

from mlxmoe.bench import bandwidth
from mlxmoe.loader.description import Description

SHARE_REACHED = 0.6  # of the memory's bandwidth: about what the native kernels reach, and assumed of Metal
EXAMPLE_CACHE = 0.25  # of the experts, where the plan does not stream them


@dataclass(frozen=True)
class Estimate:
    memory_bytes_s: float
    disk_bytes_s: float | None  # None if it was not measured
    mapped_tok_s: float  # whether or not the model fits
    streamed_tok_s: float | None
    streamed_cache_bytes: int


def estimate(model: Description, threads: int | None) -> Estimate:
    memory = bandwidth.memory_speed(model.backend, threads)
    disk = bandwidth.disk_speed([Path(name) for name in model.files]) if model.experts else None
    cache = model.cache_bytes if model.placement == "streamed" else int(EXAMPLE_CACHE * model.expert_bytes)
    mapped = tokens_per_second(model.active_bytes, memory)
    if disk is None:
        return Estimate(memory, None, mapped, None, cache)
    missed = missed_bytes(model.active_expert_bytes, model.expert_bytes, cache)
    return Estimate(memory, disk, mapped, tokens_per_second(model.active_bytes, memory, missed / disk), cache)


def missed_bytes(active_expert_bytes: int, expert_bytes: int, cache_bytes: int) -> float:
    """What a token reads from disk, if routing were even and nothing were read ahead. Real models do better."""
    return active_expert_bytes * (1 - cache_bytes / expert_bytes)


def tokens_per_second(active_bytes: int, memory_bytes_s: float, disk_seconds: float = 0) -> float:
    return 1 / (active_bytes / (SHARE_REACHED * memory_bytes_s) + disk_seconds)


def rough(speed: float) -> str:
    """Two digits are all that an estimate deserves."""
    return f"{float(f'{speed:.2g}'):,g}"
