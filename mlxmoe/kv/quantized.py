"""The key/value cache of a full-attention layer, in `kv_bits` bits."""

from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import CacheList, KVCache, QuantizedKVCache

from mlxmoe.errors import OptionError

GROUP_SIZES = (64, 32)  # the first that divides the heads


def refusal(reason: str) -> OptionError:
    return OptionError(f"kv_bits cannot be used, because this model {reason}. Leave that option out.")


class QuantizedCache(QuantizedKVCache):
    """mlx-lm's, with a group size that suits the heads, and a prefill that need not hold its scores.

    mlx-lm's attention over quantized keys makes a score for every head, query and key, which for a chunk can outweigh
    what quantizing saves. So several tokens get decoded keys and values, and with them the fused kernel.
    """

    keys: Any  # codes, scales and biases, or None at first
    values: Any

    def __init__(self, bits: int) -> None:
        super().__init__(bits=bits)
        self._bits = bits
        self.channels = 0  # of one token's keys and values

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> Any:
        if not self.channels:
            self._begin(keys, values)
        self.bits = self._bits
        held = super().update_and_fetch(keys, values)  # type: ignore[no-untyped-call]
        if keys.shape[2] == 1:
            return held
        del self.bits  # mlx-lm's attention takes a cache that has this to have given quantized arrays
        return [mx.dequantize(codes, scales, biases, self.group_size, self._bits) for codes, scales, biases in held]

    def _begin(self, keys: mx.array, values: mx.array) -> None:
        """Empty arrays to grow from, as mlx-lm gives its own the wrong width at 3, 5 and 6 bits."""
        sizes = keys.shape[-1], values.shape[-1]
        suitable = [group for group in GROUP_SIZES if not any(size % group for size in sizes)]
        if not suitable:
            raise refusal(f"has keys of {sizes[0]} channels and values of {sizes[1]}, and both must be multiples of 32")
        self.group_size, self.channels = suitable[0], keys.shape[1] * sum(sizes)

        def nothing_of(size: int) -> Any:
            groups = size // self.group_size, keys.dtype
            parts = (size * self._bits // 32, mx.uint32), groups, groups
            return tuple(mx.zeros((*keys.shape[:2], 0, width), dtype) for width, dtype in parts)

        self.keys, self.values = map(nothing_of, sizes)

    @property
    def state(self) -> Any:
        return self.keys, self.values, self.offset

    @state.setter
    def state(self, state: Any) -> None:
        self.keys, self.values, self.offset = state

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for parts in (self.keys, self.values) for part in parts or ())


def quantized(caches: list[Any], bits: int) -> list[Any]:
    """Empty caches, with the plain ones replaced. Sliding windows and recurrent states stay small anyway."""

    def replaced(cache: Any) -> Any:
        if isinstance(cache, CacheList):
            return CacheList(*map(replaced, cache.caches))
        return QuantizedCache(bits) if type(cache) is KVCache else cache

    return [replaced(cache) for cache in caches]
