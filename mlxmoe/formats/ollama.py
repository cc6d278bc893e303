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


def model_file(manifest: Path) -> Path:
    """The GGUF blob. A projector, a template and so on are layers of other types."""
    stated = read_json(manifest).get("layers")
    layers = [layer for layer in stated if isinstance(layer, dict)] if isinstance(stated, list) else []
    kinds = [str(layer.get("mediaType")).removeprefix("application/vnd.ollama.image.") for layer in layers]
    if "model" not in kinds:
        problem = (
            "is in Ollama's MLX format, a blob for each tensor, which is not supported"
            if "tensor" in kinds
            else "has no weights on this machine"
        )
        raise CheckpointError(f"{name_of(manifest)} {problem}. Use a GGUF tag of it, or a copy from the Hub.")
    blob = manifest.parents[4] / "blobs" / str(layers[kinds.index("model")].get("digest")).replace(":", "-")
    if not os.path.isfile(blob):  # noqa: PTH113 (Path's raises on a name that is too long)
        raise CheckpointError(f"{blob} is missing. Run `ollama pull {name_of(manifest)}`.")
    return blob
