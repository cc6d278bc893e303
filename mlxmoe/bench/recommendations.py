"""Plans each model of the catalogue for this machine, without the network."""

import tomllib
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any

from mlxmoe import machine
from mlxmoe.bench import bandwidth, hardware
from mlxmoe.bench.estimate import missed_bytes, tokens_per_second
from mlxmoe.errors import CapacityError
from mlxmoe.memory.footprint import Footprint
from mlxmoe.memory.plan import Memory, make_plan
from mlxmoe.memory.promises import memory_now
from mlxmoe.options import LoadOptions

WORKING_BYTES = 1_000_000_000  # about what these models take for a chunk's activations and their recurrent state
COMFORTABLE_TOK_S = 10  # about as fast as people read


@dataclass(frozen=True)
class Recommendation:
    source: str  # a Hub id, for `load`
    about: str
    download_bytes: int
    placement: str  # "mapped" or "streamed"
    context_limit: int
    estimated_tok_s: float | None  # of decoding; None if it streams, and the disk's speed cannot be measured


def recommend(memory: int | str | None = None) -> list[Recommendation]:
    """Models that can run here: the largest of the comfortably fast ones first, and then the rest by speed.

    `memory` is as in `load`, but it may be more than this machine has.
    """
    options, room = LoadOptions.from_keywords({"memory": memory}), memory_now(machine.has_gpu())
    if options.memory is not None:  # what this process holds, such as another model, would be let go first
        room = Memory(max(room.available, options.memory))
    found = [each for entry in catalogue() if (each := _planned(entry, options, room))]
    return sorted(found, key=lambda each: -min(each.estimated_tok_s or 0, COMFORTABLE_TOK_S))


def catalogue() -> list[dict[str, Any]]:
    return list(tomllib.loads(files(__package__).joinpath("catalogue.toml").read_text())["models"])


def _planned(entry: dict[str, Any], options: LoadOptions, room: Memory) -> Recommendation | None:
    needs = Footprint(
        shared=entry["shared_bytes"],
        experts=entry["expert_bytes"],
        smallest_cache=entry["active_expert_bytes"],  # a smaller cache runs, but is nothing to recommend
        working=WORKING_BYTES,
        kv_per_token=entry["kv_bytes_per_token"],
        trained_context=entry["trained_context"],
    )
    try:
        plan = make_plan(needs, options, room)
    except CapacityError:
        return None
    speed: float | None = tokens_per_second(entry["active_bytes"], _memory_speed())
    if missed := missed_bytes(entry["active_expert_bytes"], needs.experts, plan.expert_bytes):
        disk = _disk_speed()
        speed = tokens_per_second(entry["active_bytes"], _memory_speed(), missed / disk) if disk else None
    return Recommendation(entry["source"], entry["about"], entry["download_bytes"], plan.placement, plan.context, speed)


@cache
def _memory_speed() -> float:
    """The GPU is left alone, because a model may be using it."""
    return hardware.facts()["published_memory_bytes_s"] or bandwidth.memory_speed("native", None)


@cache
def _disk_speed() -> float | None:
    return bandwidth.disk_speed([])
