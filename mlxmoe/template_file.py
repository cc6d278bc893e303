"""Reads the Jinja file that `prompt_format` may name."""

from pathlib import Path

from mlxmoe.errors import OptionError
from mlxmoe.files import read_text

MAX_BYTES = 1_000_000


def read_template(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise ValueError("it is not a file")
        text = read_text(path, MAX_BYTES)
        if path.suffix.lower() == ".json":
            raise ValueError("it is JSON; save the value of its chat_template in a file of its own")
        if text.startswith("{\\rtf"):
            raise ValueError("it is rich text; save it as plain text")
        if "messages" not in text:
            raise ValueError("it never uses `messages`, so it would leave out the conversation")
    except (OSError, ValueError) as error:
        raise OptionError(
            f"Cannot use {path} as the prompt_format: {getattr(error, 'strerror', error)}. Fix it, or give another."
        ) from None
    return text
