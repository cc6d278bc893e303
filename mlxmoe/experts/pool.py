"""Slots for experts of one size, with one block of memory for each of an expert's tensors."""

import math
import mmap
from collections.abc import Callable, Hashable, Mapping, Sequence

import mlx.core as mx
import numpy as np

from mlxmoe import machine
from mlxmoe.experts.layers import Layer, by_product, joined_shape
from mlxmoe.experts.policy import SlotPolicy, Usage
from mlxmoe.formats.checkpoint import Matrix
from mlxmoe.formats.direct_io import LONGEST_READ, Piece, from_first_page
from mlxmoe.formats.files import prefer_large_pages
from mlxmoe.formats.tensors import Region
from mlxmoe.kernels.dtypes import Host, allocate, itemsize, numpy_type
from mlxmoe.kernels.encodings import Shape


def _padded(size: int, block: int) -> int:
    """Room for the whole blocks that `size` bytes can touch."""
    return (size + 2 * block - 2) // block * block


class _Slots:
    """One tensor of each slot."""

    array: mx.array

    def __init__(self, dtype: str, shape: Shape, block: int, is_dense: bool) -> None:
        self._type, self._shape = numpy_type(dtype), shape[1:]
        self._block, self._is_dense = block, is_dense
        size = itemsize(dtype) * math.prod(self._shape)
        if is_dense:  # what Metal's kernels take uncopied
            self.array, view = allocate(shape, dtype)
            self._bytes = view.reshape(shape[0], -1).view(np.uint8)
        else:
            total = shape[0] * _padded(size, block)
            memory = mmap.mmap(-1, total + mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
            prefer_large_pages(memory)
            self._bytes = from_first_page(np.frombuffer(memory, np.uint8))[:total].reshape(shape[0], -1)
        self._is_aligned = self._bytes.ctypes.data % block == self._bytes.shape[1] % block == 0
        # An uncached read takes whole blocks, so a tensor starts as far into its slot as it did into its block.
        self.starts = [0] * shape[0]

    def __getitem__(self, slot: int) -> Host:
        return np.ndarray(self._shape, self._type, self._bytes[slot], self.starts[slot])

    def pieces(self, region: Region | Host, slot: int) -> list[Piece]:
        """A tensor that is in memory needs none. One that is short leaves the rest of its slot as it was."""
        self.starts[slot] = 0
        if not isinstance(region, Region):
            self[slot][...] = region
            return []
        if not region.is_packed:
            return [Piece(region.path, region.offset, region.end, self[slot][: region.shape[0]], region)]
        if self._is_dense and not (self._is_aligned and region.offset % self._block == 0):
            return self._through_a_buffer(region, slot)
        self.starts[slot] = region.offset % self._block
        base = region.offset - self.starts[slot]
        room = self._bytes[slot, : region.end - base + -region.end % self._block]
        return [
            Piece(
                region.path,
                max(region.offset, base + at),
                min(region.end, base + at + LONGEST_READ),
                room[at : at + LONGEST_READ],
            )
            for at in range(0, len(room), LONGEST_READ)
        ]

    def _through_a_buffer(self, region: Region, slot: int) -> list[Piece]:
        """A dense slot has no room for the rest of the blocks at its ends."""
        room, pieces = self._bytes[slot, : region.end - region.offset], []
        for at in range(0, len(room), LONGEST_READ):
            into, start = room[at : at + LONGEST_READ], region.offset + at
            layout = Region(region.path, start, "uint8", into.shape, into.strides)
            pieces.append(Piece(region.path, start, start + len(into), into, layout))
        return pieces


class SlotWeights:
    """One product's share of every slot: a projection, or gate and up with their rows joined."""

    def __init__(self, like: Sequence[Matrix], slots: int, block: int, is_dense: bool) -> None:
        self.encoding, self.shape = like[0].encoding, (slots, *joined_shape(like)[1:])
        parts = self.encoding.parts((slots * len(like), *like[0].shape[1:])).items()
        self._parts = {name: _Slots(dtype, shape, block, is_dense) for name, (dtype, shape) in parts}
        self._on_move: Callable[[int, Mapping[str, Host]], None] | None = None
        shapes = self.encoding.parts(self.shape) if is_dense else {}
        self._arrays = {name: self._parts[name].array.reshape(shape) for name, (_, shape) in shapes.items()}
        mx.eval(self._arrays)  # views of the slots

    def on_host(self, index: int | None = None) -> Mapping[str, Host]:
        return {name: part[index or 0] for name, part in self._parts.items()}

    def as_arrays(self) -> Mapping[str, mx.array]:
        return self._arrays

    def watch(self, on_move: Callable[[int, Mapping[str, Host]], None]) -> None:
        self._on_move = on_move

    def pieces(self, matrices: Sequence[Matrix], expert: int, slot: int) -> list[Piece]:
        pieces, has_moved = [], "format" in self._parts  # with another format, it is another matrix
        for place, matrix in enumerate(matrices, slot * len(matrices)):
            for name, part in self._parts.items():
                start = part.starts[place]
                # None is computed: any other layout has been converted.
                pieces += part.pieces(matrix.parts[name].members[expert], place)  # type: ignore[union-attr]
                has_moved |= part.starts[place] != start
        if has_moved and self._on_move:
            self._on_move(slot, self.on_host(slot))
        return pieces


class Pool:
    def __init__(self, layers: Sequence[Layer], slots: int, usage: Usage, block: int, is_dense: bool) -> None:
        self.slots, self.expert_size, self._is_dense = slots, expert_size(layers[0]), is_dense
        self.holds_all = slots == _expert_count(layers)
        self.projections = [SlotWeights(like, slots, block, is_dense) for like in by_product(layers[0], is_dense)]
        self.policy = SlotPolicy(slots, usage)

    def pieces(self, layer: Layer, expert: int, slot: int) -> list[Piece]:
        """What to read, and where to, to put an expert in a slot."""
        pairs = zip(by_product(layer, self._is_dense), self.projections, strict=True)
        return [piece for matrices, projection in pairs for piece in projection.pieces(matrices, expert, slot)]


def kind_of(layer: Layer) -> Hashable:
    """Layers of one kind can share a pool."""
    return tuple((matrix.encoding, matrix.shape[1:]) for matrix in layer)


def _expert_count(layers: Sequence[Layer]) -> int:
    return sum(layer[0].shape[0] for layer in layers)


def expert_size(layer: Layer, block: int = 1) -> int:
    parts = (part for matrix in layer for part in matrix.encoding.parts(matrix.shape[1:]).values())
    return sum(_padded(itemsize(dtype) * math.prod(shape), block) for dtype, shape in parts)


def smallest_budget(layers: Sequence[Layer]) -> int:
    return sum({kind_of(layer): expert_size(layer) for layer in layers}.values())


def _most_slots(layer: Layer) -> int | None:
    """Of a dense pool, in which each tensor is one of Metal's buffers."""
    if (longest := machine.max_buffer_length()) is None:
        return None
    products = by_product(layer, may_join=True)
    parts = (part for each in products for part in each[0].encoding.parts(joined_shape(each)[1:]).values())
    return max(1, longest // max(itemsize(dtype) * math.prod(shape) for dtype, shape in parts))


def make_pools(layers: Sequence[Layer], budget: int, usage: Usage, block: int, is_dense: bool) -> list[Pool]:
    """Each layer's pool. Beyond its first slot, every kind of layer has the same share of its experts held."""
    kinds: dict[Hashable, list[int]] = {}
    for number, layer in enumerate(layers):
        kinds.setdefault(kind_of(layer), []).append(number)
    least = smallest_budget(layers)
    most = sum(matrix.nbytes for layer in layers for matrix in layer)
    pools: dict[int, Pool] = {}
    for numbers in kinds.values():
        like = layers[numbers[0]]
        slots = experts = _expert_count([layers[number] for number in numbers])
        if budget < most:
            slots = 1 + (experts - 1) * (budget - least) // (most - least)
            slots = max(1, slots * expert_size(like) // expert_size(like, 1 if is_dense else block))
        # Slots that one buffer could not hold become several pools, which the layers take in turn.
        limit = (_most_slots(like) if is_dense else None) or slots
        count = math.ceil(len(numbers) / max(1, limit * len(numbers) // slots))
        for sharing in (numbers[first::count] for first in range(count)):
            members = [layers[number] for number in sharing]
            own = min(limit, max(1, slots * _expert_count(members) // experts))
            pools |= dict.fromkeys(sharing, Pool(members, own, usage, block, is_dense))
    return [pools[number] for number in range(len(layers))]
