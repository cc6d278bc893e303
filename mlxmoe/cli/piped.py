"""Reads the text that is piped to a command which has a prompt already."""

import fcntl
import io
import os
import select
import sys

from mlxmoe.cli import flags
from mlxmoe.errors import OptionError

SILENT_SECONDS = 3  # after which the user is told what the command waits for


def piped_text() -> str:
    """All of standard input, however slowly it comes. It is empty if that is a terminal, or closed."""
    if not _is_readable() or sys.stdin.isatty():
        return ""
    if "MLX_RANK" in os.environ:  # mlx.launch keeps the pipe open for good, so its end cannot be waited for
        if _is_ready(0) and os.read(sys.stdin.fileno(), 4096).strip():
            raise OptionError("Under mlx.launch, standard input cannot join the prompt. Put it all in --prompt-file.")
        return ""
    if not _is_ready(SILENT_SECONDS):
        print("Waiting for standard input, which joins the prompt. To do without, add: < /dev/null", file=sys.stderr)
    return flags.read_text(None, "the prompt")


def _is_readable() -> bool:
    """Whether standard input is open for reading. `nohup` may open it only for writing."""
    if sys.stdin is None or not sys.stdin.readable():
        return False
    try:
        return fcntl.fcntl(sys.stdin, fcntl.F_GETFL) & os.O_ACCMODE != os.O_WRONLY
    except io.UnsupportedOperation:  # a stream in memory
        return True


def _is_ready(seconds: float) -> bool:
    """Whether standard input has bytes to give, or has ended, within this time."""
    try:
        return bool(select.select([sys.stdin], [], [], seconds)[0])
    except io.UnsupportedOperation:  # a stream in memory
        return True
