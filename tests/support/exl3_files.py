"""Writes tiny EXL3 checkpoints with random trellises, each beside a twin that has its weights decoded to float32."""

import re
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxmoe.kernels import exl3
from mlxmoe.kernels.samples import EXL3_ENCODINGS, Sample
from tests.support import layouts, tiny
from tests.support.families import config_of

QUANTIZED = re.compile(r"(.*(?:_proj|\.w[123]|_qkvz)|lm_head)\.weight")
MIXTRAL_NAMES = {"gate_proj": "w1", "up_proj": "w3", "down_proj": "w2"}
# No side is a multiple of 128, and some take two blocks.
SIZES = dict(hidden_size=160, intermediate_size=96, moe_intermediate_size=96, head_dim=40, num_key_value_heads=2)


@dataclass(frozen=True)
class Pair:
    coded: Path
    decoded: Path


def any_encoding(name, rng):
    return EXL3_ENCODINGS[rng.integers(len(EXL3_ENCODINGS))]


def four_bits(name, rng):
    return exl3.Exl3.of(8, "mul1")


def random_module(encoding, shape, rng, packs_signs=False):
    """Its tensors as they are stored, and the weight that they stand for."""
    parts = Sample.random(encoding, shape, rng).parts
    parts["suh"] = (parts["suh"] / np.sqrt(shape[1])).astype(np.float16)
    stored = parts | {"trellis": parts["trellis"].reshape(len(parts["suh"]) // 16, len(parts["svh"]) // 16, -1)}
    if packs_signs:  # one side only, as the other has to hold the scale
        kept, packed = ("suh", "sv") if rng.random() < 0.5 else ("svh", "su")
        stored[kept] = parts[kept] = (np.sign(parts[kept]) / np.sqrt(shape[1])).astype(np.float16)
        signs = parts[f"{packed}h"] = np.sign(stored.pop(f"{packed}h"))
        stored[packed] = ((signs < 0).reshape(-1, 16) @ (1 << np.arange(16))).astype(np.uint16).view(np.int16)
    if encoding.codebook != "3inst":
        stored[encoding.codebook] = np.array(exl3.MULTIPLIERS[encoding.codebook], np.uint32).view(np.int32)
    return stored, exl3.decode(encoding, parts)[: shape[0], : shape[1]]


def _padded(values, rng):
    """With noise, which no reader may let through."""
    whole = rng.standard_normal([exl3.padded(size) for size in values.shape]).astype(values.dtype)
    whole[tuple(map(slice, values.shape))] = values
    return whole


def _slices(name, shape, width):
    """The name and shape of each, and the axis along which they join."""
    axis = int(name.endswith("down_proj"))
    if not width or ".mlp." not in name:
        return {name: shape}, 0
    sizes = [min(width, shape[axis] - start) for start in range(0, shape[axis], width)]
    return {f"{name}.slice.{n}": (shape[0], size) if axis else (size, shape[1]) for n, size in enumerate(sizes)}, axis


def write_pair(folder, family, encoding_of=any_encoding, packs_signs=0.0, slice_width=0, is_tied=False, **changes):
    """`encoding_of` takes a module's name and a generator, and gives None to leave it unquantized."""
    config, rng = config_of(family, **SIZES | changes), np.random.default_rng(0)
    weights = dict(tree_flatten(tiny.random_model(config).parameters()))
    weights = layouts.one_tensor_each(weights, MIXTRAL_NAMES if family == "mixtral" else None)
    if family == "gemma4_text":
        weights = layouts.one_tensor_each(
            {k.replace("experts.switch_glu", "switch_mlp"): v for k, v in weights.items()}
        )
    decoded = {name: np.array(array) for name, array in weights.items()}
    coded = dict(decoded)
    for name in [match[1] for key in weights if (match := QUANTIZED.fullmatch(key))]:
        weight, bias = coded.pop(f"{name}.weight"), coded.pop(f"{name}.bias", None)
        if encoding_of(name, rng) is None:
            coded[f"{name}.weight"] = _padded(weight, rng)
            continue
        (shapes, axis), pieces, biases = _slices(name, weight.shape, slice_width), [], []
        for module, shape in shapes.items():
            stored, piece = random_module(encoding_of(module, rng), shape, rng, rng.random() < packs_signs)
            pieces.append(piece)
            if bias is not None:
                biases.append(rng.normal(0, 0.2, shape[0]).astype(np.float16))
                stored["bias"] = _padded(biases[-1], rng)
            coded |= {f"{module}.{part}": values for part, values in stored.items()}
        decoded[f"{name}.weight"] = np.concatenate(pieces, axis)
        if biases:
            biases = [each.astype(np.float32) for each in biases]
            decoded[f"{name}.bias"] = sum(biases) if axis else np.concatenate(biases)
    settings = {"tie_word_embeddings": is_tied, "quantization_config": {"quant_method": "exl3", "bits": 4.0}}
    if family == "gemma4_text":
        return _gemma4_pair(folder, config, settings, coded, decoded)
    return Pair(
        tiny.save(folder / "coded", config | settings, {name: mx.array(each) for name, each in coded.items()}),
        tiny.save(folder / "decoded", config, {name: mx.array(each) for name, each in decoded.items()}),
    )


def _gemma4_pair(folder, text_config, settings, coded, decoded):
    """As published: inside a model that also sees, with the head outside it. mlx-lm takes only stacked experts."""
    config = {"model_type": "gemma4", "vocab_size": text_config["vocab_size"], "text_config": text_config}
    tied = config | {"text_config": text_config | {"tie_word_embeddings": settings["tie_word_embeddings"]}}
    coded = {re.sub(r"^model\.", "model.language_model.", name): mx.array(each) for name, each in coded.items()}
    stacked = {}
    for name, each in decoded.items():
        if ".experts." not in name:
            stacked[name] = each
        elif ".experts.0." in name:
            members = [decoded[name.replace("experts.0", f"experts.{n}")] for n in range(text_config["num_experts"])]
            stacked[name.replace("experts.0", "experts.switch_glu")] = np.stack(members)
    return Pair(
        tiny.save(folder / "coded", tied | settings, coded),
        tiny.save(folder / "decoded", text_config, {name: mx.array(each) for name, each in stacked.items()}),
    )
