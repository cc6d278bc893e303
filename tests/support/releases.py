"""Quantizes a checkpoint's tensors as the makers' own releases are. Needs torch.

Each form takes a tensor's name and its weights. It returns the tensors that are stored for it and the weights that they
stand for, or None if the release leaves that tensor alone.
"""

import re
from functools import partial

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3_MAX = 448

is_stack = re.compile(r"experts\.(gate_up|down)_proj$").search
_LINEAR = re.compile(r"layers\.\d+\..*(proj\w*|\.w(\d|q_[ab]|kv|o_[ab])|put_linear)\.weight$")


def is_linear(name):
    return _LINEAR.search(name) and "vis" not in name and "router" not in name


def _e4m3(values):
    return values.clamp(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn)


def _e2m1_codes(values):
    return torch.bucketize(values.abs(), (E2M1[:7] + E2M1[1:8]) / 2) + 8 * (values < 0)


def _nibbles(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _short(scales, bits):
    """Rounded up to a few bits, so that bfloat16 holds every weight, and it does not matter which are decoded."""
    mantissa, exponent = torch.frexp(scales)
    return torch.ldexp((mantissa * 2**bits).ceil() / 2**bits, exponent)


def _e8m0(powers_of_two):
    return (powers_of_two.log2() + 127).to(torch.uint8)


def _block_scales(weight, bits=24):
    """One for each block of 128 by 128, and the same for each weight."""
    scale = _short(torch.nn.functional.max_pool2d(weight.abs()[None], 128, ceil_mode=True)[0] / E4M3_MAX, bits)
    wide = scale.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return scale, wide[..., : weight.shape[-2], : weight.shape[-1]]


def block_fp8(name, weight):
    """As DeepSeek and Qwen have it."""
    if is_linear(name) or is_stack(name):
        scale, wide = _block_scales(weight)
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
        scale = weight.abs().amax(-1, keepdim=True) / E4M3_MAX
        codes = _e4m3(weight / scale)
        return {name: codes, name + "_scale": scale}, (codes.float() * scale).bfloat16()


def channel_int8(name, weight):
    if is_linear(name):
        scale = (weight.abs().amax(-1, keepdim=True) / 127).bfloat16()
        codes = (weight / scale).round().clamp(-128, 127)
        return {name: codes.to(torch.int8), name + "_scale": scale}, (codes * scale).bfloat16()


def packed_integers(name, weight, bits=4, group_size=32):
    """Without a group size, there is a scale for each row."""
    if is_linear(name):
        groups, half = weight.unflatten(-1, (-1, group_size or weight.shape[-1])), 2 ** (bits - 1)
        scale = _short(groups.abs().amax(-1) / (half - 1), 4 if bits == 4 else 1)
        codes = (groups / scale[..., None]).round()
        unsigned = codes.flatten(-2).long() + half
        stored = {
            name + "_packed": (_nibbles(unsigned) if bits == 4 else unsigned.to(torch.uint8)).view(torch.int32),
            name + "_scale": scale.bfloat16(),
            name + "_shape": torch.tensor(weight.shape, dtype=torch.int32),
        }
        return stored, (codes * scale[..., None]).flatten(-2)


def asymmetric_int4(name, weight):
    if is_linear(name):
        groups = weight.unflatten(-1, (-1, 64))
        scale = _short((groups.amax(-1) - groups.amin(-1)) / 15, 4)
        zeros = (-groups.amin(-1) / scale).round().clamp(0, 15).long()
        codes = ((groups / scale[..., None]).round().long() + zeros[..., None]).clamp(0, 15)
        stored = {
            name + "_packed": _nibbles(codes.flatten(-2)).view(torch.int32),
            name + "_scale": scale.bfloat16(),
            name + "_zero_point": _nibbles(zeros.mT).flatten().view(torch.int32).view(*zeros.mT.shape[:-1], -1).mT,
            name + "_shape": torch.tensor(weight.shape, dtype=torch.int32),
        }
        return stored, ((codes - zeros[..., None]) * scale[..., None]).flatten(-2)


def nvfp4(name, weight, is_modelopt=True):
    if is_linear(name):
        groups, whole = weight.unflatten(-1, (-1, 16)), _short(weight.abs().max() / (6 * E4M3_MAX), 2)
        scale, stem = _e4m3(groups.abs().amax(-1) / 6 / whole), name.removesuffix("weight")
        codes = _e2m1_codes(groups / (scale.float() * whole)[..., None])
        packed, one = _nibbles(codes.flatten(-2)), torch.tensor(1.0)
        if is_modelopt:
            stored = {name: packed, name + "_scale_2": whole, stem + "input_scale": one}
        else:
            stored = {
                name + "_packed": packed,
                name + "_global_scale": 1 / whole[None],
                stem + "input_global_scale": one,
            }
        return stored | {name + "_scale": scale}, (E2M1[codes] * (scale.float() * whole)[..., None]).flatten(-2)


def _mxfp4(weight):
    """The codes by group, the scales, and the weights."""
    groups = weight.unflatten(-1, (-1, 32))
    scale = (groups.abs().amax(-1) / 6).log2().ceil().exp2()
    codes = _e2m1_codes(groups / scale[..., None])
    return _nibbles(codes), _e8m0(scale), (E2M1[codes] * scale[..., None]).flatten(-2)


def gpt_oss_mxfp4(name, weight):
    if is_stack(name):
        codes, scales, exact = _mxfp4(weight.transpose(1, 2).contiguous())
        return {name + "_blocks": codes, name + "_scales": scales}, exact.transpose(1, 2)


def packed_mxfp4(name, weight):
    if is_linear(name):
        codes, scales, exact = _mxfp4(weight)
        return {name + "_packed": codes.flatten(-2), name + "_scale": scales}, exact


def deepseek_v4(name, weight):
    """MXFP4 experts, and block FP8 whose scales are powers of two."""
    scale_name = name.removesuffix("weight") + "scale"
    if is_linear(name) and ".experts." in name:
        codes, scales, exact = _mxfp4(weight)
        return {name: codes.flatten(-2).view(torch.int8), scale_name: scales.view(torch.float8_e8m0fnu)}, exact
    if is_linear(name):
        scale, wide = _block_scales(weight, bits=0)
        codes = _e4m3(weight / wide)
        return {name: codes, scale_name: _e8m0(scale).view(torch.float8_e8m0fnu)}, codes.float() * wide


def _compressed(layout, num_bits, type, strategy, **more):
    weights = dict(symmetric=True, num_bits=num_bits, type=type, strategy=strategy) | more
    groups = {"group_0": dict(targets=["Linear"], weights=weights)}
    return dict(
        quant_method="compressed-tensors", quantization_status="compressed", format=layout, config_groups=groups
    )


_BLOCKS = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])

# name: (the form, its quantization_config)
RELEASES = {
    "fp8": (block_fp8, _BLOCKS),
    "fp8-static": (static_fp8, dict(quant_method="fp8", activation_scheme="static", weight_block_size=None)),
    "fp8-fp4": (deepseek_v4, _BLOCKS | dict(scale_fmt="ue8m0")),
    "nvfp4": (nvfp4, dict(quant_method="modelopt", quant_algo="NVFP4", group_size=16)),
    "mxfp4": (gpt_oss_mxfp4, dict(quant_method="mxfp4")),
    "ct-fp8": (channel_fp8, _compressed("float-quantized", 8, "float", "channel")),
    "ct-int8": (channel_int8, _compressed("int-quantized", 8, "int", "channel")),
    "ct-int4": (packed_integers, _compressed("pack-quantized", 4, "int", "group", group_size=32)),
    "ct-asymmetric": (
        asymmetric_int4,
        _compressed("pack-quantized", 4, "int", "group", group_size=64, symmetric=False),
    ),
    "ct-packed-int8": (
        partial(packed_integers, bits=8, group_size=None),
        _compressed("pack-quantized", 8, "int", "channel", group_size=None),
    ),
    "ct-nvfp4": (
        partial(nvfp4, is_modelopt=False),
        _compressed("nvfp4-pack-quantized", 4, "float", "tensor_group", group_size=16),
    ),
    "ct-mxfp4": (packed_mxfp4, _compressed("mxfp4-pack-quantized", 4, "float", "group", group_size=32)),
}


def quantize(release, tensors):
    """Returns the quantization_config, the tensors as released, and the same dequantized."""
    form, settings = RELEASES[release]
    stored, exact = {}, {}
    for name, tensor in tensors.items():
        parts, exact[name] = form(name, tensor.float().contiguous()) or ({name: tensor}, tensor)
        stored |= parts
    assert len(stored) > len(tensors)
    return settings, stored, exact
