"""Settles whether a model's output layer, its head, is its embedding.

A config that ties them often comes with a head as well: a copy, or one that was trained or quantized apart.
"""

import copy
import re
from collections.abc import Mapping

import mlx.nn as nn
import numpy as np

from mlxmoe.architectures.config_keys import Config, sections, unsupported_setting
from mlxmoe.architectures.skeleton import build_skeleton
from mlxmoe.formats.files import Files
from mlxmoe.formats.tensors import Region, Stored, Tensor

_HEAD = re.compile(r"(?:model\.|language_model\.)*lm_head\.\w+")
_EMBEDDING = re.compile(r"(?:.+\.)?(?:embed_tokens|embeddings|embed_in|word_embeddings|tok_embeddings|wte)\.(\w+)")
COMPARED_AT_ONCE = 1 << 24  # bytes


def settle_head(model: nn.Module, config: Config, regions: dict[str, Region], has_data: bool) -> nn.Module:
    """Drops a copy from `regions`, or else unties the head in `config`, as transformers does. Returns the skeleton."""
    head = [name for name in regions if _HEAD.fullmatch(name)]
    has_embedding = any(_EMBEDDING.fullmatch(name) for name in regions)
    if not head or not has_embedding or _head_path(model):
        return model
    pairs = [(regions[name], _counterpart(name, regions)) for name in head]
    is_stored_alike = all(other for _, other in pairs)
    is_copy = is_stored_alike and (not has_data or all(other and _have_same_bytes(one, other) for one, other in pairs))
    if not is_copy:
        untied_config = copy.deepcopy(config)
        _untie(untied_config)
        untied = build_skeleton(untied_config)
        if _head_path(untied):
            _untie(config)
            return untied
        # A quantizer makes a head from a tied embedding. Any other head is lost on a class that cannot have one.
        if is_stored_alike or not sections(config)[0].get("tie_word_embeddings", True):
            raise unsupported_setting("tie_word_embeddings", "false, or with an lm_head of its own")
    for name in head:
        del regions[name]
    return model


def _untie(config: Config) -> None:
    for section in sections(config):
        section["tie_word_embeddings"] = False


def head_from_embedding(model: nn.Module, config: Config, named: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors of a tied head, for a class that has a head even then."""
    path = _head_path(model)
    if not path or f"{path}.weight" in named or not sections(config)[0].get("tie_word_embeddings"):
        return {}
    return {f"{path}.{match[1]}": tensor for name, tensor in named.items() if (match := _EMBEDDING.fullmatch(name))}


def _head_path(model: nn.Module) -> str | None:
    return next((path for path, _ in model.named_modules() if path.rpartition(".")[2] == "lm_head"), None)


def _counterpart(name: str, regions: Mapping[str, Region]) -> Region | None:
    """The embedding's tensor that is stored as this one of the head is: its weight, scales or biases."""
    tensor = regions[name]
    for other_name, other in regions.items():
        is_same_part = other_name.rpartition(".")[2] == name.rpartition(".")[2]
        is_alike = (other.dtype, other.shape) == (tensor.dtype, tensor.shape)
        if is_same_part and is_alike and _EMBEDDING.fullmatch(other_name):
            return other
    return None


def _have_same_bytes(one: Region, other: Region) -> bool:
    with Files({one.path, other.path}) as files:

        def read(region: Region, start: int) -> np.ndarray:
            size = min(COMPARED_AT_ONCE, region.nbytes - start)
            return files.copy(Stored((Region.packed(region.path, region.offset + start, "uint8", (size,)),)))

        starts = range(0, one.nbytes, COMPARED_AT_ONCE)
        return all(np.array_equal(read(one, start), read(other, start)) for start in starts)
