"""Reads the text that is piped to a command which has a prompt already."""

import fcntl
import io
import os
import select
import sys

from mlxmoe.errors import OptionError
from mlxmoe.files import read_text

SILENT_SECONDS = 3  # after which the user is told what the command waits for


def with_piped_text(prompt: str, most: int) -> str:
    """A prompt after the text that is piped to this process, of up to `most` bytes, and a blank line.

    A pipe is waited for, however slowly it comes. With none, or only spaces in it, the prompt stays as it is.
    """
    piped = _piped_text(most)
    return piped.removesuffix("\n") + "\n\n" + prompt if piped.strip() else prompt


def _piped_text(most: int) -> str:
    if not _is_readable() or sys.stdin.isatty():
        return ""
    if "MLX_RANK" in os.environ:  # mlx.launch keeps the pipe open for good, so its end cannot be waited for
        if _is_ready(0) and os.read(sys.stdin.fileno(), 4096).strip():
            raise OptionError("Under mlx.launch, standard input cannot join the prompt. Put it all in --prompt-file.")
        return ""
    if not _is_ready(SILENT_SECONDS):
        print("Waiting for standard input, which joins the prompt. To do without, add: < /dev/null", file=sys.stderr)
    try:
        return read_text(None, most)
    except ValueError as error:
        raise OptionError(f"Cannot read the prompt from standard input: {error}.") from None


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
