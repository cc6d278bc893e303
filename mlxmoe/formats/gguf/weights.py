"""A file's tensors, and ways to cut, join and reorder them that read nothing.

Blocks never span rows, so whole rows can be moved whatever the encoding.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlxmoe.errors import CheckpointError
from mlxmoe.formats.files import Files
from mlxmoe.formats.gguf.container import Entry
from mlxmoe.formats.tensors import Stored
from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.kernels.encodings import Encoding, Shape
from mlxmoe.kernels.exl3 import Sliced
from mlxmoe.kernels.reference import decode


@dataclass(frozen=True)
class Weight:
    encoding: Encoding
    shape: Shape
    stored: Stored
    column_order: tuple[int, ...] = ()  # see `Matrix`
    slices: tuple["Weight", ...] = ()  # if it was joined from unlike encodings

    @classmethod
    def joined(cls, parts: Sequence["Weight"]) -> "Weight":
        shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
        stored, encodings = Stored.joined([part.stored for part in parts]), [part.encoding for part in parts]
        if len(set(encodings)) == 1:
            return cls(encodings[0], shape, stored)
        return cls(Sliced.of(0, encodings, [part.shape for part in parts]), shape, stored, slices=tuple(parts))

    def rows(self, runs: Iterable[slice]) -> "Weight":
        """These runs of the first axis, one after another."""
        pieces = [self.stored.rows(run.start, run.stop) for run in runs]
        stored = Stored.joined(pieces)
        return Weight(self.encoding, (stored.shape[0], *self.shape[1:]), stored)

    def sliced(self, *index: slice) -> "Weight":
        """Any axis of a plain tensor, or any but the last of a quantized one. It must still be one region."""
        (region,) = self.stored.regions
        region = region.viewed(lambda view: view[index])
        return Weight(self.encoding, (*region.shape[: len(index)], *self.shape[len(index) :]), Stored((region,)))

    def reshaped(self, shape: Shape) -> "Weight":
        """It must still be one region."""
        (region,) = self.stored.regions
        stored_shape = self.encoding.parts(shape)["weight"][1]
        return Weight(self.encoding, shape, Stored((region.viewed(lambda view: view.reshape(stored_shape)),)))

    def read(self) -> HostArray:
        """A small tensor's values, as float32. Those of a model that is not downloaded yet are zeros."""
        if self.slices:
            return np.concatenate([each.read() for each in self.slices])
        with Files({region.path for region in self.stored.regions}) as files:
            return decode(self.encoding, {"weight": files.copy(self.stored)})


def with_experts_stacked(path: Path, entries: Mapping[str, Entry], interleaves_gate_up: bool) -> dict[str, Weight]:
    """Early files have a tensor for each expert, and some new ones fuse gate and up."""
    weights: dict[str, Weight] = {}
    singles: dict[str, dict[int, Weight]] = defaultdict(dict)
    for name, entry in entries.items():
        weight = Weight(entry.encoding, entry.shape, Stored((entry.region,)))
        is_divisible = len(entry.shape) > 1 + entry.encoding.is_quantized and entry.shape[1] % 2 == 0
        if match := re.fullmatch(r"(blk\.\d+\.ffn_(?:gate|up|down))\.(\d{1,5})\.weight", name):
            singles[f"{match[1]}_exps.weight"][int(match[2])] = weight.reshaped((1, *weight.shape))
        elif ".ffn_gate_up_exps." in name and is_divisible:
            half = entry.shape[1] // 2
            halves = (slice(0, None, 2), slice(1, None, 2)) if interleaves_gate_up else (slice(half), slice(half, None))
            for part, rows in zip(("gate", "up"), halves, strict=True):
                weights[name.replace("gate_up", part)] = weight.sliced(slice(None), rows)
        else:
            weights[name] = weight
    for name, each in singles.items():
        if sorted(each) != list(range(len(each))) or len({(e.encoding, e.shape) for e in each.values()}) > 1:
            raise CheckpointError(f"{path} has experts that are missing or unalike in {name}. Convert it again.")
        weights[name] = Weight.joined([each[number] for number in range(len(each))])
    return weights
