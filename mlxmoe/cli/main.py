"""Parses the command line. Commands import the engine only when they run, so that --help is quick."""

import argparse
import errno
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from functools import partial
from typing import NoReturn

import mlxmoe
from mlxmoe.cli import bench, convert, doctor, generate, info, models, perplexity, ranks, serve, train_routers, tune
from mlxmoe.distributed.launch import join

COMMANDS = {
    "generate": generate,
    "serve": serve,
    "convert": convert,
    "info": info,
    "models": models,
    "doctor": doctor,
    "bench": bench,
    "tune": tune,
    "perplexity": perplexity,
    "train-routers": train_routers,
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"mlxmoe: {message} (see `{self.prog} --help`)\n")


def make_parser() -> Parser:
    # Without abbreviations, a flag added later cannot break a script.
    parser = Parser(prog="mlxmoe", description="Runs Mixture-of-Experts language models.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"mlxmoe {mlxmoe.__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, module in COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print one JSON object instead")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = make_parser().parse_args(argv)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that half-written files are removed
    try:
        run = partial(COMMANDS[arguments.command].run, arguments)
        link = join() if arguments.command in ranks.SPREAD_COMMANDS else None
        status = ranks.run_as_rank(link, run, arguments) if link else int(run())
        sys.stdout.flush()  # now, while a failure can be reported
        return status
    except mlxmoe.Error as error:
        print(f"mlxmoe: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nmlxmoe: interrupted", file=sys.stderr)
        return 130
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EDQUOT):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python tries again as it exits
        if error.errno == errno.EPIPE:  # such as `| head`
            return 141
        print(f"mlxmoe: The disk is full: no space is left for {error.filename or 'the output'}.", file=sys.stderr)
        return 1
