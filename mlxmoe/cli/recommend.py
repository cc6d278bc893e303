"""List good models for this machine, with their size, context and estimated speed. It needs no network."""

import argparse
import json
import sys
from dataclasses import asdict

import mlxmoe
from mlxmoe.sizes import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory", metavar="SIZE", help="what a model may take, such as 24GB (default: what is available now)"
    )


def run(arguments: argparse.Namespace) -> int:
    found = mlxmoe.recommend(arguments.memory)
    if arguments.json:
        print(json.dumps({"models": [asdict(model) for model in found]}))
        return 0
    if not found:
        raise mlxmoe.Error("No recommended model fits in that little memory. Close other programs, or raise --memory.")
    from mlxmoe.bench.estimate import rough

    print(f"{'download':>8}  {'experts':8}  {'context':>7}  {'est. tok/s':>10}  model")
    for model in found:
        speed = "unknown" if model.estimated_tok_s is None else f"~{rough(model.estimated_tok_s)}"
        figures = f"{format_size(model.download_bytes):>8}  {model.placement:8}  {model.context_limit:>7,}  {speed:>10}"
        print(f"{figures}  {model.source} ({model.about})", flush=True)
    print(
        "\nSpeeds are estimates, from this machine's memory and disk. `mlxmoe bench` measures them.\n"
        f"To start: mlxmoe chat --model {found[0].source}",
        file=sys.stderr,
    )
    return 0
