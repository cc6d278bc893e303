"""Picks one quantization among the GGUF files of a repository or a folder."""

import re
from collections.abc import Collection

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.folders import without_litter
from mlxmoe.formats.gguf.header import part_names

USUAL = "Q4_K_M"  # what llama.cpp and Ollama take when none is named

# llama.cpp's names for the files that go with a model.
_DRAFT_HEAD = re.compile(r"(mtp|eagle3|dflash|dspark)-", re.IGNORECASE)
_QUANTIZATION = re.compile(r"(?<![a-z])([it]?q\d|b?f(p?16|32)|(mx|nv)fp4)", re.IGNORECASE)
# Elsewhere in a name, these may also describe a whole model: one that has its draft head, or was made with an imatrix.
_DOUBTFUL = re.compile(r"(?<![a-z])(mtp|eagle3|dflash|dspark|imatrix)(?![a-z])", re.IGNORECASE)


def is_draft_head(name: str) -> bool:
    return bool(_DRAFT_HEAD.match(name.rpartition("/")[2]))


def is_quantization(name: str) -> bool:
    return bool(_QUANTIZATION.match(name.removeprefix("UD-")))


def _is_model(name: str) -> bool:
    own = name.rpartition("/")[2].lower()
    is_imatrix = "imatrix" in own and not _QUANTIZATION.search(own)
    return own.endswith(".gguf") and not (is_draft_head(own) or "mmproj" in own or is_imatrix)


def models_among(names: Collection[str]) -> list[str]:
    """The first part of each."""
    return sorted({part_names(name)[0] for name in without_litter(names) if _is_model(name)})


def _likeliest(models: list[str]) -> list[str]:
    fewest = min((len(_DOUBTFUL.findall(name)) for name in models), default=0)
    return [name for name in models if len(_DOUBTFUL.findall(name)) == fewest]


def matching(names: Collection[str], wanted: str) -> list[str]:
    """`wanted` is a file's name, or a quantization's such as Q4_K_M."""
    if exact := [name for name in names if wanted in (name, name.rpartition("/")[2])]:
        return [part_names(exact[0])[0]]
    ending = re.compile(
        rf"(^|[-._/]){re.escape(wanted)}([-._](imatrix|imat|mtp))?(-\d{{5}}-of-\d{{5}})?\.gguf$", re.IGNORECASE
    )
    found = _likeliest([name for name in models_among(names) if ending.search(name)])
    # Unsloth's UD-Q4_K_M is another quantization, which stands in for Q4_K_M only where that is absent.
    dynamic = re.compile(rf"(?<![a-z])UD[-_]{re.escape(wanted)}", re.IGNORECASE)
    plain = [name for name in found if not dynamic.search(name)]
    return plain or found


def choose(place: str, names: Collection[str], wanted: str | None) -> list[str]:
    """The names of all the parts of one model."""
    offered = models_among(names)
    found = matching(names, wanted or USUAL)
    if not found and wanted is None and len(likeliest := _likeliest(offered)) == 1:
        found = likeliest
    if len(found) != 1:
        problem = f"several files for {wanted or USUAL}" if found else f"no file for {wanted or USUAL}"
        choices = f"Name one of: {', '.join((found or offered)[:30])}." if offered else "It has no GGUF model at all."
        raise CheckpointError(f"{place} has {problem}. {choices}")
    parts = part_names(found[0])
    if missing := [name for name in parts if name not in names]:
        raise CheckpointError(f"The split part {missing[0]} is missing from {place}. Choose another copy.")
    return parts
