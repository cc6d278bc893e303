"""A batch's slab: what it holds, and the memory that moving in and out takes."""

import gc

import mlx.core as mx
import numpy as np
import pytest
from mlx_lm.models.cache import ArraysCache, KVCache, RotatingKVCache

from mlxmoe.kv.cache import Cache
from mlxmoe.kv.slab import KEYS, ROOM, Slab

LAYERS, LENGTHS, WINDOW = 12, (700, 40, 2000), 128
TOKEN_BYTES = 2 * 2 * 32 * 4  # of one layer's keys and values


def filled(length, make_layer):
    cache = Cache([make_layer() for _ in range(LAYERS)], None)
    for layer in cache.layers:
        if isinstance(layer, ArraysCache):
            layer[0] = mx.random.normal((1, 1 << 16))
            continue
        for count in (length - 1, 1):
            layer.update_and_fetch(mx.random.normal((1, 2, count, 32)), mx.random.normal((1, 2, count, 32)))
    mx.eval(cache.arrays())
    return cache


def first_layer(cache):
    layer = cache.layers[0]
    if isinstance(layer, ArraysCache):
        return np.array(layer[0])
    keys = layer._temporal_order(layer.keys) if isinstance(layer, RotatingKVCache) else layer.keys[:, :, : layer.offset]
    return np.array(keys)


@pytest.mark.parametrize(
    ("make_layer", "entry"), [(KVCache, KEYS), (lambda: RotatingKVCache(WINDOW), KEYS), (lambda: ArraysCache(1), 0)]
)
def test_moving_in_and_out_keeps_the_caches_and_takes_two_layers_more_at_most(make_layer, entry):
    gc.collect()
    start = mx.get_active_memory()
    caches = [filled(length, make_layer) for length in LENGTHS]
    expected = list(map(first_layer, caches))
    before = sum(cache.measure() for cache in caches)
    mx.synchronize()
    mx.reset_peak_memory()

    slab = Slab([cache.leaves for cache in caches], [(leaf, entry) for leaf in range(LAYERS)])
    for cache in caches:
        cache.slab = slab
    held = sum(cache.measure() for cache in caches)
    assert held == sum(whole.nbytes for whole in slab.wholes.values())
    if entry == KEYS:  # there is no padding to the longest
        assert held <= LAYERS * TOKEN_BYTES * sum(length + ROOM for length in LENGTHS)

    caches[1].discard()
    mx.synchronize()
    assert mx.get_peak_memory() - start <= max(before, held) * (1 + 2 / LAYERS)
    assert mx.get_active_memory() - start <= 1.01 * (caches[0].measure() + caches[2].measure())
    for number in (0, 2):
        np.testing.assert_array_equal(first_layer(caches[number]), expected[number])
