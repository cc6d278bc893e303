"""Where the app keeps its files, and how it reads those that people write."""

import os
import re
from pathlib import Path

import platformdirs

import mlxmoe

MAX_TEXT_BYTES = 1_000_000


def _place(default: Path, name: str) -> Path:
    home = os.environ.get("MLXMOE_HOME")
    return (Path(home).expanduser() if home else default) / name


def chats_folder() -> Path:
    return _place(platformdirs.user_data_path("mlxmoe"), "chats")


def settings_file() -> Path:
    return _place(platformdirs.user_config_path("mlxmoe"), "settings.toml")


def last_model_file() -> Path:
    return _place(platformdirs.user_data_path("mlxmoe"), "last-model.json")


def typed_path(text: str) -> Path:
    """A path as typed, or as a terminal inserts a dragged file: in quotes, or with backslashes before spaces."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    elif not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (Path's can raise)
        text = re.sub(r"\\(.)", r"\1", text)
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_text(path: Path | None) -> str:
    """The text of a file, or of standard input for None."""
    try:
        if path and path.exists() and not path.is_file():  # the window would wait for a pipe or a device
            raise mlxmoe.Error(f"{path} is not a file.")
        return mlxmoe.read_text(path, MAX_TEXT_BYTES)
    except (OSError, ValueError) as error:
        raise mlxmoe.Error(f"Cannot read {path or 'standard input'}: {getattr(error, 'strerror', error)}.") from None
