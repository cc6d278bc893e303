"""Finds the models that are already on this machine. Other programs' folders are only read."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from huggingface_hub import constants

from mlxmoe.architectures.skeleton import model_classes
from mlxmoe.errors import Error
from mlxmoe.files import cache_folder
from mlxmoe.formats import hub, huggingface
from mlxmoe.formats.config import read_config, read_json
from mlxmoe.formats.copies import RECORD
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.reader import architecture_of, is_gguf, read_container
from mlxmoe.formats.gguf.variants import models_among
from mlxmoe.formats.recipe import Recipe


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
    model_classes(read_config(folder))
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
        name = f"{record.get('source', folder.name)}, as {Recipe(record.get('bits'), record.get('expert_bits'))}"
        return LocalModel(name, str(folder), "mlxmoe", sum(path.stat().st_size for path in folder.iterdir()))

    for folder in sorted(cache_folder("models").glob("[!.]*")):
        yield partial(copy, folder)


def _hugging_face() -> Iterator[Candidate]:
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/")
        if snapshot := hub.cached_snapshot(repo):
            yield partial(_folder_model, snapshot, repo, "Hugging Face", repo if "/" in repo else None)
            for name in models_among(hub.file_names(snapshot)):
                yield partial(_file_model, snapshot / name, f"{repo}:{name}", "Hugging Face", f"{repo}:{name}")


def _lm_studio() -> Iterator[Candidate]:
    for root in (Path.home() / ".lmstudio/models", Path.home() / ".cache/lm-studio/models"):
        for folder in sorted(root.glob("*/*")):
            yield partial(_folder_model, folder, os.path.relpath(folder, root), "LM Studio")
            for name in models_among([path.name for path in folder.glob("*")]):
                yield partial(_file_model, folder / name, os.path.relpath(folder / name, root), "LM Studio")


def _ollama() -> Iterator[Candidate]:
    """A manifest at manifests/HOST/OWNER/NAME/TAG names the model's file among the blobs."""
    root = Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama/models")

    def model(manifest: Path) -> LocalModel | None:
        name = f"{manifest.parts[-3]}/{manifest.parts[-2]}:{manifest.name}".removeprefix("library/")
        layers = read_json(manifest).get("layers")
        for layer in layers if isinstance(layers, list) else ():
            if isinstance(layer, dict) and layer.get("mediaType") == "application/vnd.ollama.image.model":
                return _file_model(root / "blobs" / str(layer.get("digest")).replace(":", "-"), name, "Ollama")
        return None

    for manifest in sorted(root.glob("manifests/*/*/*/*")):
        yield partial(model, manifest)
