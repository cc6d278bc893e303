"""Free a download, a converted copy or the disk cache of prompts. It shows the size, and asks first."""

import argparse
import json
import sys
from functools import partial

from mlxmoe.errors import OptionError
from mlxmoe.sizes import format_size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("source", nargs="?", metavar="MODEL", help="a name from `mlxmoe models`, or a unique part of one")
    what.add_argument("--disk-cache", action="store_true", help="the prompts that the chat and the server have cached")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")


def run(arguments: argparse.Namespace) -> int:
    from mlxmoe.formats import removal

    if arguments.disk_cache:
        name, what, size = "disk cache", "the disk cache of prompts", removal.disk_cache_size()
        remove = partial(removal.clear_disk_cache)
    else:
        plan = removal.plan_removal(arguments.source)
        name, size, remove = plan.entry.name, plan.size_bytes, partial(removal.remove, plan)
        what = f"{name} from the Hugging Face cache" if plan.entry.reference else f"the converted copy {name}"
    if not (arguments.yes or _agrees(f"Remove {what}, and free {format_size(size)}?")):
        print("Nothing was removed.", file=sys.stderr)
        return 1
    remove()
    if arguments.json:
        print(json.dumps({"removed": name, "size_bytes": size}))
    else:
        print(f"Removed {what}, and freed {format_size(size)}.", file=sys.stderr)
    return 0


def _agrees(question: str) -> bool:
    print(f"{question} [y/N] ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.buffer.readline(100)
    if not (answer and sys.stdin.isatty()):
        print(file=sys.stderr)
    if not answer:
        raise OptionError("There was no answer, so nothing was removed. Give --yes to remove it without being asked.")
    return answer.strip().lower() in (b"y", b"yes")
