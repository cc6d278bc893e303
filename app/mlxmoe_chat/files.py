"""Where the app keeps its files, and how it reads those that people write."""

import os
import re
from pathlib import Path

import platformdirs
from rich.filesize import decimal

import mlxmoe

MAX_TEXT_BYTES = 1_000_000
TEMPORARY_PREFIX = ".saving-"


def _place(default: Path, name: str) -> Path:
    home = os.environ.get("MLXMOE_HOME")
    return (Path(home).expanduser() if home else default) / name


def chats_folder() -> Path:
    return _place(platformdirs.user_data_path("mlxmoe"), "chats")


def settings_file() -> Path:
    return _place(platformdirs.user_config_path("mlxmoe"), "settings.toml")


def last_model_file() -> Path:
    return _place(platformdirs.user_data_path("mlxmoe"), "last-model.json")


def write_atomically(path: Path, data: bytes) -> None:
    temporary = path.with_name(f"{TEMPORARY_PREFIX}{os.getpid()}")
    try:
        with temporary.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def typed_path(text: str) -> Path:
    """A path as typed, or as a terminal inserts a dragged file: in quotes, or with backslashes before spaces."""
    text = text.strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        text = text[1:-1]
    elif not os.path.exists(os.path.expanduser(text)):  # noqa: PTH110, PTH111 (Path's can raise)
        text = re.sub(r"\\(.)", r"\1", text)
    return Path(os.path.expanduser(text))  # noqa: PTH111


def read_text(path: Path) -> str:
    try:
        if path.exists() and not path.is_file():
            raise mlxmoe.Error(f"{path} is not a file.")
        with path.open("rb") as file:
            return as_text(file.read(MAX_TEXT_BYTES + 1), str(path))
    except (OSError, ValueError) as error:
        raise mlxmoe.Error(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def as_text(data: bytes, name: str) -> str:
    if len(data) > MAX_TEXT_BYTES:
        raise mlxmoe.Error(f"{name} is too large: the limit is {decimal(MAX_TEXT_BYTES)}. Use a part of it.")
    try:
        return mlxmoe.decode_text(data)
    except ValueError as error:
        raise mlxmoe.Error(f"Cannot read {name}: {error}.") from None
