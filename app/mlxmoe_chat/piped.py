"""Reads the text that is piped to the chat."""

import io
import select
import sys

from mlxmoe_chat import files

SILENT_SECONDS = 3  # after which the user is told what the command waits for


def read_standard_input() -> str:
    try:
        data = sys.stdin.buffer.read(files.MAX_TEXT_BYTES + 1)
    except OSError:  # nohup leaves it open only for writing
        return ""
    return files.as_text(data, "Standard input").removesuffix("\n")


def after_piped_text(prompt: str) -> str:
    """The prompt, after any piped text and a blank line, as in `mlxmoe generate`."""
    if sys.stdin.isatty():
        return prompt
    if not _is_ready(SILENT_SECONDS):
        print("Waiting for standard input, which joins the prompt. To do without, add: < /dev/null", file=sys.stderr)
    piped = read_standard_input()
    return f"{piped}\n\n{prompt}" if piped.strip() else prompt


def _is_ready(seconds: float) -> bool:
    """True if standard input has bytes to give, or has ended, within this time."""
    try:
        return bool(select.select([sys.stdin], [], [], seconds)[0])
    except io.UnsupportedOperation:  # a stream in memory
        return True
