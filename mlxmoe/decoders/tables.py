"""Lookup tables that stay on disk. Only the rows that a pass asks for are read."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxmoe.formats.checkpoint import Matrix
from mlxmoe.formats.files import Files, read_fully
from mlxmoe.formats.tensors import Stored
from mlxmoe.kernels.dtypes import HostArray, from_host, numpy_type
from mlxmoe.kernels.encodings import Encoding
from mlxmoe.kernels.reencode import reencode
from mlxmoe.kernels.reference import widen

READERS = 8  # threads; rows are far apart, so the cost is the wait for each
LEAST_READS = 4  # that are worth starting a thread for


class DiskTable(nn.Module):
    """Takes the place of an embedding."""

    def __init__(self, files: Files, matrix: Matrix, dtype: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._files, self._matrix, self._dtype = files, matrix, dtype
        self.columns = matrix.shape[1]

    def __call__(self, indices: mx.array) -> mx.array:
        numbers, places = np.unique(np.asarray(indices), return_inverse=True)
        parts, encoding = self._read(numbers), self._matrix.encoding
        if encoding.kind == "affine":  # or the weights would be rounded to the type of the scales
            parts |= {name: widen(parts[name], encoding.dtype) for name in ("scales", "biases")}
            encoding = replace(encoding, dtype="float32")
        rows = from_host(reencode(parts, encoding, Encoding.plain(self._dtype))["weight"], self._dtype)
        return rows[mx.array(places.reshape(indices.shape))]

    def _read(self, numbers: HostArray) -> dict[str, HostArray]:
        parts, reads = {}, []
        for name, part in self._matrix.parts.items():
            assert isinstance(part, Stored)  # any other table has been converted
            parts[name] = np.empty((len(numbers), part.shape[1]), numpy_type(part.dtype))
            starts = np.cumsum([0, *(region.shape[0] for region in part.regions)])
            shards = np.searchsorted(starts, numbers, side="right") - 1
            for row, shard, number in zip(
                parts[name], shards.tolist(), (numbers - starts[shards]).tolist(), strict=True
            ):
                region = part.regions[shard]
                reads.append((region.path, region.offset + number * region.strides[0], row.view(np.uint8).data))

        def read_share(first: int) -> None:
            for path, start, into in reads[first::threads]:
                read_fully(path, self._files.descriptor(path), [into], start, start + len(into))

        threads = max(1, min(READERS, len(reads) // LEAST_READS))
        with ThreadPoolExecutor(threads, "mlxmoe-table") as pool:
            list(pool.map(read_share, range(threads)))
        for path in {path for path, _, _ in reads}:
            self._files.check_as_opened(path, os.fstat(self._files.descriptor(path)))
        return parts


def tables_among(matrices: Mapping[str, Matrix]) -> dict[str, Matrix]:
    """By path. A table's shards are made one, so that the rows of all are read at once."""
    shards: dict[str, dict[str, Matrix]] = defaultdict(dict)
    for path, matrix in matrices.items():
        if matrix.role == "table":
            shards[path.partition(".shards.")[0]][path] = matrix
    tables: dict[str, Matrix] = {}
    for path, own in shards.items():
        is_uniform = len({matrix.encoding for matrix in own.values()}) == 1
        tables |= {path: _joined(list(own.values()))} if is_uniform else own
    return tables


def _joined(shards: Sequence[Matrix]) -> Matrix:
    first = shards[0]
    parts = {name: Stored.joined([shard.parts[name] for shard in shards]) for name in first.parts}  # type: ignore[misc]
    return replace(first, shape=(sum(shard.shape[0] for shard in shards), first.shape[1]), parts=dict(parts))
