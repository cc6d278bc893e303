"""Free a download, a converted copy or the disk cache of prompts. It shows the size, and asks first."""

import argparse
import json
import sys
from pathlib import Path

from mlxmoe.errors import OptionError
from mlxmoe.sizes import format_size

MOST_LISTED = 5  # of the files that are kept


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("source", nargs="?", metavar="MODEL", help="a name from `mlxmoe models`, or a unique part of one")
    what.add_argument("--disk-cache", action="store_true", help="the prompts that the chat and the server have cached")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask; MODEL must then be a whole name")


def run(arguments: argparse.Namespace) -> int:
    from mlxmoe.convert import copies
    from mlxmoe.hub import removal

    plan = None
    if arguments.disk_cache:
        name = "disk cache"
        what = "the disk cache of prompts"
        size = removal.disk_cache_size()
    else:
        plan = removal.plan_removal(arguments.source, needs_whole_name=arguments.yes)
        name = plan.entry.name
        what = f"{name} from the Hugging Face cache" if plan.entry.reference else f"the converted copy {name}"
        size = plan.size_bytes
        for copy in copies.stale_copies_of(plan.entry.path):
            print(f"warning: {copy} is a copy of an earlier version, and stays so once this has gone.", file=sys.stderr)
    if not (arguments.yes or _agrees(f"Remove {what}, and free {format_size(size)}?")):
        print("Nothing was removed.", file=sys.stderr)
        return 1
    if plan:
        size = removal.remove(plan)
    else:
        removal.clear_disk_cache()
    if arguments.json:
        print(json.dumps({"removed": name, "size_bytes": size}))
    else:
        print(f"Removed {what}, and freed {format_size(size)}.", file=sys.stderr)
    if plan:
        _mention_kept(plan.kept)
    return 0


def _mention_kept(files: list[Path]) -> None:
    for file in files[:MOST_LISTED]:
        print(f"Kept {file}, which is your own.", file=sys.stderr)
    if len(files) > MOST_LISTED:
        print(f"Kept {len(files) - MOST_LISTED:,} more of your own files.", file=sys.stderr)


def _agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline(100)
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if not answer:
        raise OptionError("There was no answer, so nothing was removed. Give --yes to remove it without being asked.")
    return answer.strip().lower() in (b"y", b"yes")
