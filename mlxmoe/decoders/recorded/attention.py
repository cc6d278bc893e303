"""Stand-ins for a key/value cache and for attention, while a model is recorded."""

from dataclasses import dataclass
from typing import Any

import mlx.core as mx

from mlxmoe.decoders.recorded.places import KeysPlace
from mlxmoe.kernels.recording.steps import CachedShape, Unrecordable
from mlxmoe.kernels.recording.tape import Tape
from mlxmoe.kv.quantized import GROUP_SIZES

OWN_WAY = "its attention reads the keys in a way of its own"


@dataclass(frozen=True)
class Window:
    """The mask for a window that is shorter than its cache."""

    size: int


class RecordedCache:
    """One layer's key/value cache."""

    __slots__ = ("_bits", "_is_written", "_position", "arrays", "keys_and_values", "leaf", "window")

    def __init__(self, position: mx.array, window: int | None, bits: int, leaf: int) -> None:
        """`window` is how many tokens it keeps, if not all. `bits` is 0 unless it is quantized."""
        self.leaf = leaf
        self.window = window
        self._position = position
        self._bits = 0 if window else bits
        self._is_written = False
        self.keys_and_values: list[mx.array] = []
        self.arrays: list[int] = []  # its numbers among the program's cached arrays

    @property
    def offset(self) -> mx.array:
        return self._position + 1 if self._is_written else mx.array(self._position)

    def make_mask(self, tokens: int, window_size: int | None = None, return_array: bool = False) -> Window | None:
        if window_size and self.window and window_size > self.window:
            raise Unrecordable("its prefill has a longer window than its decoding")
        return Window(window_size) if window_size and window_size != self.window else None

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple["Held", "Held"]:
        if self._is_written or any(x.shape[::2] != (1, 1) for x in (keys, values)):
            raise Unrecordable(OWN_WAY)
        self._is_written = True
        self.keys_and_values = [mx.array(keys), mx.array(values)]
        return Held(self, 0), Held(self, 1)

    def give_away(self) -> None:
        """Leave this cache to a module that falls back. That runs for all of a pass's tokens before any other does."""
        if self._is_written:
            raise Unrecordable("its layers share a cache")
        self._is_written = True

    def shapes(self, arrays: list[mx.array]) -> list[CachedShape]:
        sizes = [array.shape[-1] for array in arrays]
        group_size = next((group for group in GROUP_SIZES if not any(size % group for size in sizes)), 0)
        return [CachedShape(array.shape[1], array.shape[-1], self._bits, group_size) for array in arrays]


class Held(mx.array):
    """A cache's keys (0) or values (1), with as much of an array's interface as latent attention uses.

    It is an array only so that `@` reaches it. As one it is empty, so any other use fails.
    """

    def __init__(self, cache: RecordedCache, part: int, is_turned: bool = False) -> None:
        super().__init__([])
        self.cache, self.part, self._is_turned = cache, part, is_turned

    @property
    def shape(self) -> Any:
        raise Unrecordable(OWN_WAY)

    def swapaxes(self, axis1: int, axis2: int, **stream: Any) -> mx.array:
        if {axis1 % 4, axis2 % 4} != {2, 3} or self._is_turned:
            raise Unrecordable(OWN_WAY)
        return Held(self.cache, self.part, is_turned=True)

    def __rmatmul__(self, queries: mx.array) -> Any:
        if not self._is_turned:
            raise Unrecordable(OWN_WAY)
        return Scores(mx.array(queries), self)


@dataclass(frozen=True)
class Scores:
    """Latent attention's scores for the rotated channels, which mlx-lm passes as a mask."""

    queries: mx.array
    keys: Held


class Attention:
    def __init__(self, tape: Tape, effects: list[Any]) -> None:
        self._tape, self._effects = tape, effects
        self._is_latent: dict[RecordedCache, bool] = {}
        self.windows: list[int | None] = []  # of each cached array

    def __call__(self, q: mx.array, k: Any, v: Any, *, scale: float, mask: Any = None, sinks: Any = None) -> mx.array:
        if type(k) is not Held or type(v) is not Held or k.cache is not v.cache or k.part or q.shape[::2] != (1, 1):
            raise Unrecordable(OWN_WAY)
        cache, is_latent, q = k.cache, v.part == 0, q * scale
        if is_latent and isinstance(mask, Scores) and mask.keys.cache is cache and mask.keys.part == 1:
            # The two parts of a key lie side by side, and the first is also the value.
            q, mask = mx.concatenate([q, mask.queries], axis=-1), None
        elif is_latent:
            raise Unrecordable(OWN_WAY)
        if not (mask is None or isinstance(mask, Window)) or self._is_latent.setdefault(cache, is_latent) != is_latent:
            raise Unrecordable(OWN_WAY)
        place = KeysPlace(cache.leaf, cache.keys_and_values[0].shape[-1] if is_latent else 0)
        if not cache.arrays:  # later layers may read it too
            arrays = [mx.concatenate(cache.keys_and_values, axis=-1)] if is_latent else cache.keys_and_values
            self._append(cache, arrays, place)

        tape, window = self._tape, min(filter(None, (cache.window, mask.size if mask else None)), default=0)
        shape = (*q.shape[:-1], cache.keys_and_values[v.part].shape[-1])
        queries, kept_sinks = tape.keep(q), None if sinks is None else tape.keep(sinks)

        def write() -> Any:
            sinks = None if kept_sinks is None else tape.value(kept_sinks)
            if sinks and sinks.buffer:
                raise Unrecordable(OWN_WAY)
            numbers = cache.arrays[0], cache.arrays[-1], window, sinks.array if sinks else -1
            return tape.steps.add("attend", [tape.value(queries)], shape, numbers=numbers, purpose=place)

        return tape.promise(shape, write)

    def _append(self, cache: RecordedCache, arrays: list[mx.array], place: KeysPlace) -> None:
        tape, first = self._tape, len(self.windows)
        cache.arrays = list(range(first, first + len(arrays)))
        tape.steps.cached += cache.shapes(arrays)
        self.windows += [cache.window] * len(arrays)
        kept = list(map(tape.keep, arrays))

        def write() -> None:
            for number, value in enumerate(list(map(tape.value, kept)), first):
                tape.steps.add("append", [value], numbers=[number], purpose=place)

        self._effects.append(write)
