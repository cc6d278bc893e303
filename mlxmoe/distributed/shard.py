"""Which experts are a rank's own: the same run of each layer's, as near equal in length as can be."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from mlxmoe.errors import RankError
from mlxmoe.formats.checkpoint import Checkpoint
from mlxmoe.formats.tensors import Decoded, Stored, Tensor
from mlxmoe.kernels.dtypes import HostArray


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
        self.owners: list[HostArray] = [
            np.repeat(np.arange(size), np.diff(layer)) for layer in edges
        ]  # [layer][expert]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The model without the other ranks' experts; and beyond rank 0, with nothing but the expert layers."""
        whole = self._whole
        matrices, tensors = dict(whole.matrices), dict(whole.tensors)
        for (path, names), held in zip(whole.expert_layers.items(), self.held, strict=True):
            for stack in (f"{path}.{name}" for name in names):
                parts = {name: _sliced(part, held) for name, part in matrices[stack].parts.items()}
                shape = held.stop - held.start, *matrices[stack].shape[1:]
                matrices[stack] = replace(matrices[stack], shape=shape, parts=parts)
                tensors |= {
                    n: _sliced(tensors[n], held) for n in (f"{stack}.bias", f"{stack}.global_scale") if n in tensors
                }
        if self.rank > 0:
            within = tuple(f"{path}." for path in whole.expert_layers)
            matrices = {path: matrix for path, matrix in matrices.items() if matrix.role == "expert"}
            tensors = {path: tensor for path, tensor in tensors.items() if path.startswith(within)}
        return whole.having(matrices, tensors, shard_name=f"-{self.rank}-of-{self.size}")

    def choices(self, layer: int, chosen: HostArray) -> tuple[HostArray | None, HostArray]:
        """This rank's among a router's choices, [tokens, k], as its store numbers them, after each one's token.

        One token's are a single row, which needs no list of tokens. Otherwise each has a row to itself.
        """
        is_own = self.owners[layer][chosen] == self.rank
        experts = chosen[is_own].astype(np.int32) - self.held[layer].start
        return (None, experts[None]) if len(chosen) == 1 else (is_own.nonzero()[0], experts[:, None])


def _sliced(stack: Tensor, held: slice) -> Tensor:
    assert not isinstance(stack, Decoded)  # it has been converted
    return stack.rows(held.start, held.stop) if isinstance(stack, Stored) else stack[held]
