"""Finds a model on the Hugging Face Hub, or in its cache."""

import os
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx2
from huggingface_hub import errors

from mlxmoe.architectures.skeleton import model_classes
from mlxmoe.errors import CheckpointError, DownloadError
from mlxmoe.files import write_atomically, write_error
from mlxmoe.formats import download, huggingface, safetensors, tokenizer
from mlxmoe.formats.config import read_config, read_json
from mlxmoe.formats.download import RemoteFile
from mlxmoe.formats.gguf import variants
from mlxmoe.formats.storage import check_free_space
from mlxmoe.progress import Progress, Report
from mlxmoe.sizes import format_size

# config.json is last, so that a snapshot that has it has the others.
SMALL_FILES = (*tokenizer.FILES, "generation_config.json", safetensors.INDEX, "config.json")
GGUF_HEADER_BYTES = 32 << 20  # it states no length; this is twice that of the largest vocabularies

_REFERENCE = re.compile(r"(?:(?:https://)?(?:hf|huggingface)\.co/)?(\w[\w.-]*/\w[\w.-]*)(?::(.+)|/(.+\.gguf))?")


@dataclass(frozen=True)
class Reference:
    """owner/name, or one GGUF model in it: owner/name:Q4_K_M, owner/name:file.gguf or owner/name/file.gguf."""

    repo: str
    variant: str | None = None

    @classmethod
    def parse(cls, text: str) -> "Reference | None":
        match = _REFERENCE.fullmatch(text)
        if not match or re.search(r"\.\.|--|\.(safetensors|gguf|bin)$", match[1]) or len(match[1]) > 200:
            return None
        return cls(match[1], match[2] or match[3])


def cached_snapshot(repo: str) -> Path | None:
    reference = download.repo_folder(repo) / "refs" / "main"
    if not reference.is_file():
        return None
    snapshot = download.repo_folder(repo) / "snapshots" / reference.read_text().strip()
    return snapshot if snapshot.is_dir() else None


def file_names(snapshot: Path) -> list[str]:
    return [str(path.relative_to(snapshot)) for path in snapshot.rglob("*") if path.is_file()]


def _cached(reference: Reference, with_weights: bool) -> Path | None:
    """The model's folder or file, if all of it is here."""
    folder = cached_snapshot(reference.repo)
    if folder is None:
        return None
    if reference.variant or not (folder / "config.json").exists():
        with suppress(CheckpointError):
            return folder / variants.choose(reference.repo, file_names(folder), reference.variant)[0]
        return None
    shards = huggingface.shard_names(folder)
    has_weights = bool(shards) and all((folder / name).exists() for name in shards)
    has_tokenizer = any((folder / name).exists() for name in tokenizer.VOCABULARIES)
    return folder if has_tokenizer and (has_weights or not with_weights) else None


def _gguf_parts(reference: Reference, files: Mapping[str, RemoteFile]) -> list[RemoteFile]:
    """None at all if the reference is to the repository's safetensors."""
    if not reference.variant and (
        any(name.endswith(".safetensors") for name in files) or not variants.models_among(files)
    ):
        return []
    return [files[name] for name in variants.choose(reference.repo, files, reference.variant)]


def fetch_model(reference: Reference, report: Report) -> Path:
    """The model's folder or file. One that is already here is used without asking the network."""
    if cached := _cached(reference, with_weights=True):
        return cached
    with explained(reference.repo):
        files = download.list_files(reference.repo)
        if weights := _gguf_parts(reference, files):
            location = weights[0].path
        else:
            location = _fetch_small_files(reference.repo, files)
            config = read_config(location)  # refuse what cannot be run before the long part
            huggingface.check_quantization(config)
            model_classes(config)
            weights = _shards(reference.repo, files, location)
        fetch_files(weights, report)
        remember(weights[0])
    return location


@contextmanager
def outline(reference: Reference, with_headers: bool = True) -> Iterator[Path]:
    """The model; or, rather than download it, a stand-in whose weight files are headers followed by holes."""
    if cached := _cached(reference, with_weights=with_headers):
        yield cached
        return
    with tempfile.TemporaryDirectory() as temporary:
        with explained(reference.repo):
            files = download.list_files(reference.repo)
            if weights := _gguf_parts(reference, files):
                location = Path(temporary, Path(weights[0].name).name)
            else:
                folder, location = _fetch_small_files(reference.repo, files), Path(temporary)
                if not cached_snapshot(reference.repo):
                    remember(next(iter(files.values())))
                for path in folder.iterdir():
                    if path.name in SMALL_FILES:
                        (location / path.name).symlink_to(path)
                weights = _shards(reference.repo, files, folder) if with_headers else []
            for file in weights:
                _write_header(file, Path(temporary, Path(file.name).name))
        yield location


def _write_header(file: RemoteFile, path: Path) -> None:
    start = bytearray()
    for data in download.stream(file):
        start += data
        stated = min(8 + int.from_bytes(start[:8], "little"), safetensors.MAX_HEADER)
        if len(start) >= (stated if file.name.endswith(".safetensors") else GGUF_HEADER_BYTES):
            break
    path.write_bytes(start)
    os.truncate(path, file.size)


def _fetch_small_files(repo: str, files: Mapping[str, RemoteFile]) -> Path:
    wanted = [files[name] for name in SMALL_FILES if name in files]
    if not wanted:
        raise CheckpointError(f"{repo} has no config.json or tokenizer, so it is not a model that mlxmoe can run.")
    for file in wanted:
        download.fetch(file, lambda _: None)
    return wanted[0].path.parent


def _shards(repo: str, files: Mapping[str, RemoteFile], folder: Path) -> list[RemoteFile]:
    names = safetensors.shard_names([name for name in files if "/" not in name], read_json(folder / safetensors.INDEX))
    if not names:
        raise CheckpointError(f"{repo} has no .safetensors weights. Choose a copy of the model that has.")
    if missing := [name for name in names if name not in files or "/" in name]:
        raise CheckpointError(f"The shard {missing[0]} is missing from {repo}. Choose another copy of the model.")
    return [files[name] for name in names]


def fetch_files(files: Sequence[RemoteFile], report: Report) -> None:
    repo, total = files[0].repo, sum(file.size for file in files)
    missing = sum(file.missing_bytes for file in files)
    check_free_space(download.repo_folder(repo), missing, f"Downloading {repo}")
    resumed = f", of which {format_size(missing)} is left" if missing < total else ""
    what = f"{files[0].name} from {repo}" if files[0].name.endswith(".gguf") else repo
    message, done = f"Downloading {what} ({format_size(total)}{resumed})", total - missing

    def advance(count: int) -> None:
        nonlocal done
        done += count
        report(Progress("download", message, min(done, total), total))

    if missing:
        advance(0)
    for file in files:
        download.fetch(file, advance)


def remember(file: RemoteFile) -> None:
    """Make this file's commit the one that is used from now on."""
    write_atomically(download.repo_folder(file.repo) / "refs/main", file.commit)


@contextmanager
def explained(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError:
        raise DownloadError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then sign in with `hf auth login`."
        ) from None
    except errors.OfflineModeIsEnabled:
        raise DownloadError(f"{repo} is not downloaded, and the network is off: unset HF_HUB_OFFLINE.") from None
    except errors.HfHubHTTPError as error:
        status = error.response.status_code
        if status in (401, 403, 404):
            raise DownloadError(
                f"{repo} was not found: it is not a path here, and the Hub has no such model open to you ({status}). "
                "Check the name; for a private or gated model, sign in with `hf auth login`."
            ) from None
        raise DownloadError(f"The Hub answered {status} for {repo}. Try again later.") from None
    except httpx2.HTTPError as error:
        raise DownloadError(
            f"{repo} is not on this machine, and the Hub cannot be reached ({error or type(error).__name__}). "
            "Check the network connection and try again; a download resumes where it stopped."
        ) from None
    except OSError as error:
        raise write_error(download.repo_folder(repo), error) from None
