"""Reads a GGUF or GGML file as a checkpoint."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from operator import itemgetter
from pathlib import Path

from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.architectures.skeleton import build_skeleton, expert_layers
from mlxmoe.errors import CheckpointError
from mlxmoe.formats.checkpoint import Checkpoint, sort_tensors
from mlxmoe.formats.config import Config
from mlxmoe.formats.gguf import header, legacy, vocabulary
from mlxmoe.formats.gguf.architectures import ARCHITECTURES, OUTER_NAMES, Architecture
from mlxmoe.formats.gguf.container import Container, Entry, magic_of
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.settings import MAX_HEADS, make_config
from mlxmoe.formats.tensors import Stored
from mlxmoe.kernels.encodings import Encoding, Shape

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}


def is_gguf(path: Path) -> bool:
    """By its first bytes: Ollama's files have no extension, and GGML's have several."""
    return path.is_file() and magic_of(path) in (header.MAGIC, *legacy.FORMATS, *legacy.NOT_MODELS)


def read_container(path: Path, with_tensors: bool = True) -> Container:
    magic = magic_of(path)
    if magic in legacy.NOT_MODELS:
        raise CheckpointError(f"{path} is {legacy.NOT_MODELS[magic]}, not a model. Give the model's own file.")
    return legacy.read_legacy(path, with_tensors) if magic in legacy.FORMATS else header.read_gguf(path, with_tensors)


def load_tokenizer(path: Path) -> TokenizerWrapper | None:
    return vocabulary.load(Metadata(path, read_container(path, with_tensors=False).metadata))


def architecture_of(metadata: Metadata) -> tuple[Architecture, Metadata]:
    """And the metadata that is under its name."""
    path, kind = metadata.path, metadata.get("general.type", str, "model")
    if kind == "adapter" or "adapter.type" in metadata:
        raise CheckpointError(f"{path} is a LoRA adapter, not a model. Give a model with the adapter merged in.")
    name = metadata.get("general.architecture", str)
    if kind == "mmproj" or name == "clip":
        raise CheckpointError(f"{path} is a vision or audio projector, not a model. Give the language model's file.")
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"{path} has the architecture {name!r:.40}, which is unknown here; from GGUF, mlxmoe opens "
            f"{', '.join(ARCHITECTURES)}. The model's safetensors or MLX copy may work."
        )
    architecture, own = ARCHITECTURES[name], metadata.under(name)
    return (own.get("expert_count", int, 0) and architecture.with_experts) or architecture, own


def open_file(path: Path) -> Checkpoint:
    container = read_container(path)
    metadata = Metadata(path, container.metadata)
    architecture, own = architecture_of(metadata)
    if not container.tensors:
        raise CheckpointError(f"{path} has no tensors: it is only a vocabulary, or truncated. Give a whole model.")
    tensors = _stacked(path, container.tensors)
    config = make_config(architecture, own, {name: each.entry for name, each in tensors.items()})
    model = build_skeleton(config)
    named = _renamed(architecture, config, tensors)

    def encoding_of(layer: str, shape: Shape) -> Encoding:
        found = named.get(f"{layer}.weight")
        if found and found.entry.shape != shape:
            raise CheckpointError(
                f"{path} has {layer} with the shape {list(found.entry.shape)}, where its metadata calls for "
                f"{list(shape)}. Download or convert it again."
            )
        return found.entry.encoding if found else Encoding.plain("float32")  # then reported as missing

    matrices, rest = sort_tensors(path, model, {name: each.stored for name, each in named.items()}, encoding_of)
    if blocked := [name for name in rest if named[name].entry.encoding.is_quantized]:
        raise CheckpointError(f"{path} has {blocked[0]} quantized, which only matrices can be. Convert it again.")
    stated = {name: container.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return Checkpoint(
        location=path,
        files=container.files,
        config=config,
        generation_config={name: round(value, 6) for name, value in stated.items() if isinstance(value, int | float)},
        matrices=matrices,
        tensors=rest,
        expert_layers=expert_layers(model),
        load_tokenizer=partial(vocabulary.load, metadata),
        save_tokenizer=partial(vocabulary.save, metadata),
        metadata=metadata.summary(),
        half_type=architecture.half_type,
    )


@dataclass(frozen=True)
class _Tensor:
    entry: Entry
    stored: Stored


def _stacked(path: Path, entries: Mapping[str, Entry]) -> dict[str, _Tensor]:
    """Early files have a tensor for each expert, and some new ones fuse gate and up."""
    tensors: dict[str, _Tensor] = {}
    singles: dict[str, dict[int, Entry]] = defaultdict(dict)
    for name, entry in entries.items():
        if match := re.fullmatch(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,5})\.weight", name):
            singles[f"{match[1]}_exps.weight"][int(match[2])] = entry
        elif name.endswith("ffn_gate_up_exps.weight") and len(entry.shape) == 3 and entry.shape[1] % 2 == 0:
            experts, rows, columns = entry.shape
            for half, part in enumerate(("ffn_gate_exps", "ffn_up_exps")):
                offset = entry.region.offset + half * rows // 2 * entry.region.strides[1]
                region = replace(entry.region, offset=offset, shape=(experts, rows // 2, entry.region.shape[2]))
                piece = Entry(entry.encoding, (experts, rows // 2, columns), region)
                tensors[name.replace("ffn_gate_up_exps", part)] = _Tensor(piece, Stored((region,)))
        else:
            is_row = name.endswith("ffn_gate_inp_shexp.weight") and len(entry.shape) == 1  # a matrix of one row
            entry = _with_leading_axis(entry) if is_row else entry
            tensors[name] = _Tensor(entry, Stored((entry.region,)))
    for name, each in singles.items():
        if sorted(each) != list(range(len(each))) or len({(e.encoding, e.shape) for e in each.values()}) > 1:
            raise CheckpointError(f"{path} has experts that are missing or unalike in {name}. Convert it again.")
        regions = tuple(_with_leading_axis(each[number]).region for number in range(len(each)))
        tensors[name] = _Tensor(replace(each[0], shape=(len(each), *each[0].shape)), Stored(regions))
    return tensors


def _with_leading_axis(entry: Entry) -> Entry:
    return Entry(entry.encoding, (1, *entry.shape), entry.region.viewed(lambda view: view[None]))


def _renamed(architecture: Architecture, config: Config, tensors: Mapping[str, _Tensor]) -> dict[str, _Tensor]:
    layer_names, named = architecture.layer_names(), {}
    for name, tensor in tensors.items():
        match = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        layer, stem, part = match.groups() if match else (None, name, "")
        if stem in ("attn_q", "attn_k") and architecture.interleaves_rope:
            tensor = replace(tensor, stored=_uninterleaved(tensor.stored, config["head_dim"]))
        if layer is not None and stem in layer_names:
            name = f"model.layers.{layer}.{layer_names[stem]}" + ("" if stem == "attn_sinks" else f".{part}")
        elif layer is None and stem in OUTER_NAMES:
            name = f"{OUTER_NAMES[stem]}.{part}"
        if name != "rope_freqs.weight":  # it has gone into the config
            named[name] = tensor
    return named


def _uninterleaved(tensor: Stored, head_size: int) -> Stored:
    """Each head's even rows, then its odd ones. Whole rows move, so this works on quantized blocks too."""
    region = tensor.regions[0]
    if region.shape[0] % head_size or region.shape[0] > MAX_HEADS * head_size:
        return tensor  # its shape will be refused
    runs = (
        slice(start + parity, start + head_size, 2)
        for start in range(0, region.shape[0], head_size)
        for parity in (0, 1)
    )
    return Stored(tuple(region.viewed(itemgetter(run)) for run in runs))
