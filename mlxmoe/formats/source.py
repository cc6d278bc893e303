"""From what the user typed to a checkpoint."""

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.errors import CheckpointError, OptionError
from mlxmoe.formats import hub, huggingface, tokenizer
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.gguf import reader as gguf
from mlxmoe.formats.gguf import variants
from mlxmoe.progress import Report

Source = str | os.PathLike[str]


def resolve(source: Source) -> Path | hub.Reference:
    if not isinstance(source, str | os.PathLike) or not os.fspath(source):
        raise OptionError(f"The model must be a Hub id or a path, not {source!r}.")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's raises on an unknown user)
    if os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
        if not os.access(path, os.R_OK):
            raise CheckpointError(f"Cannot read {path}: permission denied.")
        if not (path.is_dir() or path.is_file()):
            raise CheckpointError(f"{path} is neither a folder nor a regular file. Give a model's folder or file.")
        return _only_gguf_in(path.absolute()) or path.absolute()
    if isinstance(source, str) and (reference := hub.Reference.parse(source)):
        return reference
    raise CheckpointError(f"{path} does not exist. Give a model's folder or file, or a Hub id such as owner/name.")


def _only_gguf_in(folder: Path) -> Path | None:
    names = [path.name for path in folder.iterdir()] if folder.is_dir() else []
    if any(name.endswith(".safetensors") for name in names) or not variants.models_among(names):
        return None
    return folder / variants.choose(str(folder), names, None)[0]


def local_path(source: Source) -> Path | None:
    """The folder or file that `source` names, or None if it is on the Hub."""
    return found if isinstance(found := resolve(source), Path) else None


def name_of(source: Source) -> str:
    """The same for every way of writing a path."""
    return str(path.resolve()) if (path := local_path(source)) else str(source)


def locate(source: Source, report: Report) -> Path:
    found = resolve(source)
    return found if isinstance(found, Path) else hub.fetch_model(found, report)


def open_checkpoint(location: Path, has_data: bool = True) -> Checkpoint:
    return gguf.open_file(location) if gguf.is_gguf(location) else huggingface.open_folder(location, has_data)


def _outline(source: Source, with_headers: bool) -> AbstractContextManager[Path]:
    found = resolve(source)
    return nullcontext(found) if isinstance(found, Path) else hub.outline(found, with_headers)


@contextmanager
def peek(source: Source) -> Iterator[Checkpoint]:
    """The index alone. Nothing large is downloaded, so the tensors must not be read."""
    with _outline(source, with_headers=True) as location:
        yield open_checkpoint(location, has_data=local_path(source) is not None)


def open_tokenizer(source: Source) -> TokenizerWrapper:
    with _outline(source, with_headers=False) as location:
        if gguf.is_gguf(location):
            found = gguf.load_tokenizer(location)
        else:
            found = tokenizer.load_from_folder(location if location.is_dir() else location.parent)
    return tokenizer.missing(location) if found is None else found
