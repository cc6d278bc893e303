"""The codebooks of the IQ1, IQ2 and IQ3 formats, from the `gguf` package, as `src/grid_blocks.h` reads them."""

from functools import cache

import numpy as np

from mlxmoe.kernels.dtypes import HostArray

GRID_KINDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache
def grid_of(kind: str) -> HostArray:
    import gguf  # it takes a while, and most files never need it

    source = getattr(gguf.quants, kind)
    source.init_grid()
    points: HostArray = source.grid.ravel()
    return (8 * (points + 1) if kind.startswith("IQ1") else points).astype(np.uint8)
