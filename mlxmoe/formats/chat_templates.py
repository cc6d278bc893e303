"""Reads and writes the files in which a model folder keeps its chat templates."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from mlxmoe.errors import CheckpointError
from mlxmoe.files import decode_text
from mlxmoe.formats.config import read_json, write_json
from mlxmoe.formats.folders import is_hidden
from mlxmoe.formats.safetensors import refuse_lfs_pointer

Templates = dict[str, str]  # Jinja by name; transformers takes tool_use when there are tools, and otherwise default

DEFAULT_FILE = "chat_template.jinja"
NAMED_FOLDER = "additional_chat_templates"
# Older versions of transformers saved templates in these. The last two are a multimodal model's processor's.
CONFIGS = ("tokenizer_config.json", "chat_template.json", "processor_config.json")


def named_files(names: Iterable[str]) -> list[str]:
    """The files of named templates, among these paths within a model's folder."""
    return sorted(name for name in names if Path(name).parent == Path(NAMED_FOLDER) and _is_template(Path(name)))


def read_templates(folder: Path) -> Templates:
    """A folder's templates, from the first place that has any. Later places are asked only for a missing default."""
    found: Templates = {}
    for templates in _templates_of_each_place(folder):
        found = templates | found
        if "default" in found:
            break
    return found


def write_templates(templates: Templates, folder: Path) -> None:
    """Saves them where transformers' tokenizers, and so mlx-lm, look."""
    if list(templates) == ["default"]:
        (folder / DEFAULT_FILE).write_text(templates["default"], "utf-8")
    elif templates:  # in the config, since a name need not be fit for a file
        listed = [{"name": name, "template": text} for name, text in templates.items()]
        path = folder / "tokenizer_config.json"
        write_json(path, read_json(path) | {"chat_template": listed})


def _is_template(path: Path) -> bool:
    return path.suffix == ".jinja" and not is_hidden(path.name)


def _templates_of_each_place(folder: Path) -> Iterator[Templates]:
    paths = {path.stem: path for path in sorted((folder / NAMED_FOLDER).glob("*")) if _is_template(path)}
    if (folder / DEFAULT_FILE).is_file():
        paths["default"] = folder / DEFAULT_FILE
    yield {name: _read(path) for name, path in paths.items()}
    for name in CONFIGS:
        yield _by_name(read_json(folder / name).get("chat_template"), folder / name)


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data)
        return decode_text(data)
    except (OSError, ValueError) as error:
        raise CheckpointError(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None


def _by_name(stated: Any, path: Path) -> Templates:
    """A config's `chat_template` is one template, a list of named ones, or a dictionary of them."""
    if not stated:
        return {}
    if isinstance(stated, str):
        return {"default": stated}
    if isinstance(stated, list) and all(isinstance(each, dict) for each in stated):
        stated = {str(each.get("name")): each.get("template") for each in stated}
    if not isinstance(stated, dict) or not all(isinstance(text, str) for text in stated.values()):
        raise CheckpointError(
            f"The chat_template in {path} is neither text nor a list of named templates. Fix it, or download it again."
        )
    return stated
