"""Which experts are a rank's own: the same run of each layer's, as near equal in length as can be."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mlxmoe.errors import RankError
from mlxmoe.formats.checkpoint import Checkpoint, Matrix
from mlxmoe.formats.tensors import Stored
from mlxmoe.kernels.dtypes import Host


class Shard:
    def __init__(self, whole: Checkpoint, rank: int, size: int) -> None:
        self._whole, self.rank, self.size = whole, rank, size
        counts = [whole.matrices[f"{path}.{names[0]}"].shape[0] for path, names in whole.expert_layers.items()]
        if min(counts, default=0) < size:
            has = f"only {min(counts)} experts in a layer" if counts else "no experts"
            raise RankError(f"{whole.location} has {has}, so {size} ranks cannot share them. Run it on fewer.")
        # Rank 0, which has the rest of the model too, never gets more than another.
        edges = [[count * each // size for each in range(size + 1)] for count in counts]
        self.held = [slice(layer[rank], layer[rank + 1]) for layer in edges]
        self.owners: list[Host] = [np.repeat(np.arange(size), np.diff(layer)) for layer in edges]  # [layer][expert]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The model without the other ranks' experts; and beyond rank 0, with nothing but the expert layers."""
        whole = self._whole
        matrices, tensors = dict(whole.matrices), whole.tensors
        for (path, names), held in zip(whole.expert_layers.items(), self.held, strict=True):
            matrices |= {f"{path}.{name}": _sliced(matrices[f"{path}.{name}"], held) for name in names}
        if self.rank > 0:
            within = tuple(f"{path}." for path in whole.expert_layers)
            matrices = {path: matrix for path, matrix in matrices.items() if matrix.role == "expert"}
            tensors = {path: tensor for path, tensor in tensors.items() if path.startswith(within)}
        own = replace(whole, matrices=matrices, tensors=tensors)
        own.dtype = whole.dtype  # which a part of the weights might not agree with
        return own

    def choices(self, layer: int, chosen: Host) -> tuple[Host | None, Host]:
        """This rank's among a router's choices, [tokens, k], as its store numbers them, after each one's token.

        One token's are a single row, which needs no list of tokens. Otherwise each has a row to itself.
        """
        is_own = self.owners[layer][chosen] == self.rank
        experts = chosen[is_own].astype(np.int32) - self.held[layer].start
        return (None, experts[None]) if len(chosen) == 1 else (is_own.nonzero()[0], experts[:, None])


def _sliced(stack: Matrix, held: slice) -> Matrix:
    parts = {
        name: part.rows(held.start, held.stop) if isinstance(part, Stored) else part[held]
        for name, part in stack.parts.items()
    }
    return replace(stack, shape=(held.stop - held.start, *stack.shape[1:]), parts=parts)
