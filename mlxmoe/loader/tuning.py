"""Keeps what `mlxmoe tune` has chosen for a model on this machine, and applies it to later loads."""

import hashlib
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from mlxmoe import machine
from mlxmoe.errors import CapacityError, OptionError
from mlxmoe.files import data_folder, write_atomically, write_error
from mlxmoe.hub.source import Source, name_of
from mlxmoe.memory.footprint import Footprint
from mlxmoe.memory.plan import Plan, make_plan
from mlxmoe.memory.promises import memory_now
from mlxmoe.options import LoadOptions
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import format_size

Choices = dict[str, Any]  # options of `load`

FORMAT, VERSION = "mlxmoe-tuning", 1
# They change speed and nothing else, and a loaded model can switch between them.
TUNABLE = {
    "cache", "direct_io", "io_threads", "prefetch", "early_submit", "low_priority_prefetch", "keep_awake",
    "large_command_buffers", "compile", "threads", "build_ahead",
}  # fmt: skip


class Tuning:
    """There is a file for each placement, since what suits one says nothing of the other."""

    def __init__(self, source: Source, options: LoadOptions, backend: str) -> None:
        self._source = name_of(source)
        host = sys.platform, machine.chip(), machine.usable_cores(), round(psutil.virtual_memory().total / 2**30)
        setting = options.bits, options.expert_bits or options.bits, backend, host
        self._name = f"{_digest(self._source)}-{_digest(setting)}"

    def _path(self, placement: str) -> Path:
        return data_folder("tuning") / f"{self._name}-{placement}.json"

    def save(self, placement: str, expert_bytes: int, chosen: Choices) -> Path:
        path = self._path(placement)
        record = {"format": FORMAT, "version": VERSION, "source": self._source, "expert_bytes": expert_bytes}
        write_atomically(path, json.dumps(record | {"chosen": chosen}, indent=2) + "\n")
        return path

    def choices(self, options: LoadOptions, needs: Footprint, report: Report) -> Choices:
        """Those that were chosen, of the options that the user has not given."""
        with suppress(CapacityError):  # the load will say so
            plan = make_plan(needs, options, memory_now(needs.on_gpu))
            if options.tuned and (chosen := self._read(plan, report)) is not None:
                used = _still_open(chosen, options, plan)
                report(Progress("note", f"Tuned by `mlxmoe tune`: {in_words(used) or 'the options stay as they are'}."))
                return used
        return {}

    def _read(self, plan: Plan, report: Report) -> Choices | None:
        path = self._path(plan.placement)
        try:
            saved = json.loads(path.read_bytes())
            if (saved["format"], saved["version"]) != (FORMAT, VERSION):
                raise ValueError("it is of another version")
            if saved["expert_bytes"] != plan.needs.experts:
                raise ValueError("the model has changed")
            if unknown := saved["chosen"].keys() - TUNABLE:
                raise ValueError(f"{min(unknown)} is not an option that is tuned")
            checked = LoadOptions.from_keywords(saved["chosen"])
            return {name: getattr(checked, name) for name in sorted(checked.given)}
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError, OptionError) as error:
            remedy = "Run `mlxmoe tune` again, or forget it with `mlxmoe tune --reset`."
            report(Progress("warning", f"The tuning in {path} is not used: {str(error).rstrip('.')}. {remedy}"))
            return None


def forget(source: Source) -> bool:
    """All of this model's results, whatever their options. Returns whether there were any."""
    paths = list(data_folder("tuning").glob(f"{_digest(name_of(source))}-*.json"))
    for path in paths:
        try:
            path.unlink(missing_ok=True)
        except OSError as error:
            raise write_error(path, error) from None
    return bool(paths)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def _still_open(chosen: Choices, options: LoadOptions, plan: Plan) -> Choices:
    taken = set(options.given)
    if "cache" in chosen:
        # A smaller pool won together with its way of reading, and only as a limit: there may be less memory today.
        is_smaller = plan.needs.smallest_cache <= chosen["cache"] < plan.expert_bytes
        if taken & {"cache", "direct_io"} or not is_smaller:
            taken |= {"cache", "direct_io"}
    return {name: value for name, value in chosen.items() if name not in taken}


def in_words(choices: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={format_size(value) if name == 'cache' else value}" for name, value in choices.items())
