"""What both containers are read with, and into. Nothing that a file claims is believed before it is checked."""

import math
import mmap
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.tensors import Region
from mlxmoe.kernels.encodings import BLOCKS, Encoding, Shape

TYPES = {
    0: "float32", 1: "float16", 30: "bfloat16", 26: "int32",
    2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 39: "MXFP4", 40: "NVFP4",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 34: "TQ1_0", 35: "TQ2_0",
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL",
    21: "IQ3_S", 22: "IQ2_S", 23: "IQ4_XS", 29: "IQ1_M", 41: "Q1_0", 42: "Q2_0",
}  # fmt: skip
OTHER_TYPES = {9: "Q8_1", 15: "Q8_K", 24: "I8", 25: "I16", 27: "I64", 28: "F64", 43: "F8_E4M3"}

# Each is many times what any real file has.
MAX_STRING = 1 << 25
MAX_VALUES = 1 << 22  # in a whole header
MAX_TENSORS = 1 << 17


@dataclass(frozen=True)
class Entry:
    """A tensor. Its region has a row of bytes for each row of weights, unless it is plain."""

    encoding: Encoding
    shape: Shape
    region: Region


@dataclass
class Container:
    files: list[Path]
    metadata: dict[str, Any]
    tensors: dict[str, Entry]
    unreadable: dict[str, int] = field(default_factory=dict)  # the other tensors, with the numbers of their types


def type_error(path: Path, name: str, type_id: int) -> CheckpointError:
    kind = f"unsupported type {OTHER_TYPES[type_id]}" if type_id in OTHER_TYPES else f"unknown tensor type {type_id}"
    return CheckpointError(f"{path} stores {name!r:.80} in the {kind}. Choose another quantization.")


class Cursor:
    def __init__(self, path: Path, data: mmap.mmap) -> None:
        self.path, self.data, self.at = path, data, 0
        self._values_left = MAX_VALUES

    def damaged(self, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.path} is damaged: {problem}. Download or copy it again.")

    def need(self, size: int, what: str) -> None:
        if self.at + size > len(self.data):
            raise CheckpointError(
                f"{self.path} is truncated: {what} would end at byte {self.at + size}, and it has {len(self.data)}. "
                "Download or copy it again."
            )

    def take(self, size: int) -> bytes:
        if size > MAX_STRING:
            raise self.damaged(f"its header claims an absurd length of {size} bytes")
        self.need(size, "its header")
        self.at += size
        return self.data[self.at - size : self.at]

    def number(self, code: str) -> Any:
        return struct.unpack(f"<{code}", self.take(struct.calcsize(code)))[0]

    def expect(self, count: int, what: str, most: int = MAX_VALUES) -> int:
        """Call this before reading `count` of anything."""
        self._values_left -= count
        if count > most or self._values_left < 0:
            raise self.damaged(f"its header claims an absurd count of {count} {what}")
        return count

    def entry(self, name: str, kind: str | None, type_id: int, shape: Shape, offset: int) -> Entry:
        """A tensor that lies wholly inside the file."""
        if kind is None:
            raise type_error(self.path, name, type_id)
        encoding = Encoding.of_blocks(kind) if kind in BLOCKS else Encoding.plain(kind)
        if not shape or not all(0 < size < 2**31 for size in shape) or math.prod(shape) >= 2**48:
            raise self.damaged(f"the tensor {name!r} has the absurd shape {list(shape)}")
        if encoding.block and shape[-1] % encoding.block.weights:
            raise self.damaged(f"the rows of {name!r} are not whole {kind} blocks")
        region = Region.packed(self.path, offset, *encoding.parts(shape)["weight"])
        self.need(region.end - self.at, f"the tensor {name!r}")
        return Entry(encoding, shape, region)


@contextmanager
def cursor_over(path: Path) -> Iterator[Cursor]:
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            yield Cursor(path, data)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None


def magic_of(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(4)
    except OSError as error:
        raise CheckpointError(f"Cannot read {path}: {error.strerror}.") from None
