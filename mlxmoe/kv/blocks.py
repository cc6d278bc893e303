"""Copies keys and values between a sequence's caches and blocks, a layer at a time, so that they can be moved too."""

from collections.abc import Collection, Sequence

from mlxmoe import pages
from mlxmoe.kernels.dtypes import to_host
from mlxmoe.kv.blob import Array, Blob, flatten, layout_of, new_array, unflatten
from mlxmoe.kv.cache import Cache
from mlxmoe.memory.footprint import GROWTH_STEP

TOKENS = 2  # the axis of them, in every array of a plain cache


def _with_tokens(shape: Sequence[int], count: int) -> tuple[int, ...]:
    return *shape[:TOKENS], count, *shape[TOKENS + 1 :]


def blocks_from(cache: Cache, spans: Sequence[tuple[int, int]], is_last_use: bool) -> list[Blob]:
    """A block for each span of tokens. After its last use the cache is left without arrays."""
    cache.stand_alone()
    arrays: list[Array] = []
    tree = flatten([vars(layer) for layer in cache.plain], arrays)
    layout = layout_of(arrays)
    blocks = [
        Blob(tree, [(dtype, _with_tokens(shape, end - start), is_mlx) for dtype, shape, is_mlx in layout])
        for start, end in spans
    ]
    if is_last_use:
        cache.discard()
    while arrays and blocks:
        is_mlx = layout[len(arrays) - 1][2]
        whole = to_host(arrays.pop())  # type: ignore[arg-type]
        for block, (start, end) in zip(blocks, spans, strict=True):
            block[len(arrays)][...] = whole[:, :, start:end]
        if is_last_use and is_mlx:  # on a CPU its arrays come from the heap
            pages.trim_heap(whole.nbytes)
    return blocks


def fill_from(blocks: Sequence[Blob], cache: Cache, length: int, room: int, spent: Collection[Blob]) -> None:
    """With the blocks' first `length` tokens, and room for more. Those that are `spent` give up their memory."""
    arrays = []
    for number, (dtype, shape, is_mlx) in enumerate(blocks[0].layout):
        array, whole = new_array(dtype, _with_tokens(shape, room + -room % GROWTH_STEP), is_mlx)
        start = 0
        for block in blocks:
            rows = block[number][:, :, : length - start]
            whole[:, :, start : start + rows.shape[TOKENS]] = rows
            start += rows.shape[TOKENS]
            if block in spent:
                block.release_through(number)
        arrays.append(array)
    for layer, values in zip(cache.plain, unflatten(blocks[0].tree, arrays), strict=True):
        vars(layer).update(values, offset=length)
