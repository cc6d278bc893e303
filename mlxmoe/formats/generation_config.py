"""What a model's makers recommend for generating. People edit the file by hand, so any value may be odd."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from mlxmoe.errors import OptionError
from mlxmoe.options import check_options, is_whole
from mlxmoe.progress import Progress, Report

DEFAULT_TEMPERATURE = 0.7
SAMPLING_OPTIONS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


def recommended_sampling(config: Mapping[str, Any], source: object, report: Report) -> dict[str, Any]:
    """Options that are sure to be valid, since they are added to every request. Warns of each that is dropped."""

    def drop(name: str, reason: object) -> None:
        report(Progress("warning", f"The {name} in the generation config of {source} is ignored: {reason}"))

    for token in _listed(config.get("eos_token_id")):
        if not end_tokens(token):
            drop("eos_token_id", f"{token!r:.60} is not a token id.")
    do_sample = str(config.get("do_sample")).lower()
    if do_sample in ("false", "0"):
        return {"temperature": 0.0}
    if do_sample not in ("true", "1", "none"):
        drop("do_sample", f"it must be true or false, not {config['do_sample']!r:.60}.")
    options: dict[str, Any] = {"temperature": DEFAULT_TEMPERATURE}
    for name in SAMPLING_OPTIONS:
        value = _as_number(config.get(name), whole=name == "top_k")
        if value is None or (name, value) == ("top_k", -1):  # how some say "off"
            continue
        try:
            check_options(**{name: value})
            options[name] = value
        except OptionError as error:
            drop(name, error)
    return options


def end_tokens(stated: Any) -> list[int]:
    """The token ids in an `eos_token_id`, which is one or a list."""
    numbers = (_as_number(token, whole=True) for token in _listed(stated))
    return [number for number in numbers if is_whole(number) and 0 <= number < 2**31]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _as_number(value: Any, whole: bool) -> Any:
    """The number that "0.6" or 20.0 plainly means. Anything else is returned as it is."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = float(value)
    return int(value) if whole and isinstance(value, float) and value.is_integer() else value
