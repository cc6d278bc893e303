"""The fused layers' key/value cache, which the kernels read and write in place."""

import numpy as np

from mlxmoe.kernels.dtypes import numpy_type

STEP = 256  # tokens
GROWTH = 1.125  # at least, so that a long sequence is not copied at every step


class HostCache:
    """One for all layers. It has as much of the interface of mlx-lm's caches as `Cache` uses."""

    state = ()

    def __init__(self, layers: int, heads: int, channels: int, dtype: str) -> None:
        self.offset = 0
        # [keys and values, head, token, channel]
        self.layers = [np.empty((2, heads, 0, channels), numpy_type(dtype))] * layers

    def make_room(self, tokens: int) -> None:
        """It also gives back most of what a longer sequence left."""
        room, wanted = self.layers[-1].shape[2], self.offset + tokens
        if wanted <= room <= 2 * wanted + STEP:
            return
        room = -(-(max(wanted, int(room * GROWTH)) if wanted > room else wanted) // STEP) * STEP
        for number, old in enumerate(self.layers):
            new = np.empty((*old.shape[:2], room, old.shape[3]), old.dtype)
            new[..., : self.offset, :] = old[..., : self.offset, :]
            self.layers[number] = new

    @property
    def nbytes(self) -> int:
        return self.layers[0].nbytes * len(self.layers)

    def is_trimmable(self) -> bool:
        return True

    def trim(self, tokens: int) -> None:
        self.offset -= tokens
