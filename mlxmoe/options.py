"""The options of loading and of generating, checked before any work starts."""

import difflib
import math
import os
import sys
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from pathlib import Path
from typing import Any, Self

from mlxmoe.errors import OptionError
from mlxmoe.progress import Report
from mlxmoe.sizes import parse_size
from mlxmoe.template_file import read_template

BITS = (2, 3, 4, 5, 6, 8)
PLACEMENTS = ("auto", "mapped", "streamed")
BACKENDS = ("auto", "mlx", "native")
DTYPES = ("float32", "float16", "bfloat16")
SWITCHES = (
    "direct_io", "prefetch", "warm_start", "early_submit", "low_priority_prefetch", "keep_awake",
    "large_command_buffers", "compile", "tuned",
)  # fmt: skip
PROMPT_FORMATS = ("chatml", "gemma", "gemma4", "glmv", "granite", "llama", "llama3", "mistral")


def is_whole(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if not is_whole(value) or not least <= value <= most:
        limit = f"of {least} or more" if most == math.inf else f"from {least} to {most}"
        raise OptionError(f"{name} must be a whole number {limit}, not {value!r}.")
    return int(value)


def check_names(given: Collection[str], known: Collection[str], what: str = "option") -> None:
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}."
            raise OptionError(f"Unknown {what} {name!r}; {hint}")


class _Options:
    given: frozenset[str] = frozenset()  # the names of those that the user chose

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Self:
        """None stands for an option's default."""
        check_names(keywords, [option.name for option in fields(cls)])  # type: ignore[arg-type]
        given = {name: value for name, value in keywords.items() if value is not None}
        options = cls(**given)
        options.given = frozenset(given)
        return options

    def _whole(self, name: str, least: int, most: float = math.inf) -> None:
        if getattr(self, name) is not None:
            setattr(self, name, whole_number(name, getattr(self, name), least, most))

    def _number(self, name: str, most: float = math.inf, zero: bool = True, least: float = 0) -> None:
        value = getattr(self, name)
        is_number = isinstance(value, Real) and not isinstance(value, bool)
        is_finite = is_number and abs(value) <= sys.float_info.max  # a whole number may be too large for a float
        if not is_finite or not least <= value <= most or (value == 0 and not zero):
            limit = (f"of {least} or more" if zero else "above 0") + (f", up to {most}" if most < math.inf else "")
            raise OptionError(f"{name} must be a number {limit}, not {value!r:.60}.")
        setattr(self, name, float(value))

    def _choice(self, name: str, choices: Sequence[object]) -> None:
        value = getattr(self, name)
        if value is not None and not (isinstance(value, str | Integral) and value in choices):
            raise OptionError(f"{name} must be one of {', '.join(map(str, choices))}, not {value!r}.")

    def _kind(self, name: str, fits: bool, wanted: str) -> None:
        if getattr(self, name) is not None and not fits:
            raise OptionError(f"{name} must be {wanted}, not {getattr(self, name)!r}.")


@dataclass
class LoadOptions(_Options):
    bits: int | None = None
    expert_bits: int | None = None
    experts: str = "auto"
    cache: int | None = None  # bytes
    memory: int | None = None  # bytes
    context: int | None = None
    kv_bits: int | None = None
    batch_size: int = 16
    conversations: int = 1
    io_threads: int = 8
    direct_io: bool | None = None
    prefetch: bool = True
    warm_start: bool = True
    early_submit: bool = True
    low_priority_prefetch: bool = True
    keep_awake: bool = True
    large_command_buffers: bool = True
    compile: bool = True
    tuned: bool = True
    threads: int | None = None
    on_progress: Report | None = None
    backend: str = "auto"
    dtype: str | None = None
    routers: str | os.PathLike[str] | None = None
    head_density: float = 1.0
    neuron_density: float | None = None

    def __post_init__(self) -> None:
        for name in ("bits", "expert_bits", "kv_bits"):
            self._choice(name, BITS)
            self._whole(name, 1)
        self._choice("experts", PLACEMENTS)
        self._choice("backend", BACKENDS)
        self._choice("dtype", DTYPES)
        self._whole("context", 1)
        self._whole("batch_size", 1, 256)
        self._whole("conversations", 1, 1024)
        self._whole("io_threads", 1, 256)
        self._whole("threads", 1, 256)
        self._kind("on_progress", callable(self.on_progress), "a function")
        for name in SWITCHES:
            self._kind(name, isinstance(getattr(self, name), bool), "True or False")
        for name in ("cache", "memory"):
            if getattr(self, name) is not None:
                setattr(self, name, parse_size(name, getattr(self, name)))
        self._kind("routers", isinstance(self.routers, str | os.PathLike) and self.routers != "", "a folder's path")
        for name in ("head_density", "neuron_density"):
            if getattr(self, name) is not None:
                self._number(name, most=1, zero=False)
                if getattr(self, name) < 1 and self.routers is None:
                    raise OptionError(f"{name} needs the routers option; `mlxmoe train-routers` makes them.")


@dataclass
class GenerationOptions(_Options):
    max_tokens: int | None = None
    min_tokens: int = 0
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logprobs: int | None = None
    seed: int | None = None
    stop: Sequence[str | int] = ()
    system: str | None = None
    raw: bool = False
    prompt_format: str | Path | None = None  # a name, or a Jinja file
    template_args: Mapping[str, Any] = field(default_factory=dict)
    on_progress: Report | None = None
    cancel: threading.Event | None = None

    def __post_init__(self) -> None:
        self._whole("max_tokens", 1)
        self._whole("min_tokens", 0, self.max_tokens or math.inf)
        self._whole("top_k", 0)
        self._whole("seed", 0, 2**64 - 1)
        self._number("temperature")
        self._number("top_p", most=1)
        self._number("min_p", most=1)
        self._number("repetition_penalty", zero=False)
        self._number("presence_penalty", least=-2, most=2)
        self._number("frequency_penalty", least=-2, most=2)
        self._whole("logprobs", 0, 20)
        self._check_prompt_format()
        self._kind("system", isinstance(self.system, str), "text")
        self._kind("raw", isinstance(self.raw, bool), "True or False")
        self._kind("template_args", isinstance(self.template_args, Mapping), "a dictionary")
        self._kind("on_progress", callable(self.on_progress), "a function")
        self._kind("cancel", hasattr(self.cancel, "is_set"), "a threading.Event")
        stops = [self.stop] if isinstance(self.stop, str | Integral) else self.stop
        fits = isinstance(stops, Collection) and all(is_whole(s) or (isinstance(s, str) and s) for s in stops)
        self._kind("stop", fits, "a list of token ids and non-empty strings")
        self.stop = [stop if isinstance(stop, str) else int(stop) for stop in stops]

    def _check_prompt_format(self) -> None:
        given = self.prompt_format
        self._kind("prompt_format", isinstance(given, str | os.PathLike), "a format's name or a Jinja file's path")
        if given is None or given in PROMPT_FORMATS:
            return
        self.prompt_format = path = Path(os.path.expanduser(given))  # noqa: PTH111 (Path's can raise)
        if isinstance(given, str) and not {"/", "."} & set(given) and not os.path.isfile(path):  # noqa: PTH113
            raise OptionError(f"prompt_format must be {', '.join(PROMPT_FORMATS)} or a Jinja file, not {given!r}.")
        read_template(path)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < 1e-6 or self.top_p == 0


def check_options(**options: Any) -> None:
    """Raise an `Error` unless these are valid options of `load` or `generate`. It loads nothing, and is instant."""
    kinds: dict[type[_Options], list[str]] = {
        kind: [option.name for option in fields(kind)] for kind in (LoadOptions, GenerationOptions)
    }
    check_names(options, [name for names in kinds.values() for name in names])
    for kind, names in kinds.items():
        kind.from_keywords({name: value for name, value in options.items() if name in names})
