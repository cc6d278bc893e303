"""The command line of `python -m benchmarks.metal_counts`."""

import argparse
import json
import math
import os
import tempfile
import threading
from dataclasses import replace
from pathlib import Path
from typing import Any

import benchmarks.metal_counts
from benchmarks.metal_counts.stand_ins import StandIns
from benchmarks.metal_counts.tally import Tally

COLUMNS = ("dispatches", "chain", "waits", "submissions", "weight_bytes", "host_ms", "stalled_ms", "hit_rate")
ENGINES = ("mlxmoe", "mlx-lm")


def parse_arguments(families: list[str], works: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.metal_counts",
        description=benchmarks.metal_counts.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--family", nargs="+", choices=families, default=families)
    parser.add_argument("--work", nargs="+", choices=works, default=works)
    parser.add_argument("--engine", nargs="+", choices=ENGINES, default=ENGINES)
    parser.add_argument("--json", action="store_true", help="print {family: {work: {engine: {figure: value}}}}")
    parser.add_argument("--kernels", action="store_true", help="also give the dispatches by name")
    parser.add_argument("--steps", type=int, default=6, help="to average over")
    parser.add_argument("--layers", type=int, help="fewer than the real model's, rounded up to hold each kind")
    parser.add_argument("--hit-rate", type=float, default=0.86, help="of streamed experts; the result is near it")
    parser.add_argument("--sample", action="store_true", help="sample in draft4 and streamed, which are greedy")
    parser.add_argument("--load", type=json.loads, default={}, metavar="JSON", help="more options of mlxmoe.load")
    return parser.parse_args()


def print_row(family: str, work: str, engine: str, figures: dict[str, Any]) -> None:
    print(f"{family:12}{work:9}{engine:7}", *(f"{figures.get(name, ''):>12}" for name in COLUMNS), flush=True)
    for name, count in figures.get("kernels", {}).items():
        print(f"{count:12}  {name}")


def main() -> None:
    tally = Tally()
    stand_ins = StandIns(tally)
    stand_ins.install()
    threading.stack_size(512 << 20)  # drawing a graph recurses

    # mlx-lm makes its kernels as it is imported, so these have to follow the stand-ins.
    from benchmarks.metal_counts.engines import WORKS, Counter
    from benchmarks.metal_counts.models import FAMILIES, write_model
    from tests.support.macos import standing_in

    arguments = parse_arguments(list(FAMILIES), list(WORKS))
    counter = Counter(tally, stand_ins, arguments.steps, arguments.hit_rate, arguments.load)
    results: dict[str, dict[str, dict[str, Any]]] = {}
    if not arguments.json:
        print_row("", "", "", {name: name for name in COLUMNS})
    tally.install()
    for name in arguments.family:
        family = FAMILIES[name]
        if arguments.layers:
            family = family._replace(layers=family.period * math.ceil(arguments.layers / family.period))
        with tempfile.TemporaryDirectory() as folder, standing_in():
            os.environ["MLXMOE_HOME"] = folder  # what is learnt of stand-ins must not be kept
            path = write_model(Path(folder) / "model", name, family)
            for title in arguments.work:
                work = WORKS[title]
                if arguments.sample and title != "single":
                    work = replace(work, is_sampled=True)
                for engine in arguments.engine:
                    figures = (counter.ours if engine == "mlxmoe" else counter.theirs)(path, family, work)
                    if figures is None:
                        continue
                    if not arguments.kernels:
                        del figures["kernels"]
                    results.setdefault(name, {}).setdefault(title, {})[engine] = figures
                    if not arguments.json:
                        print_row(name, title, engine, figures)
    if arguments.json:
        print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
