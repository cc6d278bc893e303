"""Quantizes a checkpoint's tensors as the makers' own releases are. Needs torch.

Each form takes a tensor's name and its weights. It returns the tensors that are stored for it and the weights that they
stand for, or None if the release leaves that tensor alone.
"""

import re

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3_MAX = 448

is_one_expert = re.compile(r"\.experts\.\d+\.").search
is_stack = re.compile(r"experts\.(gate_up|down)_proj$").search
is_linear = re.compile(r"\.experts\.\d+\.|(self_attn\.[qkvo]\w*_proj\w*|shared_experts?\.\w+_proj)\.weight").search


def _e4m3(values):
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def _e2m1_codes(values):
    return (values[..., None] - E2M1).abs().argmin(-1)


def _nibbles(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def block_fp8(name, weight):
    """A scale for each block of 128 by 128, as DeepSeek and Qwen have."""
    if is_linear(name):
        scale = torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / E4M3_MAX
        wide = scale.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(weight), : weight.shape[1]]
        codes = _e4m3(weight / wide)
        return {name: codes, name + "_scale_inv": scale}, (codes.float() * wide).bfloat16()


def static_fp8(name, weight):
    """A scale for each matrix, as Mistral has."""
    if is_linear(name) or is_stack(name):
        scale = (weight.abs().amax((-2, -1), keepdim=weight.dim() == 3) / E4M3_MAX).bfloat16()
        codes, stem = _e4m3(weight / scale), name + "_" if is_stack(name) else name.removesuffix("weight")
        stored = {name: codes, name + "_scale_inv": scale, stem + "activation_scale": torch.ones_like(scale)}
        return stored, (codes.float() * scale).bfloat16()


def channel_fp8(name, weight):
    if is_linear(name):
        scale = weight.abs().amax(1, keepdim=True) / E4M3_MAX
        codes = _e4m3(weight / scale)
        return {name: codes, name + "_scale": scale}, (codes.float() * scale).bfloat16()


def packed_int4(name, weight):
    if is_one_expert(name):
        groups = weight.unflatten(1, (-1, 32))
        scale = (groups.abs().amax(2) / 7).bfloat16()
        codes = (groups / scale[..., None]).round().clamp(-8, 7)
        stored = {
            name + "_packed": _nibbles(codes.flatten(1).long() + 8).view(torch.int32),
            name + "_scale": scale,
            name + "_shape": torch.tensor(weight.shape, dtype=torch.int32),
        }
        return stored, (codes * scale[..., None].float()).flatten(1)


def modelopt_nvfp4(name, weight):
    if is_one_expert(name):
        groups, whole = weight.unflatten(1, (-1, 16)), weight.abs().max() / (6 * E4M3_MAX)
        scale = _e4m3(groups.abs().amax(2) / 6 / whole)
        codes = _e2m1_codes(groups / (scale.float() * whole)[..., None])
        stored = {name: _nibbles(codes.flatten(1)), name + "_scale": scale, name + "_scale_2": whole}
        stored[name.removesuffix("weight") + "input_scale"] = torch.tensor(1.0)
        return stored, (E2M1[codes] * (scale.float() * whole)[..., None]).flatten(1)


def mxfp4(name, weight):
    if is_stack(name):
        groups = weight.transpose(1, 2).unflatten(2, (-1, 32))
        power = (groups.abs().amax(3) / 6).log2().ceil()
        codes = _e2m1_codes(groups / power.exp2()[..., None])
        stored = {name + "_blocks": _nibbles(codes), name + "_scales": (power + 127).to(torch.uint8)}
        return stored, (E2M1[codes] * power.exp2()[..., None]).flatten(2).transpose(1, 2)


def _compressed(layout, **weights):
    groups = {"group_0": dict(targets=["Linear"], weights=dict(symmetric=True) | weights)}
    return dict(
        quant_method="compressed-tensors", quantization_status="compressed", format=layout, config_groups=groups
    )


# name: (the form, its quantization_config)
RELEASES = {
    "fp8": (block_fp8, dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])),
    "fp8-static": (static_fp8, dict(quant_method="fp8", activation_scheme="static", weight_block_size=None)),
    "ct-fp8": (channel_fp8, _compressed("float-quantized", num_bits=8, type="float", strategy="channel")),
    "ct-int4": (packed_int4, _compressed("pack-quantized", num_bits=4, type="int", strategy="group", group_size=32)),
    "nvfp4": (modelopt_nvfp4, dict(quant_method="modelopt", quant_algo="NVFP4", group_size=16)),
    "mxfp4": (mxfp4, dict(quant_method="mxfp4")),
}


def quantize(release, tensors):
    """Returns the quantization_config, the tensors as released, and the same dequantized."""
    form, settings = RELEASES[release]
    stored, exact = {}, {}
    for name, tensor in tensors.items():
        parts, exact[name] = form(name, tensor.float()) or ({name: tensor}, tensor)
        stored |= parts
    return settings, stored, exact
