"""Ridge regression from a layer's input, a block of tokens at a time."""

from collections.abc import Callable

import numpy as np

from mlxmoe.kernels.dtypes import HostArray
from mlxmoe.sparsity.samples import Block, Samples


def moments(samples: Samples, target: Callable[[Block], HostArray], with_constant: bool) -> tuple[HostArray, HostArray]:
    """The means of x'x and x'y. `with_constant` appends a 1 to each x."""
    xx = xy = np.zeros(())
    for block in samples.blocks():
        x = np.pad(block.x, ((0, 0), (0, int(with_constant))), constant_values=1)
        xx, xy = xx + x.T @ x, xy + x.T @ target(block).astype(np.float32)
    return xx / len(samples.tokens), xy / len(samples.tokens)


def steadied(xx: HostArray, ridge: float) -> HostArray:
    """The penalty follows each channel's own size, since a few are far larger than the rest."""
    sizes = np.diag(xx)
    result: HostArray = xx + np.diag(ridge * sizes + 1e-6 * sizes.mean() + 1e-20)
    return result
