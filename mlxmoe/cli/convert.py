"""Write a model as a page-aligned MLX checkpoint, quantized if asked. EXL3 becomes 8 bits unless told."""

import argparse
import json
import sys

from mlxmoe.cli import flags
from mlxmoe.options import LoadOptions
from mlxmoe.progress import TerminalReport
from mlxmoe.sizes import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a Hub id, folder or file")
    parser.add_argument("destination", metavar="DEST", help="the folder to make")
    flags.add_flags(parser, LoadOptions, "bits", "expert_bits")
    parser.add_argument("--force", action="store_true", help="replace the model at DEST")


def run(arguments: argparse.Namespace) -> int:
    from mlxmoe.convert.copies import convert
    from mlxmoe.convert.recipe import Recipe

    destination = flags.folder_to_write(arguments.destination, "an MLX model")
    with TerminalReport() as report:
        convert(arguments.source, destination, Recipe(arguments.bits, arguments.expert_bits), arguments.force, report)
    size = sum(path.stat().st_size for path in destination.iterdir())
    if arguments.json:
        print(json.dumps({"path": str(destination), "size_bytes": size}))
    else:
        print(f"Wrote {destination} ({format_size(size)}).", file=sys.stderr)
    return 0
