"""Ollama's store, where a manifest at manifests/HOST/OWNER/NAME/TAG names a model's files among the blobs."""

import os
from pathlib import Path

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.config import read_json


def manifests() -> list[Path]:
    root = Path(os.environ.get("OLLAMA_MODELS") or Path.home() / ".ollama/models")
    return sorted(root.glob("manifests/*/*/*/[!.]*"))


def is_manifest(path: Path) -> bool:
    return len(path.parents) > 4 and path.parents[3].name == "manifests" and (path.parents[4] / "blobs").is_dir()


def name_of(manifest: Path) -> str:
    return f"{manifest.parts[-3]}/{manifest.parts[-2]}:{manifest.name}".removeprefix("library/")


def _layers(manifest: Path) -> list[tuple[str, Path]]:
    """The kind of each, and its blob."""
    stated, folder = read_json(manifest).get("layers"), manifest.parents[4] / "blobs"
    layers = [layer for layer in stated if isinstance(layer, dict)] if isinstance(stated, list) else []
    return [
        (
            str(layer.get("mediaType")).removeprefix("application/vnd.ollama.image."),
            folder / str(layer.get("digest")).replace(":", "-"),
        )
        for layer in layers
    ]


def blobs(manifest: Path) -> list[Path]:
    """Those that hold the model's weights."""
    return [blob for kind, blob in _layers(manifest) if kind in ("model", "tensor")]


def model_file(manifest: Path) -> Path:
    """The GGUF blob. A projector, a template and so on are layers of other types."""
    layers = dict(reversed(_layers(manifest)))
    if "model" not in layers:
        problem = (
            "is in Ollama's MLX format, a blob for each tensor, which is not supported"
            if "tensor" in layers
            else "has no weights on this machine"
        )
        raise CheckpointError(f"{name_of(manifest)} {problem}. Use a GGUF tag of it, or a copy from the Hub.")
    if not os.path.isfile(blob := layers["model"]):  # noqa: PTH113 (Path's raises on a name that is too long)
        raise CheckpointError(f"{blob} is missing. Run `ollama pull {name_of(manifest)}`.")
    return blob
