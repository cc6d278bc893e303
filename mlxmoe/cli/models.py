"""List the models on this machine: downloads, converted copies, and those of LM Studio and Ollama."""

import argparse
import json
import sys
from dataclasses import asdict
from pathlib import Path

import mlxmoe
from mlxmoe.cli.rm import mention_kept
from mlxmoe.sizes import format_size

INDENT = " " * 24


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--remove", metavar="COPY", help="remove a converted copy without asking; see also `mlxmoe rm`")


def run(arguments: argparse.Namespace) -> int:
    from mlxmoe.hub import removal

    if arguments.remove is not None:
        plan = removal.plan_copy_removal(arguments.remove)
        removal.remove(plan)
        if arguments.json:
            print(json.dumps({"removed": str(plan.entry.path)}))
        else:
            print(f"Removed {plan.entry.path}.", file=sys.stderr)
        mention_kept(plan.kept)
        return 0
    found, disk_cache = mlxmoe.list_models(unusable=True), removal.disk_cache_size()
    models, unusable = [each for each in found if not each.problem], [each for each in found if each.problem]
    if arguments.json:
        lists = {"models": list(map(asdict, models)), "unusable": list(map(asdict, unusable))}
        print(json.dumps(lists | {"disk_cache_bytes": disk_cache}))
        return 0
    for model in models:
        _print(model)
    if not models:
        print("No model here can be run. `mlxmoe recommend` lists some for this machine.", file=sys.stderr)
    if unusable:
        print("\nThese cannot be run:")
    for model in unusable:
        _print(model)
    if disk_cache:
        print(f"\n{format_size(disk_cache):>8}  of prompts are cached on disk. `mlxmoe rm --disk-cache` clears them.")
    return 0


def _print(model: "mlxmoe.LocalModel") -> None:
    from mlxmoe.hub import stores

    print(f"{format_size(model.size_bytes):>8}  {model.origin:12}  {model.name}")
    if model.problem:
        print(INDENT + model.problem)
    elif model.origin == stores.COPY and (record := stores.record_of(Path(model.source))):
        print(f"{INDENT}{'a part' if record.get('partial') else 'a copy'} of {record.get('source')}, converted")
