"""Finds the models that are already on this machine. Other programs' folders are only read."""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from mlxmoe.architectures.skeleton import model_classes
from mlxmoe.errors import Error
from mlxmoe.files import cache_folder
from mlxmoe.formats import folders, huggingface, ollama
from mlxmoe.formats.config import read_config, read_json
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.reader import architecture_of, is_gguf, read_container
from mlxmoe.formats.gguf.variants import models_among
from mlxmoe.formats.recipe import Recipe
from mlxmoe.formats.reference import Reference, revisions_in, snapshot_in
from mlxmoe.formats.source import RECORD


@dataclass(frozen=True)
class LocalModel:
    name: str
    source: str  # for `load`
    origin: str  # "Hugging Face", "LM Studio", "Ollama", or "mlxmoe" for a converted copy
    size_bytes: int


Candidate = Callable[[], LocalModel | None]


def list_models() -> list[LocalModel]:
    """Those that are whole, and of a format and an architecture that we open."""
    found = []
    for candidate in (*_converted(), *_hugging_face(), *_lm_studio(), *_ollama()):
        try:
            model = candidate()
        except (Error, OSError):  # not a model, or not one of ours to explain
            continue
        if model:
            found.append(model)
    return found


def _folder_model(folder: Path, name: str, origin: str, source: str | None = None) -> LocalModel | None:
    config = read_config(folder)
    folders.refuse_draft_head(config, folder)
    model_classes(config)
    size = sum((folder / shard).stat().st_size for shard in huggingface.shard_names(folder))
    return LocalModel(name, source or str(folder), origin, size) if size else None


def _file_model(path: Path, name: str, origin: str, source: str | None = None) -> LocalModel | None:
    if not is_gguf(path):
        return None
    container = read_container(path)
    architecture_of(Metadata(path, container.metadata))
    size = sum(part.stat().st_size for part in container.files)
    return LocalModel(name, source or str(path), origin, size) if container.tensors else None


def _converted() -> Iterator[Candidate]:
    def copy(folder: Path) -> LocalModel:
        record = read_json(folder / RECORD)
        size = sum((folder / name).stat().st_size for name in folders.file_names(folder))
        recipe = Recipe(record.get("bits"), record.get("expert_bits"))
        name = f"{record.get('source', folder.name)}, {'in part ' if record.get('partial') else ''}as {recipe}"
        return LocalModel(name, str(folder), "mlxmoe", size)

    for folder in sorted(cache_folder("models").glob("[!.]*")):
        yield partial(copy, folder)


def _models_in(folder: Path, depth: int) -> list[str]:
    """The GGUF ones."""
    with suppress(OSError):
        return models_among(folders.file_names(folder, depth))
    return []


def _hugging_face() -> Iterator[Candidate]:
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        repo, seen = folder.name.removeprefix("models--").replace("--", "/"), set()
        for revision in revisions_in(folder):
            snapshot, place = snapshot_in(folder, revision), Reference(repo, revision).place
            if snapshot is None:
                continue
            # Revisions that differ only in such as a README share their weights, and are listed once.
            if (weights := frozenset(map(os.path.realpath, snapshot.glob("*.safetensors")))) not in seen:
                seen.add(weights)
                yield partial(_folder_model, snapshot, place, "Hugging Face", place if "/" in repo else None)
            for name in _models_in(snapshot, folders.MAX_DEPTH):
                if (weights := frozenset([os.path.realpath(snapshot / name)])) not in seen:
                    seen.add(weights)
                    yield partial(_file_model, snapshot / name, f"{place}:{name}", "Hugging Face", f"{place}:{name}")


def _lm_studio_roots() -> list[Path]:
    """LM Studio's home can be moved, and its settings can put the models elsewhere again."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.append(Path((Path.home() / ".lmstudio-home-pointer").read_text().strip()))
    roots = [home / "models" for home in homes]
    for home in homes:
        with suppress(Error, ValueError, RuntimeError):
            roots.append(Path(str(read_json(home / "settings.json").get("downloadsFolder"))).expanduser())
    found = (root for root in roots if root.is_absolute() and os.path.isdir(root))  # noqa: PTH112 (Path's can raise)
    return list({root.resolve(): root for root in found}.values())


def _lm_studio() -> Iterator[Candidate]:
    """A model is at OWNER/NAME, or a folder deeper."""
    for root in _lm_studio_roots():
        for folder in sorted([*root.glob("*/*/"), *root.glob("*/*/*/")]):
            if not folders.is_hidden(place := os.path.relpath(folder, root)):
                yield partial(_folder_model, folder, place, "LM Studio")
                for name in _models_in(folder, depth=0):
                    yield partial(_file_model, folder / name, f"{place}/{name}", "LM Studio")


def _ollama() -> Iterator[Candidate]:
    def model(manifest: Path) -> LocalModel | None:
        return _file_model(ollama.model_file(manifest), ollama.name_of(manifest), "Ollama")

    for manifest in ollama.manifests():
        yield partial(model, manifest)
