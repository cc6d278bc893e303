"""The safetensors container: 8 bytes of header length, a JSON header, then the tensors back to back."""

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.adapters import is_adapter_file
from mlxmoe.formats.folders import without_litter
from mlxmoe.formats.tensors import Region
from mlxmoe.kernels.dtypes import itemsize
from mlxmoe.kernels.encodings import Shape
from mlxmoe.options import is_whole

INDEX = "model.safetensors.index.json"
MAX_HEADER = 100_000_000  # the format's own limit
PAGE = 16384  # Apple Silicon's, whatever machine writes the file

DTYPES = {
    "F32": "float32", "F16": "float16", "BF16": "bfloat16", "BOOL": "bool",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
}  # fmt: skip
_FP8_DTYPES = {"F8_E4M3": "uint8", "F8_E8M0": "uint8"}  # bytes, as MLX loads them

_SIDECAR = re.compile(r"/|^optiq_|^(model[-_.])?(mtp|eagle3|dflash|mmproj)[-_.]")


def refuse_lfs_pointer(path: Path, start: bytes) -> None:
    if start.startswith(b"version https://git-lfs"):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def read_header(path: Path) -> dict[str, Region]:
    """Every tensor's place, checked against the size of the file."""
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            start = file.read(32)
            refuse_lfs_pointer(path, start)
            length = int.from_bytes(start[:8], "little")
            if length > MAX_HEADER:
                raise _damaged(path, f"is not a safetensors, GGUF or GGML file: its header claims {length} bytes")
            if 8 + length > size:
                raise _damaged(path, f"is truncated: it has {size} bytes, and its header alone claims {8 + length}")
            file.seek(8)
            header = dict(json.loads(file.read(length)))
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, RecursionError):
        raise _damaged(path, "is not a safetensors file: its header is not a JSON object") from None

    header.pop("__metadata__", None)
    regions = {name: _region(path, name, entry, 8 + length) for name, entry in header.items()}
    reached = 8 + length
    for name, region in sorted(regions.items(), key=lambda item: (item[1].offset, item[1].end)):
        if region.offset < reached:
            raise _damaged(path, f"has a damaged header: {name} overlaps another tensor")
        reached = region.end
    if reached > size:
        raise _damaged(path, f"is truncated: it has {size} bytes, and its header describes {reached}")
    return regions


def _region(path: Path, name: str, entry: Any, data_start: int) -> Region:
    try:
        code, shape, (begin, end) = str(entry["dtype"]), tuple(entry["shape"]), entry["data_offsets"]
        if not all(is_whole(number) and number >= 0 for number in (*shape, begin, end)) or len(shape) > 8:
            raise ValueError
    except (KeyError, TypeError, ValueError):
        raise _damaged(path, f"has a damaged header: the entry of {name} is malformed") from None
    dtype = DTYPES.get(code) or _FP8_DTYPES.get(code)
    if dtype is None:
        raise CheckpointError(f"{path} stores {name} as {code}, which MLX does not have. Use a bfloat16 copy.")
    region = Region.packed(path, data_start + begin, dtype, shape)
    if region.nbytes != end - begin:
        raise _damaged(
            path, f"has a damaged header: {name} has a size of {end - begin} bytes, and a shape of {region.nbytes}"
        )
    return region


def _damaged(path: Path, problem: str) -> CheckpointError:
    return CheckpointError(f"{path} {problem}. Download or copy it again.")


def holds_model(names: Collection[str]) -> bool:
    """Whether a folder with these files has a model in safetensors, and not just an extra beside a GGUF model."""
    return "config.json" in names and any(not _SIDECAR.search(name) for name in shard_names(names, {}))


def shard_names(present: Collection[str], index: Mapping[str, Any]) -> list[str]:
    """The files that make up the model, given a folder's file names and its index. Some may be missing."""
    weight_map = index.get("weight_map")
    listed = {str(name) for name in weight_map.values()} if isinstance(weight_map, dict) else set()
    files = [name for name in without_litter(present) if name.endswith(".safetensors") and "/" not in name]
    files = [name for name in files if not is_adapter_file(name)]
    found = {name for name in files if name.startswith("model")} or set(files)
    listed, found = _without_sidecars(listed), _without_sidecars(found)
    # Some converted models carry the index of their source, which lists none of their own files.
    if listed and (listed & set(files) or not found):
        return sorted(listed)
    for name in list(found):
        if series := re.fullmatch(r"(.*-)(\d{1,5})(-of-0*(\d{1,4})\.safetensors)", name):
            stem, number, ending, count = series.groups()
            found |= {f"{stem}{n:0{len(number)}}{ending}" for n in range(1, int(count) + 1)}
    return sorted(found)


def _without_sidecars(names: set[str]) -> set[str]:
    """OptiQ and others keep a vision tower or a draft head in a file of its own, and may list that in the index."""
    return {name for name in names if not _SIDECAR.search(name)} or names


def lay_out(path: Path, tensors: Mapping[str, tuple[str, Shape]]) -> tuple[bytes, dict[str, Region]]:
    """A header for these types and shapes, and where each tensor then belongs.

    The format allows no gaps. But the header can be padded to a page, and tensors can go in falling order of the power
    of two that divides their size, which aligns each as well as its size allows.
    """
    sizes = {name: itemsize(dtype) * math.prod(shape) for name, (dtype, shape) in tensors.items()}
    codes = {dtype: code for code, dtype in DTYPES.items()}
    entries: dict[str, Any] = {}
    offset = 0
    for name in sorted(tensors, key=lambda name: -math.gcd(sizes[name], PAGE)):
        dtype, shape = tensors[name]
        entries[name] = {"dtype": codes[dtype], "shape": shape, "data_offsets": [offset, offset + sizes[name]]}
        offset += sizes[name]
    text = json.dumps({"__metadata__": {"format": "mlx"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-(8 + len(text)) % PAGE)
    header = len(text).to_bytes(8, "little") + text
    places = {name: len(header) + entry["data_offsets"][0] for name, entry in entries.items()}
    return header, {name: Region.packed(path, places[name], *tensors[name]) for name in tensors}
