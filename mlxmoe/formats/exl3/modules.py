"""Gathers and checks the tensors that stand for one linear layer's weight."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.tensors import Region
from mlxmoe.kernels.dtypes import FLOAT_TYPES, HostArray
from mlxmoe.kernels.encodings import Shape
from mlxmoe.kernels.exl3 import BLOCK, MULTIPLIERS, RATES, TILE, Exl3, unpack_signs

Read = Callable[[Region], HostArray]

_FLAGS = ("mcg", "mul1")
_OWN_TENSORS = ("trellis", "suh", "svh", "su", "sv", *_FLAGS)


@dataclass(frozen=True)
class Module:
    name: str
    encoding: Exl3
    shape: Shape  # [outputs, inputs], padding included
    parts: dict[str, Region | HostArray]  # flat; only signs that were packed are in memory
    bias: Region | None


def damaged(location: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{location} {problem}. Download it again, or quantize it again with a newer ExLlamaV3.")


def take_modules(location: Path, regions: dict[str, Region], read: Read | None) -> list[Module]:
    """Removes their tensors from `regions`. Without `read`, the files are only headers."""
    names = {stem for stem, _, last in (name.rpartition(".") for name in regions) if last in _OWN_TENSORS}
    modules = []
    for name in sorted(names):
        own = {part: regions.pop(f"{name}.{part}") for part in (*_OWN_TENSORS, "bias") if f"{name}.{part}" in regions}
        try:
            if f"{name}.weight" in regions:
                raise _Unfit(f"has both {name}.weight and the EXL3 tensors that replace it")
            modules.append(_module(name, own, read))
        except _Unfit as problem:
            raise damaged(location, str(problem)) from None
    return modules


class _Unfit(Exception):
    pass


def _module(name: str, own: dict[str, Region], read: Read | None) -> Module:
    if "trellis" not in own:
        raise _Unfit(f"lacks the tensor {name}.trellis")
    trellis, codebook = own["trellis"], _codebook(name, own, read)
    down, across, length = trellis.shape if len(trellis.shape) == 3 else (0, 0, 0)
    inputs, outputs, rate = down * TILE, across * TILE, length / 8
    if trellis.dtype != "int16" or rate not in RATES or not inputs * outputs or inputs % BLOCK or outputs % BLOCK:
        wanted = "int16 [inputs / 16, outputs / 16, 16 * bits], with sides in 128s, and 1 to 8, 1.5, 2.5 or 3.5 bits"
        raise _wrong_shape(f"{name}.trellis", trellis, wanted)
    if rate % 2 and codebook != "mul1":
        raise _Unfit(f"lacks the tensor {name}.mul1, which a trellis of {rate / 2} bits has")
    bias = own.get("bias")
    if bias and (bias.dtype not in FLOAT_TYPES or bias.shape != (outputs,)):
        raise _wrong_shape(f"{name}.bias", bias, f"float16 [{outputs}]")
    parts = {
        "trellis": trellis.viewed(np.ravel),
        "suh": _factors(name, own, "su", inputs, read),
        "svh": _factors(name, own, "sv", outputs, read),
    }
    return Module(name, Exl3.of(int(rate), codebook), (outputs, inputs), parts, bias)


def _wrong_shape(name: str, found: Region, wanted: str) -> _Unfit:
    return _Unfit(f"has {name} of the wrong shape or type: {found.dtype} {list(found.shape)}, not {wanted}")


def _codebook(name: str, own: dict[str, Region], read: Read | None) -> str:
    flags = [flag for flag in _FLAGS if flag in own]
    if len(flags) > 1:
        raise _Unfit(f"names two codebooks, in {name}.mcg and {name}.mul1")
    for flag in flags:
        if own[flag].dtype not in ("int32", "uint32") or own[flag].nbytes != 4:
            raise _wrong_shape(f"{name}.{flag}", own[flag], "one int32")
        if read and (found := read(own[flag]).view(np.uint32).item()) != MULTIPLIERS[flag]:
            raise _Unfit(f"has the unknown multiplier {found:#010x} in {name}.{flag}, not {MULTIPLIERS[flag]:#010x}")
    return flags[0] if flags else "3inst"


def _factors(name: str, own: dict[str, Region], signs: str, channels: int, read: Read | None) -> Region | HostArray:
    part, dtype, length = (f"{signs}h", "float16", channels) if f"{signs}h" in own else (signs, "int16", channels // 16)
    if part not in own:
        raise _Unfit(f"lacks the tensor {name}.{signs}h (or the older {name}.{signs})")
    if (own[part].dtype, own[part].shape) != (dtype, (length,)):
        raise _wrong_shape(f"{name}.{part}", own[part], f"the {dtype} [{length}] that {name}.trellis calls for")
    if part != signs:
        return own[part]
    return unpack_signs(read(own[part]) if read else np.zeros(length, np.int16))
