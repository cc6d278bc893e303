"""Turns what `sanitize` made of the stand-ins into the model's tensors.

Whole rows of an encoding that MLX has too keep their codes. Anything else is decoded.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxmoe.architectures.skeleton import expert_layers
from mlxmoe.formats.scaled.weights import BITS, NVFP4_GROUP, ScaledWeight, factor_of
from mlxmoe.formats.tensors import Decoded, Region, Stored, Tensor
from mlxmoe.formats.tracing import untraced
from mlxmoe.kernels.dtypes import HostArray, from_host, itemsize, to_host
from mlxmoe.kernels.encodings import NVFP4_RANGE, Encoding

Piece = tuple[Region, ScaledWeight]  # a region of a stand-in, and whose it is


def place(model: nn.Module, named: Mapping[str, mx.array], weights: Sequence[ScaledWeight]) -> dict[str, Tensor]:
    sources = {weight.stand_in.path: weight for weight in weights}
    quantizable = {path for path, layer in model.named_modules() if hasattr(layer, "to_quantized")}
    experts = {f"{path}.{name}" for path, names in expert_layers(model).items() for name in names}
    tensors: dict[str, Tensor] = {}
    for name, array in named.items():
        tensor, path = untraced(array), name.removesuffix(".weight")
        if not isinstance(tensor, Stored) or not any(region.path in sources for region in tensor.regions):
            tensors[name] = tensor
            continue
        pieces = [(region, sources[region.path]) for region in tensor.regions if region.path in sources]
        is_all_scaled = len(pieces) == len(tensor.regions)
        if is_all_scaled and path in quantizable and (encoding := _shared_encoding(pieces, path in experts)):
            tensors |= {f"{path}.{part}": each for part, each in _parts(pieces, encoding).items()}
        elif is_all_scaled and path in experts and all(_is_in_one_matrix(each, sources) for each in tensor.members):
            own = {region.path: weight for region, weight in pieces}  # the others' arrays must be free to go once read
            tensors[name] = Decoded(tensor.dtype, tensor.shape, partial(_decode_member, tensor, own))
        else:
            tensors[name] = mx.array(array)
    return tensors


def _in_mlx(weight: ScaledWeight) -> Encoding | None:
    """The encoding of MLX's that holds the same codes and gives the same weights."""
    scale_type, columns = weight.regions["scales"].dtype, math.gcd(weight.block[1], weight.shape[-1])
    if weight.code == "e2m1" and scale_type == "uint8" and weight.block[1] == NVFP4_GROUP:
        return Encoding("nvfp4", 4, NVFP4_GROUP)
    if columns % 32 or _has_factor(weight) or weight.code == "int8":
        return None
    if weight.code in ("e2m1", "e4m3"):
        return Encoding(f"mxfp{BITS[weight.code]}", BITS[weight.code], 32) if scale_type == "uint8" else None
    return None if scale_type == "uint8" else Encoding("affine", BITS[weight.code], math.gcd(columns, 128), scale_type)


def _has_factor(weight: ScaledWeight) -> bool:
    return "factor" in weight.regions or "divisor" in weight.regions


def _shared_encoding(pieces: Sequence[Piece], is_expert: bool) -> Encoding | None:
    encodings = {_in_mlx(weight) for _, weight in pieces}
    needs_factor = any(_has_factor(weight) for _, weight in pieces)  # which only a layer of experts takes
    if len(encodings) > 1 or (needs_factor and not is_expert) or not all(_is_whole_rows(*each) for each in pieces):
        return None
    return encodings.pop()


def _row_bytes(region: Region) -> int:
    return region.shape[-1] * itemsize(region.dtype)


def _is_whole_rows(region: Region, weight: ScaledWeight) -> bool:
    row = _row_bytes(weight.stand_in)
    steps = [stride for size, stride in zip(region.shape[:-1], region.strides, strict=False) if size > 1]
    is_row = _row_bytes(region) == row and region.strides[-1] == itemsize(region.dtype)
    return is_row and not any(place % row for place in (region.offset, *steps))


def _parts(pieces: Sequence[Piece], encoding: Encoding) -> dict[str, Tensor]:
    def as_words(codes: Region) -> Region:
        return Region.packed(codes.path, codes.offset, "uint32", (*codes.shape[:-1], _row_bytes(codes) // 4))

    def by_group(grid_of: Callable[[ScaledWeight], mx.array]) -> mx.array:
        """From something that each block has to the same for each of MLX's groups."""
        joined = []
        for region, weight in pieces:
            shape = (*weight.shape[:-1], weight.shape[-1] // encoding.group_size)
            whole = mx.contiguous(mx.broadcast_to(weight.spread(grid_of(weight), encoding.group_size), shape))
            rows = _same_rows(region, Region.packed(Path(), 0, "uint8", shape))  # so strides count elements
            joined.append(mx.as_strided(whole, rows.shape, rows.strides, rows.offset))
        return mx.concatenate(joined)

    parts: dict[str, Tensor] = {
        "weight": Stored(tuple(_same_rows(region, as_words(weight.regions["codes"])) for region, weight in pieces))
    }
    if all(_has_mlx_scales(weight, encoding) for _, weight in pieces):
        parts["scales"] = Stored(tuple(_same_rows(region, weight.regions["scales"]) for region, weight in pieces))
    else:
        parts["scales"] = by_group(lambda weight: weight.arrays["scales"])
    if encoding.kind == "affine":
        parts["biases"] = by_group(_biases)
    if any(_has_factor(weight) for _, weight in pieces):
        factors = [mx.broadcast_to(factor_of(weight.arrays), region.shape[:1]) for region, weight in pieces]
        parts["global_scale"] = NVFP4_RANGE * mx.concatenate(factors)
    return parts


def _biases(weight: ScaledWeight) -> mx.array:
    scales = weight.arrays["scales"]
    return (-weight.zero_points(weight.arrays) * scales).astype(scales.dtype)


def _has_mlx_scales(weight: ScaledWeight, encoding: Encoding) -> bool:
    return weight.regions["scales"].shape == encoding.parts(weight.shape)["scales"][1]


def _same_rows(region: Region, part: Region) -> Region:
    """The rows of `part` that have the same numbers as this region's rows have in their stand-in."""
    theirs, ours = _row_bytes(region), _row_bytes(part)
    strides = (*(stride // theirs * ours for stride in region.strides[:-1]), itemsize(part.dtype))
    offset = part.offset + region.offset // theirs * ours
    return Region(part.path, offset, part.dtype, (*region.shape[:-1], part.shape[-1]), strides)


def _matrix_bytes(weight: ScaledWeight) -> int:
    return weight.shape[-2] * _row_bytes(weight.stand_in)


def _is_in_one_matrix(member: Region, sources: Mapping[Path, ScaledWeight]) -> bool:
    size = _matrix_bytes(sources[member.path])
    return member.offset // size == (member.end - 1) // size


def _decode_member(
    stack: Stored, sources: Mapping[Path, ScaledWeight], index: int, read: Callable[[Stored], HostArray]
) -> HostArray:
    member = stack.members[index]
    weight = sources[member.path]
    number, parts = member.offset // _matrix_bytes(weight), {}
    for name, region in weight.regions.items():
        own = Stored((region,)).members[number % region.shape[0]] if len(region.shape) == 3 else region
        parts[name] = from_host(read(Stored((own,))), own.dtype)
    matrix = np.ascontiguousarray(to_host(weight.decode(parts)))
    return member.within(matrix, number * _matrix_bytes(weight))
