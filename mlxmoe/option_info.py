"""Describes the options to programs that offer them to their own users, as our commands and the chat do."""

import argparse
import json
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, fields
from typing import Any

from mlxmoe.options import GenerationOptions, LoadOptions, Options


@dataclass(frozen=True)
class Option:
    """One option of `load` or `generate`."""

    name: str
    help: str
    type: type  # of its value on a command line; a list's flag is repeated, and a dictionary is JSON
    default: Any = None
    choices: Sequence[object] | None = None
    names: Sequence[str] = ()  # values with a meaning of their own, where any other is a path
    metavar: str | None = None  # what a flag's help calls its value
    aliases: Sequence[str] = ()  # other flags for it
    has_flag: bool = True

    @property
    def help_with_default(self) -> str:
        if not self.default:
            return self.help
        return f"{self.help} (default: {'on' if self.default is True else self.default})"

    def add_flag(self, parser: argparse.ArgumentParser, parse: Callable[[str], Any] | None = None) -> None:
        """Adds this option's flag to a parser. Its value is None unless the flag is given."""
        how: dict[str, Any]
        if self.type is not bool:
            how = {
                "action": "append" if self.type is list else "store",
                "type": parse or self.parser,
                "choices": self.choices,
                "metavar": self.metavar or (None if self.choices else "N"),
            }
        elif self.default is False:
            how = {"action": "store_true", "default": None}
        else:
            how = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(f"--{self.name.replace('_', '-')}", *self.aliases, help=self.help_with_default, **how)

    @property
    def parser(self) -> Callable[[str], Any]:
        """The function that reads a flag's value."""
        if self.type is dict:
            return json_object
        return str if self.type is list else self.type


def json_object(text: str) -> dict[str, Any]:
    return dict(json.loads(text))


def options_of(kind: type[Options]) -> list[Option]:
    return [_described(declared) for declared in fields(kind)]


def _described(declared: Field[Any]) -> Option:
    rule = declared.metadata["rule"]
    text = declared.metadata["help"]
    metavar, _, rest = text.partition(": ")
    has_metavar = metavar.isupper()
    return Option(
        name=declared.name,
        help=rest if has_metavar else text,
        type=rule.type,
        default=declared.default_factory(),  # type: ignore[operator]
        choices=rule.choices,
        names=rule.names,
        metavar=metavar if has_metavar else None,
        aliases=declared.metadata["aliases"],
        has_flag=declared.metadata["has_flag"],
    )


def list_options() -> dict[str, Option]:
    """Every option of `load` and `generate`, by its name. It loads nothing, and is instant."""
    return {option.name: option for kind in (LoadOptions, GenerationOptions) for option in options_of(kind)}
