"""Makes flags from the options' declarations, and reads what they give."""

import argparse
import json
import os
from argparse import BooleanOptionalAction
from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

from mlxmoe import files
from mlxmoe.errors import OptionError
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
    """One for each of the options that has any. A flag that is not given is None."""
    for option in fields(options):
        rule, text, default = option.metadata["rule"], option.metadata["help"], getattr(options(), option.name)
        if text is None or (only and option.name not in only):
            continue
        metavar, text = text.split(": ", 1) if text.partition(": ")[0].isupper() else (None, text)
        how: dict[str, Any] = {"action": "append" if rule.type is list else "store", "choices": rule.choices}
        how |= {"metavar": metavar or (None if rule.choices else "N"), "type": _PARSERS.get(rule.type, rule.type)}
        if "@FILE" in text:
            how["type"] = _or_from_file(how["type"], option.name)
        if rule.type is bool:
            how = {"action": "store_true", "default": None} if default is False else {"action": BooleanOptionalAction}
        if default:
            text += f" (default: {'on' if default is True else default})"
        parser.add_argument(f"--{option.name.replace('_', '-')}", *option.metadata["aliases"], help=text, **how)


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def _or_from_file(parse: Callable[[str], Any], name: str) -> Callable[[str], Any]:
    def parse_or_read(text: str) -> Any:
        try:
            return parse(read_text(text[1:], f"the {name}") if text.startswith("@") else text)
        except (OSError, OptionError, ValueError, TypeError, RecursionError) as error:
            raise argparse.ArgumentTypeError(f"cannot use {text!r:.60}: {error}") from None

    return parse_or_read


_PARSERS = {dict: json_object, list: str}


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
