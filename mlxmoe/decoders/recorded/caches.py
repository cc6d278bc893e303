"""The stand-ins for all of a model's caches while it is recorded, and which of them are left to the library."""

from collections.abc import Callable
from functools import partial
from typing import Any

import mlx.core as mx
from mlx_lm.models.cache import ArraysCache, CacheList, KVCache, RotatingKVCache, make_prompt_cache

from mlxmoe.decoders.recorded import attention, recurrence
from mlxmoe.decoders.recorded.attention import RecordedCache
from mlxmoe.decoders.recorded.places import StatePlace
from mlxmoe.decoders.recorded.recurrence import Advanced, State
from mlxmoe.kernels.recording.steps import Unrecordable
from mlxmoe.kernels.recording.tape import Tape
from mlxmoe.kv.cache import leaves

_HARMLESS = ("_qwen3_5_metadata_revision",)  # attributes that a family sets on a holder, but that are no state


class MisusedCache(Unrecordable):
    """A cache was used in a way that a program cannot follow, which showed only afterwards."""

    def __init__(self, reason: str, leaf: int) -> None:
        super().__init__(reason)
        self.leaf = leaf


class _MissingAttribute(Unrecordable, AttributeError):
    """Code that only asks whether a cache has the attribute may go on."""


class _UnfamiliarCache(RecordedCache):
    """A cache that only the library's module can use. Around that module, the model may ask for masks and offsets."""

    def __init__(self, position: mx.array, cache: Any, leaf: int) -> None:
        super().__init__(position, getattr(cache, "max_size", None), 0, leaf)
        self._cache = cache
        self._reason = f"it has a {type(cache).__name__}"

    def update_and_fetch(self, *_: Any) -> Any:
        raise Unrecordable(self._reason)

    def __getattr__(self, name: str) -> Any:
        is_set = getattr(self._cache, name, None) is not None
        raise Unrecordable(self._reason) if is_set else _MissingAttribute(self._reason)


class _Holder(ArraysCache):
    """Holds the states of convolutions and recurrent layers. mlx-vlm's layers write them through these methods."""

    def update_window(self, index: int, source: mx.array, width: int, lengths: None = None) -> mx.array:
        self[index] = source[:, source.shape[1] - width :]
        return self[index]  # type: ignore[no-any-return]

    def update_recurrent(self, index: int, length: int, update: Callable[..., Any]) -> tuple[mx.array, mx.array]:
        output, self[index] = update(self[index], None)
        return output, self[index]


class Caches:
    def __init__(self, tape: Tape, model: Any, kv_bits: int) -> None:
        self.spare = list(leaves(make_prompt_cache(model)))  # real ones, for trying the modules that fall back
        self.library_leaves: set[int] = set()  # the numbers of those that such modules use
        self._tape = tape
        self._kv_bits = kv_bits
        self._originals = make_prompt_cache(model)
        self._numbers = {id(leaf): number for number, leaf in enumerate(leaves(self._originals))}
        self._holders = {number: _Holder(len(leaf.cache)) for number, leaf in enumerate(self.spare) if _is_holder(leaf)}
        self._attention_caches: dict[int, RecordedCache] = {}
        self._states: list[State] = []
        self._left: list[int] = []  # what the model left in each state's place, as kept on the tape

    @property
    def has_states(self) -> bool:
        return bool(self._holders)

    def stand_ins(self, position: mx.array) -> list[Any]:
        """A cache for each layer, for one pass."""
        return [self._stand_in(cache, position) for cache in self._originals]

    def _stand_in(self, cache: Any, position: mx.array) -> Any:
        if cache is None:
            return None
        if isinstance(cache, CacheList):
            return type(cache)(*[self._stand_in(each, position) for each in cache.caches])
        number = self._numbers[id(cache)]
        if number in self._holders:
            return self._holders[number]
        if type(cache) is KVCache or (type(cache) is RotatingKVCache and not cache.keep):
            stand_in = RecordedCache(position, getattr(cache, "max_size", None), self._kv_bits, number)
        else:
            stand_in = _UnfamiliarCache(position, cache, number)
        self._attention_caches[number] = stand_in
        return stand_in

    def number_of(self, stand_in: Any) -> int:
        if isinstance(stand_in, RecordedCache):
            return stand_in.leaf
        return next(number for number, holder in self._holders.items() if holder is stand_in)

    def give_to_library(self, number: int) -> None:
        """A holder's entries may be divided between modules. Any other cache belongs to one."""
        self.library_leaves.add(number)
        if number in self._attention_caches:
            self._attention_caches[number].give_away()

    def promise_states(self) -> None:
        """After a first pass, which showed the states' shapes: put stand-ins in their places."""
        for number, holder in self._holders.items():
            for entry, array in enumerate(holder.cache):
                if array is not None:
                    state = State(self._tape.steps, array.shape, StatePlace(number, entry))
                    self._states.append(state)
                    holder[entry] = self._tape.promise(array.shape, partial(lambda x: x, state))

    def keep_states(self) -> None:
        """After the recorded pass."""
        self._left = [self._tape.keep(self._holders[each.place.leaf][each.place.entry]) for each in self._states]

    def check_attention(self) -> None:
        for number, cache in self._attention_caches.items():
            if cache.keys_and_values and not cache.arrays:
                raise MisusedCache(attention.OWN_WAY, number)

    def check_states(self) -> None:
        """Once the steps are written: each state must have been advanced once, and by the program alone."""
        for state, left in zip(self._states, self._left, strict=True):
            leaf, entry, _ = state.place
            try:
                is_advanced = self._tape.anything(left) == Advanced(state) and state.uses == 1
            except Unrecordable:
                is_advanced = False
            has_more = not set(vars(self._holders[leaf])) <= {*vars(ArraysCache(0)), *_HARMLESS}
            if not is_advanced or has_more or self.spare[leaf][entry] is not None:
                raise MisusedCache(recurrence.OWN_WAY, leaf)


def _is_holder(cache: Any) -> bool:
    return type(cache) is ArraysCache or (isinstance(cache, ArraysCache) and hasattr(cache, "update_recurrent"))
