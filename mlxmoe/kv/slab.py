"""Holds the caches of sequences that decode together in one array for each layer, so that one kernel serves them all.

Keys and values lie end to end, [place, head, channel], so sequences of unlike lengths need no padding. Meanwhile each
sequence's caches hold a `SlabPart` in place of each array.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import is_
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

ROOM = 256  # tokens that each sequence can add before the slab must be made again
KEYS, VALUES = "keys", "values"

Entry = tuple[int, str | int]  # a leaf's number; and KEYS, VALUES or the index of a recurrent state


class SlabPart:
    """One sequence's part of a slab's array. It reads as that part is now."""

    __slots__ = ("_cut", "_entry", "_wholes", "nbytes", "shape")

    def __init__(self, wholes: dict[Entry, mx.array], entry: Entry, cut: Callable[[mx.array], mx.array]) -> None:
        self._wholes = wholes
        self._entry = entry
        self._cut = cut
        view = self.view()
        self.shape = view.shape
        self.nbytes = view.nbytes

    @property
    def whole(self) -> mx.array:
        return self._wholes[self._entry]

    def view(self) -> mx.array:
        return self._cut(self.whole)

    def __getitem__(self, index: Any) -> mx.array:
        return self.view()[index]

    def __deepcopy__(self, memo: Any) -> mx.array:
        return mx.contiguous(self.view())


class Slab:
    def __init__(self, members: Sequence[Sequence[Any]], entries: Sequence[Entry]) -> None:
        """`members` are each sequence's leaves. They are moved in a layer at a time, which takes little more memory."""
        self.members = members
        self.wholes: dict[Entry, mx.array] = {}
        self.starts: dict[int, list[int]] = {}  # by leaf: each sequence's first place
        self._parts: dict[Entry, list[SlabPart]] = {}
        # A cache and its room, for each sequence and size of window. Layers of one size fill together.
        self._growing: dict[tuple[int, int | None], tuple[Any, int]] = {}
        try:
            for leaf, name in entries:
                if isinstance(name, int):
                    self._take_states(leaf, name)
                elif name == KEYS:
                    self._take_keys_and_values(leaf)
        except BaseException:
            self.dissolve()
            raise
        held = {leaf for leaf, _ in entries}
        is_whole = not any(cache.nbytes for leaf, cache in enumerate(members[0]) if leaf not in held)
        # If nothing grows outside the slab: each sequence's bytes, by the `id` of its leaves.
        self.sizes = {id(member): sum(cache.nbytes for cache in member) for member in members if is_whole}

    def _take_states(self, leaf: int, index: int) -> None:
        whole = mx.concatenate([member[leaf][index] for member in self.members])
        mx.eval(whole)
        self._hold((leaf, index), whole, [partial(_row, row) for row in range(len(self.members))])

    def _take_keys_and_values(self, leaf: int) -> None:
        caches = [member[leaf] for member in self.members]
        held = [cache.size() for cache in caches]
        window = getattr(caches[0], "max_size", None)
        rooms = [min(count + ROOM, window or count + ROOM) for count in held]
        bounds = [0, *accumulate(rooms)]
        self.starts[leaf] = bounds[:-1]
        wholes = {}
        for name in (KEYS, VALUES):
            pieces = []
            for cache, count, room in zip(caches, held, rooms, strict=True):
                rows = _in_order(cache, getattr(cache, name))[0, :, -count:].swapaxes(0, 1)
                pieces += [rows, mx.zeros((room - count, *rows.shape[1:]), rows.dtype)]
            wholes[name] = mx.concatenate(pieces)
        mx.eval(wholes)
        for name, whole in wholes.items():
            self._hold((leaf, name), whole, [partial(_places, *span) for span in pairwise(bounds)])
        for number, cache in enumerate(caches):
            if window:
                cache._idx = held[number]
            if rooms[number] != window:
                self._growing[number, window] = cache, rooms[number]

    def _hold(self, entry: Entry, whole: mx.array, cuts: Sequence[Callable[[mx.array], mx.array]]) -> None:
        self.wholes[entry] = whole
        self._parts[entry] = [SlabPart(self.wholes, entry, cut) for cut in cuts]
        for member, part in zip(self.members, self._parts[entry], strict=True):
            _holder(member, entry)[entry[1]] = part

    def can_serve(self, members: Sequence[Sequence[Any]]) -> bool:
        """Whether it holds just these sequences, and each can add a token. A full window writes over its oldest."""
        is_same = len(members) == len(self.members) and all(map(is_, members, self.members))
        return is_same and all(cache.offset < room for cache, room in self._growing.values())

    def dissolve(self) -> None:
        """Give each sequence arrays of its own again, a layer at a time."""
        while self._parts:
            entry, parts = self._parts.popitem()
            arrays = [mx.contiguous(part.view()) for part in parts]
            for member, array in zip(self.members, arrays, strict=True):
                _holder(member, entry)[entry[1]] = array
            del self.wholes[entry]
            mx.eval(arrays)
        self.members = ()
        self.sizes = {}
        self._growing.clear()


def can_hold(cache: Any) -> bool:
    return type(cache) in (KVCache, RotatingKVCache, ArraysCache)


def _holder(leaves: Sequence[Any], entry: Entry) -> Any:
    """The list or the attributes that hold an entry's array."""
    leaf, name = entry
    return leaves[leaf].cache if isinstance(name, int) else vars(leaves[leaf])


def _in_order(cache: Any, array: mx.array) -> mx.array:
    """A cache's keys or values, from the oldest to the newest."""
    ordered: mx.array = cache._temporal_order(array) if type(cache) is RotatingKVCache else array[:, :, : cache.offset]
    return ordered


def _row(row: int, whole: mx.array) -> mx.array:
    return whole[row : row + 1]


def _places(start: int, end: int, whole: mx.array) -> mx.array:
    return whole[start:end].swapaxes(0, 1)[None]
