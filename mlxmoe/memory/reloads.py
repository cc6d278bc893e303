"""Gives a model that is loaded again the plan that it had, so that a conversation that fitted still does.

The process and the system never read quite the same twice: the first replies bring in the libraries' code, for one.
A plan leaves a margin for such drift, and a model that had stayed in memory would have lived within it.
"""

from mlxmoe.memory.footprint import Footprint
from mlxmoe.memory.plan import ERROR_SHARE, SPARE_SHARE, Memory

_planned_with: dict[tuple[Footprint, int | None], Memory] = {}  # by the model and its cap


def steady_memory(needs: Footprint, cap: int | None, now: Memory) -> Memory:
    """The memory to plan with: what this model was planned with before, unless `now` is far from that."""
    before = _planned_with.get((needs, cap), now)
    available_margin = before.available * SPARE_SHARE / 2
    has_system_changed = abs(now.available - before.available) > available_margin
    has_process_changed = cap is not None and abs(now.in_use - before.in_use) > cap * ERROR_SHARE
    system = now if has_system_changed else before
    process = now if has_process_changed else before
    memory = Memory(system.available, process.in_use, system.working_set)
    _planned_with[needs, cap] = memory
    return memory
