"""Where a recorded step's state lies in the library's own caches, for a replay that shares them with its layers."""

from typing import NamedTuple


class KeysPlace(NamedTuple):
    """The `purpose` of a step that appends or attends."""

    leaf: int  # among the `leaves` of a sequence's caches
    latent_size: int  # of latent attention, whose one recorded array is the cache's keys and then its values; or 0


class StatePlace(NamedTuple):
    """The `purpose` of a step that convolves or recurs."""

    leaf: int
    entry: int  # of that `ArraysCache`
    keys_first: bool = False  # whether a recurrent state is [head, key, value], rather than [head, value, key]
