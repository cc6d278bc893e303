"""Makes flags from the options' declarations, and reads what they give."""

import argparse
import os
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from mlxmoe import files
from mlxmoe.errors import OptionError
from mlxmoe.option_info import options_of
from mlxmoe.options import LoadOptions, Options

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_WIDTHS = {"bits": 8, "expert_bits": 4}
MAX_BYTES = 16_000_000  # of text; several times the longest context
_FILE_SUFFIXES = (
    ".gguf",
    ".ggml",
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".npz",
    ".onnx",
    ".json",
    ".zip",
    ".tar",
    ".gz",
)


def add_flags(parser: argparse.ArgumentParser, options: type[Options], *only: str) -> None:
    """Adds a flag for each of these options that has one, or for `only` some. A flag that is not given is None."""
    for option in options_of(options):
        if option.has_flag and (not only or option.name in only):
            option.add_flag(parser, _or_from_file(option.parser, option.name) if "@FILE" in option.help else None)


def _or_from_file(parse: Callable[[str], Any], name: str) -> Callable[[str], Any]:
    def parse_or_read(text: str) -> Any:
        try:
            return parse(read_text(text[1:], f"the {name}") if text.startswith("@") else text)
        except (OSError, OptionError, ValueError, TypeError, RecursionError) as error:
            raise argparse.ArgumentTypeError(f"cannot use {text!r:.60}: {error}") from None

    return parse_or_read


def add_load_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", help="a Hub id, folder or file (default: Granite 1B-A400M with 4-bit experts)")
    add_flags(parser, LoadOptions)


def given(arguments: argparse.Namespace, options: type) -> dict[str, Any]:
    """The flags that were given, of those named after this class's fields."""
    values = {option.name: getattr(arguments, option.name, None) for option in fields(options)}
    return {name: value for name, value in values.items() if value is not None}


def model_and_options(arguments: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    options = given(arguments, LoadOptions)
    if arguments.model is not None:
        return arguments.model, options
    return DEFAULT_MODEL, options if options.keys() & DEFAULT_WIDTHS else DEFAULT_WIDTHS | options


def read_text(path: str | None, what: str, most: int = MAX_BYTES, keeps_bad_bytes: bool = False) -> str:
    """None stands for standard input."""
    try:
        return files.read_text(path, most, keeps_bad_bytes)
    except ValueError as error:
        raise OptionError(f"Cannot read {what} from {'standard input' if path is None else path}: {error}.") from None


def folder_to_write(name: str, contents: str) -> Path:
    """The path of a folder that a command makes. A name that asks for some kind of file is refused."""
    path = Path(os.path.expanduser(name))  # noqa: PTH111 (Path's can raise)
    if path.suffix.lower() in _FILE_SUFFIXES:
        raise OptionError(
            f"This command writes a folder with {contents}, and cannot write a {path.suffix} file. "
            f"Name a folder, such as {path.with_suffix('')}."
        )
    return path.resolve()
