"""Train the routers that let a model skip attention heads and MLP neurons, and measure what that costs."""

import argparse
import json
import sys
from dataclasses import asdict

from mlxmoe.cli import flags
from mlxmoe.errors import OptionError
from mlxmoe.options import LoadOptions, whole_number
from mlxmoe.progress import TerminalReport


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--text", required=True, metavar="FILE", help="to learn from; - reads standard input")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder for the routers")
    parser.add_argument(
        "--max-tokens", "-m", type=int, metavar="N", help="of the text to use (default: 16384; for OPT, 32768)"
    )
    flags.add_load_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    max_tokens = None if arguments.max_tokens is None else whole_number("--max-tokens", arguments.max_tokens, 1)
    source, given = flags.model_and_options(arguments)
    if given.keys() & {"routers", "head_density", "neuron_density"}:
        raise OptionError("Routers learn from the dense model. Leave out --routers and the densities.")
    options = LoadOptions.from_keywords(given)
    out = flags.folder_to_write(arguments.out, "the routers")
    text = flags.read_text(None if arguments.text == "-" else arguments.text, "the text")
    from mlxmoe.training.run import train_routers

    with TerminalReport() as report:
        outcome = train_routers(source, options, text, max_tokens, out, report)
    print(json.dumps({"source": source, "routers": str(out)} | asdict(outcome)) if arguments.json else outcome)
    print(f"To use them, add: --routers {arguments.out} --head-density 0.75", file=sys.stderr)
    return 0
