"""Where models lie on this machine, and what they are called. No model is opened, and nothing is written."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import constants

from mlxmoe.errors import CheckpointError, Error
from mlxmoe.files import cache_folder
from mlxmoe.formats import adapters, folders
from mlxmoe.formats.config import Config, read_json
from mlxmoe.formats.gguf.variants import models_among
from mlxmoe.hub import ollama
from mlxmoe.hub.reference import Reference, revisions_in, snapshot_in

RECORD = "mlxmoe.json"  # in each converted copy; docs/formats.md describes it
HUB = "Hugging Face"
COPY = "mlxmoe"
LM_STUDIO = "LM Studio"
OLLAMA = "Ollama"


@dataclass(frozen=True)
class Entry:
    """A model's name and place, in one of the stores on this machine."""

    name: str
    origin: str
    path: Path  # a folder, a GGUF file, or an Ollama manifest
    reference: Reference | None = None  # of a download

    @property
    def source(self) -> str:
        return self.name if self.reference else str(self.path)


def entries() -> list[Entry]:
    """Every model in every store. Where two would share a name, the later goes by its path."""
    found: dict[str, Entry] = {}
    for entry in (*_downloads(), *_copies(), *_lm_studio(), *_ollama()):
        name = str(entry.path) if entry.name in found else entry.name
        found[name] = replace(entry, name=name)
    return list(found.values())


def named(name: str, among: list[Entry]) -> Entry | None:
    """The entry with exactly this name. As in Ollama, the tag `latest` may be left out."""
    return next((entry for entry in among if entry.name in (name, f"{name}:latest")), None)


def containing(part: str, among: list[Entry]) -> list[Entry]:
    """The entries whose names contain this text, in any case. One whose last component it is wins."""
    part = part.casefold()
    found = [entry for entry in among if part.strip() and part in entry.name.casefold()]
    return [entry for entry in found if f"/{entry.name.casefold()}".endswith(f"/{part}")] or found


def only(part: str, matches: list[Entry]) -> Entry:
    """The single match for a part of a name. Several are an error that lists them."""
    if len(matches) > 1:
        names = ", ".join(entry.name for entry in matches[:10])
        raise CheckpointError(f"{part} matches {len(matches)} models. Give more of one name: {names}.")
    return matches[0]


def record_of(copy: Path) -> Config:
    """A converted copy's record. It is empty if the file is missing or damaged."""
    with suppress(CheckpointError):
        return read_json(copy / RECORD)
    return {}


def copy_folders() -> list[Path]:
    """The folders of converted copies, except those where a removed copy has left only the user's files."""
    found = sorted(cache_folder("models").glob("[!.]*/"))
    return [folder for folder in found if os.path.lexists(folder / RECORD) or os.path.lexists(folder / "config.json")]


def _copies() -> Iterator[Entry]:
    """The converted copies, named like NAME:8bit-4bit-experts, or by their folders where that is ambiguous."""
    names = {folder: _copy_name(folder) for folder in copy_folders()}
    for folder, name in names.items():
        yield Entry(name if list(names.values()).count(name) == 1 else folder.name, COPY, folder)


def _copy_name(folder: Path) -> str:
    record = record_of(folder)
    bits = record.get("bits")
    expert_bits = record.get("expert_bits")
    widths = [f"{bits}bit"] if bits else []
    if expert_bits not in (None, bits):
        widths.append(f"{expert_bits}bit-experts")
    tag = "partial" if record.get("partial") else "-".join(widths) or "mlx"
    return f"{Path(str(record['source'])).name}:{tag}" if "source" in record else folder.name


def _models_in(folder: Path, depth: int) -> list[str]:
    """The names of the GGUF models in a folder."""
    with suppress(OSError):
        return models_among(folders.file_names(folder, depth))
    return []


def unfinished_blobs(repository: Path) -> list[Path]:
    return sorted(repository.glob("blobs/*.incomplete"))


def _downloads() -> Iterator[Entry]:
    for folder in sorted(Path(constants.HF_HUB_CACHE).glob("models--*")):
        repo = folder.name.removeprefix("models--").replace("--", "/")
        found = list(_in_repository(folder, repo))
        if not found and unfinished_blobs(folder):
            found = [Entry(repo, HUB, folder, Reference(repo))]
        # An id without an owner is not one that we download.
        yield from found if "/" in repo else (replace(entry, reference=None) for entry in found)


def _in_repository(folder: Path, repo: str) -> Iterator[Entry]:
    """A cached repository's models. Revisions that share their weights are listed once."""
    seen = set()
    for revision in revisions_in(folder):
        snapshot = snapshot_in(folder, revision)
        reference = Reference(repo, revision)
        if snapshot is None:
            continue
        files = [file for file in snapshot.glob("[!.]*.safetensors") if not adapters.is_adapter_file(file.name)]
        weights = frozenset(map(os.path.realpath, files))
        if weights and weights not in seen:
            seen.add(weights)
            yield Entry(reference.place, HUB, snapshot, reference)
        for name in _models_in(snapshot, folders.MAX_DEPTH):
            weights = frozenset([os.path.realpath(snapshot / name)])
            if weights not in seen:
                seen.add(weights)
                yield Entry(f"{reference.place}:{name}", HUB, snapshot / name, replace(reference, variant=name))


def _lm_studio_roots() -> list[Path]:
    """LM Studio's folders of models. Its home can be moved, and its settings can put them elsewhere again."""
    homes = [Path.home() / ".lmstudio", Path.home() / ".cache/lm-studio"]
    with suppress(OSError, ValueError):
        homes.append(Path((Path.home() / ".lmstudio-home-pointer").read_text().strip()))
    roots = [home / "models" for home in homes]
    for home in homes:
        with suppress(Error, ValueError, RuntimeError):
            roots.append(Path(str(read_json(home / "settings.json").get("downloadsFolder"))).expanduser())
    found = (root for root in roots if root.is_absolute() and os.path.isdir(root))  # noqa: PTH112 (Path's can raise)
    return list({root.resolve(): root for root in found}.values())


def _lm_studio() -> Iterator[Entry]:
    """LM Studio's models. Each is at OWNER/NAME, or a folder deeper."""
    for root in _lm_studio_roots():
        for folder in sorted([*root.glob("*/*/"), *root.glob("*/*/*/")]):
            place = os.path.relpath(folder, root)
            if not folders.is_hidden(place):
                names = _models_in(folder, depth=0)
                # Without a config, weights beside a GGUF model or in a subfolder are only such as a vision tower.
                may_be_model = os.path.lexists(folder / "config.json") or (place.count("/") == 1 and not names)
                if may_be_model and any(folder.glob("[!.]*.safetensors")):
                    yield Entry(place, LM_STUDIO, folder)
                for name in names:
                    yield Entry(f"{place}/{name}", LM_STUDIO, folder / name)


def _ollama() -> Iterator[Entry]:
    for manifest in ollama.manifests():
        yield Entry(ollama.name_of(manifest), OLLAMA, manifest)
