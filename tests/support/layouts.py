"""Rewrites an MLX checkpoint's tensors in the layout that each family is published in."""

import re

import mlx.core as mx

STACK = re.compile(r"(.+)\.switch_mlp\.(\w+)\.(weight|scales|biases)")


def one_tensor_each(weights, names=None):
    result = {}
    for key, value in weights.items():
        if match := STACK.fullmatch(key):
            block, projection, part = match.groups()
            name = (names or {}).get(projection, projection)
            result |= {f"{block}.experts.{e}.{name}.{part}": value[e] for e in range(len(value))}
        else:
            result[key] = value
    return result


def fused(weights, gate_up="experts.gate_up_proj", down="experts.down_proj"):
    result = {key: value for key, value in weights.items() if not STACK.fullmatch(key)}
    for block in {match[1] for key in weights if (match := STACK.fullmatch(key))}:
        gate, up, outward = (weights[f"{block}.switch_mlp.{name}_proj.weight"] for name in ("gate", "up", "down"))
        result |= {f"{block}.{gate_up}": mx.concatenate([gate, up], axis=1), f"{block}.{down}": outward}
    return result


def torch_convolutions(weights):
    return {key: value.moveaxis(1, 2) if "conv1d.weight" in key else value for key, value in weights.items()}


def zero_centred_norms(weights):
    norms = ("layernorm.weight", "model.norm.weight", "q_norm.weight", "k_norm.weight")
    return {key: value - 1 if key.endswith(norms) else value for key, value in weights.items()}


def qwen3_5(weights):
    renamed = {
        key.replace("language_model.model", "model.language_model").removeprefix("language_model."): value
        for key, value in zero_centred_norms(torch_convolutions(weights)).items()
    }
    return renamed | {"model.visual.patch_embed.weight": mx.ones((4, 4))}


def deepseek(weights):
    result = {key: value for key, value in weights.items() if not re.search("embed_q|unembed_out", key)}
    for key in weights:
        if key.endswith("embed_q.weight"):
            both = mx.concatenate([weights[key].swapaxes(1, 2), weights[key.replace("embed_q", "unembed_out")]], axis=1)
            result[key.replace("embed_q", "kv_b_proj")] = both.flatten(0, 1)
    return one_tensor_each(result)


def gpt_oss(weights):
    """Gate and up rows alternate. MXFP4 comes as blocks of 16 bytes."""
    result = {key: value for key, value in weights.items() if ".experts." not in key}
    for key, value in weights.items():
        if match := re.fullmatch(r"(.+\.experts)\.(gate|down)_proj\.(\w+)", key):
            block, projection, part = match.groups()
            if projection == "gate":
                projection, value = "gate_up", mx.stack([value, weights[key.replace("gate_", "up_")]], 2).flatten(1, 2)
            if part == "weight":
                part, value = "blocks", mx.unflatten(mx.contiguous(value).view(mx.uint8), -1, (-1, 16))
            result[f"{block}.{projection}_proj_{part}"] = value
    return result


def llama4(weights):
    """Fused, with inputs before outputs."""
    weights = fused({key.replace(".experts.", ".switch_mlp."): value for key, value in weights.items()})
    return {key: value.swapaxes(1, 2) if ".experts." in key else value for key, value in weights.items()}


def dbrx(weights):
    """Each projection's experts in one tall matrix, the outward one transposed."""
    result = {key: value for key, value in weights.items() if ".experts." not in key}
    for key, value in weights.items():
        if match := re.fullmatch(r"(.+\.experts)\.\d+\.(\w+)\.weight", key):
            name, rows = f"{match[1]}.mlp.{match[2]}", value.T if match[2] == "w2" else value
            result[name] = mx.concatenate([result[name], rows]) if name in result else rows
    return result


ORIGINAL = {
    "olmoe": one_tensor_each,
    "mixtral": lambda w: one_tensor_each(w, {"gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}),
    "granitemoe": lambda w: fused(w, "input_linear.weight", "output_linear.weight"),
    "qwen2_moe": one_tensor_each,
    "qwen3_moe": one_tensor_each,
    "qwen3_next": lambda w: one_tensor_each(zero_centred_norms(torch_convolutions(w))),
    "qwen3_5_moe": lambda w: fused(qwen3_5(w)),
    "deepseek_v3": deepseek,
    "glm4_moe": one_tensor_each,
    "gpt_oss": gpt_oss,
    "nemotron_h": lambda w: one_tensor_each(torch_convolutions(w), {"fc1": "up_proj", "fc2": "down_proj"}),
}


def with_data_at(folder, remainder):
    """Pads the header, so that the data starts this far past a multiple of 16 bytes."""
    data = (folder / "model.safetensors").read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    header = data[8:end] + b" " * ((remainder - end) % 16)
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + data[end:])
    return folder
