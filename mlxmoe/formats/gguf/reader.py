"""Reads a GGUF or GGML file as a checkpoint."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx_lm.tokenizer_utils import TokenizerWrapper

from mlxmoe.architectures.skeleton import build_skeleton, expert_layers
from mlxmoe.errors import CheckpointError
from mlxmoe.formats.checkpoint import Checkpoint, sort_tensors
from mlxmoe.formats.config import Config
from mlxmoe.formats.gguf import header, legacy, ollama, settings, vocabulary
from mlxmoe.formats.gguf.architectures import ARCHITECTURES, Architecture
from mlxmoe.formats.gguf.container import Container, magic_of, type_error
from mlxmoe.formats.gguf.metadata import Metadata
from mlxmoe.formats.gguf.names import Names, parts_of
from mlxmoe.formats.gguf.weights import Weight, with_experts_stacked
from mlxmoe.formats.tensors import Tensor
from mlxmoe.kernels.encodings import Encoding, Shape
from mlxmoe.kernels.exl3 import Sliced

_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}
_DRAFT_ARCHITECTURES = ("eagle3", "dflash", "gemma4-assistant")
_DRAFT_HEAD = "is a draft head for speculative decoding, not a model. Give the model's own file."


def is_gguf(path: Path) -> bool:
    """By its first bytes: Ollama's files have no extension, and GGML's have several."""
    return path.is_file() and magic_of(path) in (header.MAGIC, *legacy.FORMATS, *legacy.NOT_MODELS)


def read_container(path: Path, with_tensors: bool = True) -> Container:
    magic = magic_of(path)
    if magic in legacy.NOT_MODELS:
        raise CheckpointError(f"{path} is {legacy.NOT_MODELS[magic]}, not a model. Give the model's own file.")
    if magic in legacy.FORMATS:
        return legacy.read_legacy(path, with_tensors)
    return ollama.respelled(header.read_gguf(path, with_tensors))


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
    if name in _DRAFT_ARCHITECTURES:
        raise CheckpointError(f"{path} {_DRAFT_HEAD}")
    if name not in ARCHITECTURES:
        raise CheckpointError(
            f"{path} has the architecture {name!r:.40}, which mlxmoe does not open from GGUF. "
            "The model's safetensors or MLX copy may work."
        )
    if metadata.starting_with("prism.hadamard."):
        raise metadata.refusal("has weights folded with Hadamard transforms", "Choose another quantization")
    return ARCHITECTURES[name], metadata.under(name)


def open_file(path: Path) -> Checkpoint:
    container = read_container(path)
    metadata = Metadata(path, container.metadata)
    architecture, own = architecture_of(metadata)
    weights, layers = _own_weights(container, own, architecture)
    config = _config(architecture, own, settings.Tensors(own, weights, layers))
    whole = {"model_type": config["model_type"], "text_config": config} if architecture.is_wrapped else config
    model = build_skeleton(whole)
    others = architecture.others(own, config, weights)
    named = _named(architecture, own, config, Names(path, model, architecture.names), weights)
    named |= {name: each for name, each in others.items() if isinstance(each, Weight)}

    def encoding_of(layer: str, _: Shape) -> Encoding:
        found = named.get(f"{layer}.weight")
        return found.encoding if found else Encoding.plain("float32")  # then reported as missing

    tensors: dict[str, Tensor] = {name: each for name, each in others.items() if isinstance(each, mx.array)}
    of_matrices = {f"{name}.weight" for name, layer in model.named_modules() if hasattr(layer, "to_quantized")}
    for name, weight in named.items():
        tensors |= _parts(own, name, weight) if name in of_matrices else {name: _parameter(architecture, name, weight)}
    matrices, rest = sort_tensors(path, model, tensors, encoding_of)
    for layer, matrix in matrices.items():
        matrix.column_order = named[f"{layer}.weight"].column_order
    stated = {name: container.metadata.get(f"general.sampling.{key}") for key, name in _SAMPLING.items()}
    return Checkpoint(
        location=path,
        files=container.files,
        config=whole,
        generation_config={name: round(value, 6) for name, value in stated.items() if isinstance(value, int | float)},
        matrices=matrices,
        tensors=rest,
        expert_layers=expert_layers(model),
        load_tokenizer=partial(vocabulary.load, metadata),
        save_tokenizer=partial(vocabulary.save, metadata),
        metadata=metadata.summary(),
        half_type=architecture.half_type,
    )


def _own_weights(container: Container, file: Metadata, architecture: Architecture) -> tuple[dict[str, Weight], int]:
    """Those of the model, without its draft head's; and how many layers it has."""
    names = [*container.tensors, *container.unreadable]
    if not names:
        raise CheckpointError(f"{file.path} has no tensors: it is only a vocabulary, or truncated. Give a whole model.")
    if any(".nextn." in name for name in names) and not any(name.startswith("blk.0.") for name in names):
        raise CheckpointError(f"{file.path} {_DRAFT_HEAD}")
    layers = settings.layer_count(file, names)
    drafting = range(layers, file.count("block_count"))
    kept = [name for name in names if int(parts_of(name)[0] or 0) not in drafting]
    for name in kept:
        if name in container.unreadable:
            raise type_error(file.path, name, container.unreadable[name])
    entries = {name: container.tensors[name] for name in kept}
    return with_experts_stacked(file.path, entries, architecture.interleaves_gate_up), layers


def _config(architecture: Architecture, file: Metadata, tensors: settings.Tensors) -> Config:
    config: Config = {"model_type": architecture.model_type} | settings.common(file, tensors)
    if architecture.rotates_all:
        config |= settings.whole_head_rope(file, tensors, config)
    return config | architecture.settings(file, tensors, config)


def _named(
    architecture: Architecture, file: Metadata, config: Config, names: Names, weights: Mapping[str, Weight]
) -> dict[str, Weight]:
    """By the model's own names, and in its own order."""
    pieces: dict[str, Weight] = {}
    for name, weight in weights.items():
        stem = parts_of(name)[1]
        pieces |= {name.replace(stem, new): piece for new, piece in architecture.split(stem, weight, config).items()}
    if "output.weight" not in pieces and names.parameter("output.weight"):  # some models cannot tie it themselves
        pieces["output.weight"] = pieces["token_embd.weight"]
    named: dict[str, Weight] = {}
    for name, weight in names.fitted(pieces).items():
        parameter = names.parameter(name)
        if parameter and parameter not in named:
            named[parameter] = architecture.reorder(parts_of(name)[1], weight, config)
        elif name.endswith("scale") and name.rpartition(".")[0] + ".weight" in weights:
            kind = weights[name.rpartition(".")[0] + ".weight"].encoding
            raise file.refusal(f"has {kind} weights with a second scale, {name}", "Choose another quantization")
        elif not _is_spare(architecture, name, config):
            raise file.refusal(
                f"has a tensor that a {config['model_type']} model does not use, {name:.80}",
                "The model's safetensors or MLX copy may work",
            )
    return named


def _is_spare(architecture: Architecture, name: str, config: Config) -> bool:
    layer, stem, _ = parts_of(name)
    if stem == "rope_freqs":  # if it has gone into the config
        return architecture.rotates_all or config["model_type"] == "gemma4_text"
    if stem == "exp_probs_b_vl":  # for images
        return True
    if stem.startswith("indexer"):
        return "shared" in config.get("indexer_types", [])[int(layer or 0) :][:1]
    borrows_keys = int(layer or 0) >= config["num_hidden_layers"] - config.get("num_kv_shared_layers", 0)
    return borrows_keys and stem in ("attn_k", "attn_v", "attn_k_norm")


def _parts(file: Metadata, name: str, matrix: Weight) -> dict[str, Tensor]:
    if not all(each.encoding.block or each.encoding.is_valid for each in matrix.slices or (matrix,)):
        raise file.refusal(f"stores the matrix {name} as integers", "Choose another quantization")
    stem = name.removesuffix("weight")
    slices = {stem + Sliced.name_of(number, "weight"): each.stored for number, each in enumerate(matrix.slices)}
    return {**slices} or {name: matrix.stored}


def _parameter(architecture: Architecture, name: str, weight: Weight) -> Tensor:
    """One that is not a layer's matrix, and so is small."""
    with np.errstate(all="ignore"):
        if name.endswith(".A_log"):
            return mx.array(np.log(-weight.read()))  # the file has -exp(A_log)
        if architecture.offset_norms and architecture.offset_norms.search(name):
            return mx.array(weight.read() - 1)
        return mx.array(weight.read()) if weight.encoding.is_quantized else weight.stored
