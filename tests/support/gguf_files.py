"""Writes tiny GGUF files with the `gguf` package, which also names their tensors."""

import json
import re

import gguf
import numpy as np
from mlx.utils import tree_flatten

from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.samples import Sample
from tests.support import tiny

Type = gguf.GGMLQuantizationType


def interleave(rows, heads):
    return rows.reshape(heads, 2, -1, *rows.shape[1:]).swapaxes(1, 2).reshape(rows.shape)


def encode(weights, kind, rng):
    """The bytes, and the weights that they stand for. Types that `gguf` cannot make get random blocks."""
    try:
        data = gguf.quantize(weights, Type[kind])
    except NotImplementedError:
        encoding = Encoding.of_blocks(kind)
        some = Sample.random(encoding, (64, encoding.block.weights), rng).parts["weight"]
        data = some[rng.integers(0, 64, weights.size // encoding.block.weights)].reshape(*weights.shape[:-1], -1)
    return data, gguf.dequantize(data, Type[kind])


def tiny_gguf(folder, family="olmoe", kind_of=lambda name: "F32", **changes):
    """Returns the metadata and tensors, and writes the same weights, dequantized, as an MLX model in `folder`."""
    config = tiny.config_of(family, **changes)
    architecture = {"mixtral": "llama"}.get(family, family)
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, rng = gguf.TensorNameMap(number, config["num_hidden_layers"]), np.random.default_rng(0)
    tensors, dequantized = {}, {}
    for name, array in tree_flatten(tiny.random_model(config).parameters()):
        stack = re.search(r"(\d+)\.\w+\.switch_mlp\.(\w+)_proj", name)
        own = f"blk.{stack[1]}.ffn_{stack[2]}_exps.weight" if stack else names.get_name(name, [".weight"])
        kind = kind_of(own) if array.ndim > 1 and "gate_inp" not in own else "F32"
        data, weights = encode(np.array(array), kind, rng)
        if architecture == "llama" and ("attn_q" in own or "attn_k" in own):
            data = interleave(data, config["num_attention_heads" if "attn_q" in own else "num_key_value_heads"])
        tensors[own], dequantized[name] = (data, Type[kind]), tiny.mx.array(weights)
    tiny.save(folder, config, dequantized)

    own_keys = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        "attention.key_length": "head_dim",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "rope.freq_base": "rope_theta",
    } | ({} if family == "llama" else {"expert_count": "num_experts", "expert_used_count": "num_experts_per_tok"})
    bpe = json.loads((folder / "tokenizer.json").read_text("utf-8"))["model"]
    metadata = {
        "general.architecture": architecture,
        **{f"{architecture}.{key}": config[name] for key, name in own_keys.items()},
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "olmo",
        "tokenizer.ggml.tokens": sorted(bpe["vocab"], key=bpe["vocab"].get),
        "tokenizer.ggml.token_type": [3] * len(tiny.SPECIAL) + [1] * (len(bpe["vocab"]) - len(tiny.SPECIAL)),
        "tokenizer.ggml.merges": [" ".join(pair) for pair in bpe["merges"]],
        "tokenizer.ggml.bos_token_id": tiny.BOS,
        "tokenizer.ggml.eos_token_id": tiny.EOS,
        "tokenizer.ggml.add_bos_token": True,
        "tokenizer.chat_template": tiny.TEMPLATE,
    }
    return metadata, tensors


def write_gguf(path, metadata, tensors, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(path, metadata["general.architecture"], **options)
    for key, value in metadata.items():
        if key != "general.architecture" and value is not None:
            is_wide = isinstance(value, list) and isinstance(value[0], int) and max(value) >= 2**31
            element = gguf.GGUFValueType.UINT64 if is_wide else None
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), element)
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read_gguf(path):
    """The metadata and tensors, as `write_gguf` takes them."""
    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def dequantized(tensors):
    return tensors | {name: (gguf.dequantize(*each), Type.F32) for name, each in tensors.items() if each[1] != Type.I32}


def dequantized_copy(source, path):
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "tokenizer.", "general.")):
            writer.add_key_value(key, field.contents(), field.types[0])
    for tensor in reader.tensors:
        writer.add_tensor_info(tensor.name, tensor.shape[::-1].tolist(), np.dtype(np.float32), 4 * tensor.n_elements)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in reader.tensors:
        writer.write_tensor_data(gguf.dequantize(tensor.data, tensor.tensor_type))
    writer.close()
    return path
