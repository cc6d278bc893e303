"""Runs a command that loads a model as one of several ranks. Only rank 0 reads a prompt, prints or listens."""

import argparse
from typing import TYPE_CHECKING, NoReturn

from mlxmoe.cli import flags
from mlxmoe.distributed.launch import join
from mlxmoe.errors import RankError
from mlxmoe.sizes import format_size
from mlxmoe.stats import Stats

if TYPE_CHECKING:
    from mlxmoe.distributed.follower import Follower

SPREAD_COMMANDS = ("generate", "bench", "perplexity", "serve")  # any other is run by each rank for itself


def run_command(arguments: argparse.Namespace) -> int:
    if arguments.command not in SPREAD_COMMANDS or (link := join()) is None:
        return int(arguments.run(arguments))
    from mlxmoe.distributed.follower import Follower

    if isinstance(link, Follower):
        _follow(link, arguments)
    try:
        status = int(arguments.run(arguments))
    except (RankError, KeyboardInterrupt):
        link.leave()  # which finds out whether a lost rank was the cause, and if so says it
        if link.failure:
            return 1
        raise
    link.leave()
    return 1 if link.failure else status


def _follow(link: "Follower", arguments: argparse.Namespace) -> NoReturn:
    from mlxmoe.bench import page_cache
    from mlxmoe.distributed.worker import follow

    source, options = flags.model_and_options(arguments)
    if arguments.command == "bench":  # which makes the options of each run from its flags, and starts each cold
        follow(link, source, None, page_cache.drop)
    follow(link, source, options)


def summary(stats: Stats) -> list[str]:
    """A line for each rank, and one for the traffic. There are none for a model that is not spread."""
    lines = []
    for number, rank in enumerate(stats.ranks):
        line = f"rank {number}: {format_size(rank.share_bytes)} of experts, {rank.placement}"
        if rank.placement == "streamed":
            line += f" through {format_size(rank.expert_bytes)}; {format_size(rank.bytes_read)} read"
        lines.append(line)
    return lines and [*lines, f"between ranks: {stats.exchanges:,} exchanges of {format_size(stats.exchanged_bytes)}"]
