"""The settings: built-in defaults, then the settings file, then flags."""

import difflib
import json
import os
import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import mlxmoe
from mlxmoe_chat import files

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DEFAULT_WIDTHS = {"bits": 8, "expert_bits": 4}
DEFAULT_DISK_CACHE = "10GB"
LAST_MODEL_FORMAT = {"format": "mlxmoe-last-model", "version": 1}
PROMPT_FORMATS = ("chatml", "gemma", "gemma4", "glmv", "granite", "llama", "llama3", "mistral")

# Name: type, and help.
WIDTHS: dict[str, tuple[type, str]] = {
    "bits": (int, "quantize to this width, once"),
    "expert_bits": (int, "the experts' own width"),
}
LOADING: dict[str, tuple[type, str]] = {
    "experts": (str, "auto, mapped or streamed"),
    "cache": (str, "memory for experts, such as 8GB"),
    "memory": (str, "cap on the whole process, such as 12GB"),
    "context": (int, "cap on the tokens of a chat"),
    "disk_cache": (str, f"disk space for computed prompts (default: {DEFAULT_DISK_CACHE}); 0 turns it off"),
    "kv_bits": (int, "quantize the key/value cache"),
    "direct_io": (bool, "bypass the system's file cache (default: when the model exceeds memory)"),
    "prefetch": (bool, "read the experts that the next layer will probably want"),
    "warm_start": (bool, "begin by reading the last run's hottest experts"),
    "io_threads": (int, "parallel reads of streamed experts"),
    "keep_awake": (bool, "keep the GPU's clock up while streamed decoding waits, which costs power"),
    "compile": (bool, "compile the mlx back end's stateless blocks for decoding"),
    "tuned": (bool, "use what `mlxmoe tune` has found for this model"),
    "threads": (int, "of the native kernels"),
    "backend": (str, "auto, mlx or native"),
    "dtype": (str, "of activations; float32 is the exact mode"),
}
SAMPLING: dict[str, tuple[type, str]] = {
    "temperature": (float, "default: the model's own, or 0.7"),
    "top_p": (float, "keep the likeliest tokens that add up to this"),
    "top_k": (int, "keep this many of the likeliest tokens"),
    "min_p": (float, "drop tokens less likely than this share of the best"),
    "repetition_penalty": (float, "above 1 discourages repeats"),
    "seed": (int, "makes replies repeatable"),
    "max_tokens": (int, "cap on a reply"),
    "min_tokens": (int, "do not stop before this many"),
    "speculate": (bool, "guess tokens from the context, and check several in a pass"),
    "stop": (list, "end a reply at this text; may be repeated"),
    "prompt_format": (str, f"instead of the chat template: {', '.join(PROMPT_FORMATS)} or a Jinja file"),
}
GENERAL: dict[str, tuple[type, str]] = {
    "model": (str, "a Hub id, folder or file (default: the model last used, or at first Granite 1B-A400M)"),
    "system": (str, "the system prompt"),
    "theme": (str, "such as textual-dark or textual-light"),
}
ALL = GENERAL | WIDTHS | LOADING | SAMPLING

# mlx-lm's, Ollama's and llama.cpp's names.
SPELLINGS = {
    "temp": "temperature",
    "system_prompt": "system",
    "num_ctx": "context",
    "ctx_size": "context",
    "num_predict": "max_tokens",
    "n_predict": "max_tokens",
    "repeat_penalty": "repetition_penalty",
}

# What a line that the parser refuses begins like, and the advice. The first that matches is given.
TOML_MISTAKES = {
    r"{\\rtf": "This is a rich text file. Save it as plain text; in TextEdit, use Format > Make Plain Text.",
    r"[^=]*=([\s\[]*[\u2018-\u201e\u00ab]|.*[\u2019\u201d]$)": "Use straight quotes, not curly ones.",
    "```": "Remove the lines of backticks, which are Markdown.",
    r"[^\"']*\xa0": "It has a no-break space, as text copied from a web page may. Type the line again.",
    r"[\w-]+(\s*:|\s+[^\s=])": "Write a setting as name = value.",
    r"[^=]*=\s*(#|$)": "The value is missing.",
    r"[^=]*=\s*(?i:true|false|yes|no|on|off)\s*(#|$)": "Write true or false, in lower case.",
    r"[^=]*=\s*(\.\d+|\d+\.|\d+,\d+)\s*(#|$)": "Write a number as 0.5 or 8192.",
    r'[^=]*=\s*"[^"]*\\[^"\\nt]': "A backslash in double quotes must be written twice.",
    r"[^=]*=\s*(\"[^\"]*|'[^']*)$": "The closing quote is missing. Text of several lines goes in three quotes.",
    r"[^=]*=\s*(?!true|false)[\w~/.]*[A-Za-z~/]": "Text needs quotes around it.",
}


@dataclass(frozen=True)
class ModelChoice:
    source: str
    widths: Mapping[str, int] = field(default_factory=dict)
    is_remembered: bool = False  # from the last run, rather than named by the user

    @property
    def short_name(self) -> str:
        return Path(self.source).name or self.source

    @property
    def lasting_source(self) -> str:
        """One that holds in any working folder."""
        return os.path.abspath(self.source) if os.path.exists(self.source) else self.source  # noqa: PTH100, PTH110


@dataclass(frozen=True)
class Settings:
    model: ModelChoice
    loading: Mapping[str, Any] = field(default_factory=dict)
    sampling: Mapping[str, Any] = field(default_factory=dict)
    system: str = ""
    theme: str = "textual-dark"
    raw: bool = False


def our_name(typed: str) -> str:
    """A setting's name, given in any case, as a flag, or as another program spells it."""
    name = typed.lower().lstrip("-").replace("-", "_")
    return SPELLINGS.get(name, name)


def unknown_setting(typed: str, known: Mapping[str, object]) -> str:
    name = our_name(typed)
    begun = [each for each in known if len(name) > 2 and each.startswith(name)]
    close = begun or difflib.get_close_matches(name, known, n=1, cutoff=0.7)
    advice = f"did you mean {close[0]}?" if close else f"choose from {', '.join(known)}."
    return f"there is no setting {typed!r}; {advice}"


def read_settings_file(path: Path | None) -> dict[str, Any]:
    """The usual file is optional; one that was asked for by name is not."""
    if path is None and not files.settings_file().exists():
        return {}
    path = path or files.settings_file()
    try:
        values = tomllib.loads(text := files.read_text(path))
    except tomllib.TOMLDecodeError as error:
        raise mlxmoe.Error(f"{path} is not valid TOML: {_explain(error, text)}") from None
    for name, value in values.items():
        if name not in ALL:
            where = "settings go at the top, not in a table; " if isinstance(value, dict) else ""
            raise mlxmoe.Error(f"In {path}, {where}{unknown_setting(name, ALL)}")
        if name in GENERAL and not isinstance(value, str):
            raise mlxmoe.Error(f"In {path}, {name} must be text in quotes, not {value!r}.")
    try:
        mlxmoe.check_options(**_among(values, WIDTHS | LOADING | SAMPLING))
    except mlxmoe.Error as error:
        raise mlxmoe.Error(f"In {path}, {error}") from None
    return values


def _explain(error: tomllib.TOMLDecodeError, text: str) -> str:
    """The parser's own words, the line that they are about, and advice if it is a usual mistake."""
    lines, place = text.rstrip().split("\n"), re.search(r"at line (\d+)", str(error))
    if place is None and "Unterminated" in str(error) and re.search("\"\"\"|'''", text):
        return f"{error}. A text in three quotes is never closed."
    line = lines[min(int(place[1]), len(lines)) - 1 if place else -1].strip()
    if "overwrite" in str(error):
        advice = "That setting is given twice."
    else:
        advice = next((advice for pattern, advice in TOML_MISTAKES.items() if re.match(pattern, line)), "")
    return f"{error}, in `{line[:80]}`. {advice}".rstrip()


def remember_model(choice: ModelChoice) -> None:
    content = LAST_MODEL_FORMAT | {"model": choice.lasting_source, "widths": dict(choice.widths)}
    with suppress(OSError):  # a home that cannot be written is reported when the chat is saved
        files.last_model_file().parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(files.last_model_file(), json.dumps(content).encode())


def last_model() -> ModelChoice | None:
    with suppress(OSError, ValueError, TypeError, KeyError, mlxmoe.Error):  # the next load writes it again
        content = json.loads(files.last_model_file().read_bytes())
        mlxmoe.check_options(**content["widths"])
        if LAST_MODEL_FORMAT.items() <= content.items() and isinstance(content["model"], str):
            return ModelChoice(content["model"], _among(content["widths"], WIDTHS), is_remembered=True)
    return None


def combine(*layers: Mapping[str, Any], last_used: ModelChoice | None = None) -> Settings:
    """Later layers win. Widths belong to the model that they came with, and never to the one last used."""
    values: dict[str, Any] = {"disk_cache": DEFAULT_DISK_CACHE}
    model = ModelChoice(DEFAULT_MODEL, DEFAULT_WIDTHS)
    for layer in layers:
        values |= layer
        if "model" in layer or _among(layer, WIDTHS):
            model = ModelChoice(layer.get("model", model.source), _among(layer, WIDTHS))
    if last_used and "model" not in values and not _among(values, WIDTHS):
        model = last_used
    mlxmoe.check_options(**_among(values, WIDTHS | LOADING | SAMPLING))
    others = {name: values[name] for name in ("system", "theme", "raw") if name in values}
    return Settings(model, _among(values, LOADING), _among(values, SAMPLING), **others)


def _among(values: Mapping[str, Any], names: Mapping[str, object]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}
