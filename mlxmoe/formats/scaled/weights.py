"""Finds the tensors that together stand for one weight, and decodes them."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import mlx.core as mx

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.config import Config
from mlxmoe.formats.scaled.settings import settings_of, weight_schemes
from mlxmoe.formats.tensors import Region
from mlxmoe.kernels.dtypes import FLOAT_TYPES, mlx_type
from mlxmoe.kernels.encodings import Shape
from mlxmoe.options import is_whole

Code = Literal["e4m3", "e2m1", "int8", "offset4", "offset8"]  # an offset code is an integer plus its zero point

BITS = {"e4m3": 8, "e2m1": 4, "int8": 8, "offset4": 4, "offset8": 8}
NVFP4_GROUP = 16

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_USUAL_BLOCK = (128, 128)
_LEFT_TO_SANITIZE = ("deepseek_v41", "mimo_v2_flash", "muse_spark")  # each has a layout of its own
# We keep activations and caches as floats, so need no scales for them.
_UNUSED = re.compile(
    r"[._]((input|input_global|output|activation|prob|kv|k|v|q)_scale|weight_shape|(input|weight)_zero_point)$"
)


@dataclass(frozen=True)
class ScaledWeight:
    """A matrix, or a stack of them: each code times its block's scale, times a factor for the whole if it has one."""

    code: Code
    block: tuple[int, int]  # the rows and columns that share a scale
    regions: dict[str, Region]  # `codes` and `scales`, with equally many axes; maybe `zeros`, `factor` or `divisor`
    arrays: dict[str, mx.array]  # the same, lazily
    stand_in: Region  # where the decoded weight would lie

    @property
    def shape(self) -> Shape:
        return self.stand_in.shape

    def decode(self, parts: Mapping[str, mx.array]) -> mx.array:
        """`parts` are `arrays`, or those of one matrix of the stack."""
        scales = parts["scales"]
        if scales.dtype == mx.uint8 and self.block[1] == NVFP4_GROUP:
            scales = mx.from_fp8(scales, mx.float32)
        elif scales.dtype == mx.uint8:  # E8M0, which is a float32's exponent
            scales = (scales.astype(mx.uint32) << 23).view(mx.float32)
        scales = self.spread(scales.astype(mx.float32) * factor_of(parts))
        values = _values(self.code, parts["codes"])
        if self.code in ("offset4", "offset8"):
            values = values - self.spread(self.zero_points(parts))
        return (values * scales).astype(mlx_type(self.stand_in.dtype))

    def zero_points(self, parts: Mapping[str, mx.array]) -> mx.array:
        """Half the range, or one for each scale. Those are packed like the codes, but down the columns."""
        if "zeros" not in parts:
            return mx.full((1, 1), 1 << BITS[self.code] - 1, mx.float32)
        columns = _values(self.code, mx.contiguous(parts["zeros"].swapaxes(-1, -2)))
        return columns[..., : self.shape[-2]].swapaxes(-1, -2)

    def spread(self, scales: mx.array, group: int = 1) -> mx.array:
        """A scale for each row and each `group` columns. An axis that has a single scale is left to broadcasting."""
        if scales.shape[-2] > 1:
            scales = mx.repeat(scales, self.block[0], -2)[..., : self.shape[-2], :]
        if scales.shape[-1] > 1:
            scales = mx.repeat(scales, self.block[1] // group, -1)[..., : self.shape[-1] // group]
        return scales


def factor_of(parts: Mapping[str, mx.array]) -> mx.array:
    factor = 1 / parts["divisor"].astype(mx.float32) if "divisor" in parts else parts.get("factor", mx.array(1.0))
    return factor.astype(mx.float32).reshape(())


def _values(code: Code, codes: mx.array) -> mx.array:
    if code == "e4m3":
        return mx.from_fp8(codes, mx.float32)
    if code == "int8":
        return codes.astype(mx.float32)
    codes = codes.view(mx.uint8)
    if BITS[code] == 4:
        codes = mx.stack([codes & 15, codes >> 4], axis=-1).flatten(-2)
    if code == "e2m1":
        return mx.array([*_E2M1, *(-value for value in _E2M1)])[codes]
    return codes.astype(mx.float32)


def take_weights(config: Config, regions: dict[str, Region], lazy: Mapping[str, mx.array]) -> dict[str, ScaledWeight]:
    """Removes their tensors from `regions`. Each is under the name that the unquantized weight has."""
    settings = settings_of(config)
    has_zeros = any(scheme.get("symmetric") is False for scheme in weight_schemes(settings))
    found = {name: parts for name in regions if (parts := _part_names(name, regions, has_zeros))}
    if not found or config["model_type"].startswith(_LEFT_TO_SANITIZE):
        return {}
    taken = {name for parts in found.values() for name in parts.values()}
    taken |= {name for name in regions if _UNUSED.search(name)}
    floats = [region for name, region in regions.items() if name not in taken and region.dtype in FLOAT_TYPES]
    dtype = max(floats, key=lambda region: region.nbytes).dtype if floats else "bfloat16"
    schemes, block, weights = weight_schemes(settings), _stated_block(settings), {}
    for name, parts in found.items():
        own, arrays = ({part: each[key] for part, key in parts.items()} for each in (regions, lazy))
        weights[name.removesuffix("_packed")] = _weight(name, own, arrays, schemes, block, dtype)  # type: ignore[arg-type]
    for name in taken:
        del regions[name]
    return weights


def _part_names(name: str, regions: Mapping[str, Region], has_zeros: bool) -> dict[str, str] | None:
    """None unless this tensor holds codes."""
    if regions[name].dtype not in ("uint8", "int8", "int32") or len(regions[name].shape) not in (2, 3):
        return None
    weight = name.removesuffix("_packed")
    spellings = [f"{weight}_scale_inv", f"{weight}_scale"]
    if weight.endswith(".weight"):
        spellings.append(weight.removesuffix("weight") + "scale")  # DeepSeek V4
        spellings.append(re.sub(r"\.shard_\d+\.weight$", ".weight", weight) + "_scale")  # one for a whole table
    scales = next((each for each in spellings if each in regions), None)
    if scales is None:
        return None
    parts = {"codes": name, "scales": scales, "factor": f"{weight}_scale_2", "divisor": f"{weight}_global_scale"}
    parts |= {"zeros": f"{weight}_zero_point"} if has_zeros else {}
    return {part: each for part, each in parts.items() if each in regions}


def _weight(
    name: str,
    regions: dict[str, Region],
    arrays: dict[str, mx.array],
    schemes: list[Config],
    block: list[int],
    dtype: str,
) -> ScaledWeight:
    codes, scales = regions["codes"], regions["scales"]
    grid = (*scales.shape, 1, 1, 1)[: len(codes.shape)]
    code = _code(name, regions, schemes)
    shape = (*codes.shape[:-1], codes.nbytes // max(1, math.prod(codes.shape[:-1])) * 8 // BITS[code or "int8"])
    rows, columns = map(_block_size, shape[-2:], grid[-2:], block)
    fits = math.prod(grid) == math.prod(scales.shape) and grid[:-2] in ((), (1,), shape[:-2])
    has_one_factor = all(math.prod(regions[part].shape) == 1 for part in regions.keys() & {"factor", "divisor"})
    if zeros := regions.get("zeros"):
        packed = (*grid[:-2], math.ceil(shape[-2] * BITS[code or "int8"] / 32), grid[-1])
        fits = fits and rows == 1 and (codes.dtype, zeros.dtype, zeros.shape) == ("int32", "int32", packed)
    if not (code and rows and columns and fits and has_one_factor and scales.dtype in (*FLOAT_TYPES, "uint8")):
        raise CheckpointError(
            f"The encoding of {name} is not supported: {codes.dtype} codes {list(codes.shape)} with {scales.dtype} "
            f"scales {list(scales.shape)}{' and zero points' * bool(zeros)}. Use the original weights, or an MLX copy."
        )
    regions = regions | {"scales": Region.packed(scales.path, scales.offset, scales.dtype, grid)}
    arrays = arrays | {"scales": arrays["scales"].reshape(grid)}
    return ScaledWeight(code, (rows, columns), regions, arrays, Region.packed(Path(name), 0, dtype, shape))


def _code(name: str, regions: Mapping[str, Region], schemes: list[Config]) -> Code | None:
    codes, scales = regions["codes"], regions["scales"]
    groups = scales.shape[-1] if len(scales.shape) == len(codes.shape) else 1
    if codes.dtype == "int32":  # only the config tells how many codes are in a word
        for scheme in schemes:
            bits, size = scheme.get("num_bits"), scheme.get("group_size", 0)
            columns = codes.shape[-1] * 32 // bits if bits in (4, 8) and scheme.get("type", "int") == "int" else 0
            if columns and groups == (math.ceil(columns / size) if is_whole(size) and size > 0 else 1):
                return "offset4" if bits == 4 else "offset8"
        return None
    is_mxfp4 = scales.dtype == "uint8" and groups * 16 == codes.shape[-1]  # 16 bytes hold a group of 32
    if name.endswith("_packed") or "factor" in regions or is_mxfp4:
        return "e2m1"
    return "e4m3" if codes.dtype == "uint8" else "int8"


def _stated_block(settings: Config) -> list[int]:
    stated = [settings.get("weight_block_size"), *(each.get("block_structure") for each in weight_schemes(settings))]
    pairs = (each for each in stated if isinstance(each, list) and len(each) == 2)
    return next((pair for pair in pairs if all(is_whole(size) and size > 0 for size in pair)), list(_USUAL_BLOCK))


def _block_size(length: int, scales: int, stated: int) -> int | None:
    """Along one axis. Only a block of the stated size may be cut short at the end."""
    if scales > 1 and math.ceil(length / stated) == scales:
        return stated
    return length // scales if scales and length % scales == 0 else None
