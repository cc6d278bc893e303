"""Which expert gets which slot. It knows nothing of MLX, so recorded routing can replay it.

It evicts the expert whose next use is expected to be furthest off. Layers come round in a cycle, so that is the time
until its layer's turn, and then as many more cycles as its recent rate of use suggests.
"""

from collections.abc import Collection
from operator import add
from typing import Any

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[Any]
ExpertId = tuple[int, int]  # layer, expert

# An expert's chance of being wanted is a blend of its rates of use over three spans.
# `pytest -m long -k policy -s` replays real routing through this and other policies.
HALF_LIVES = np.array([0.5, 8, 64])  # tokens
BLEND = np.array([0.3, 0.4, 0.3])
KEPT_A_TOKEN = 0.5 ** (1 / HALF_LIVES)
LONGEST_PASS = 16  # a prompt counts as at most this many tokens, so that it cannot erase what decoding has shown
LEAST_CHANCE = 0.01
NEVER = -np.inf  # the wait of a layer that has nothing to evict


class Usage:
    """How often each expert has lately been wanted."""

    def __init__(self, layers: int, width: int) -> None:
        self.layers = layers
        self.width = width  # the most experts that a layer has
        self.rates = np.zeros((layers, width, len(HALF_LIVES)))
        self._gain = 1 - KEPT_A_TOKEN

    def record(self, layer: int, chosen: Numbers) -> None:
        """Update a layer's rates with its choices, [tokens, k]."""
        if len(chosen) > 1:
            self.record_layers([layer], chosen[None])
            return
        rates = self.rates[layer]
        rates *= KEPT_A_TOKEN
        rates[chosen[0]] += self._gain

    def record_layers(self, layers: list[int], chosen: Numbers) -> None:
        """Update several layers' rates with their choices, [layers, tokens, k]."""
        tokens = chosen.shape[1]
        numbers = chosen + self.width * np.arange(len(layers))[:, None, None]
        shares = np.bincount(numbers.reshape(-1), minlength=len(layers) * self.width) / tokens
        rates = self.rates[layers]
        gain = 1 - KEPT_A_TOKEN ** min(tokens, LONGEST_PASS)
        self.rates[layers] = rates + (shares.reshape(len(layers), -1, 1) - rates) * gain

    def chances(self, layer: int) -> list[float]:
        """Each of a layer's experts' chance of being wanted by the next token."""
        return self.rates[layer].dot(BLEND).tolist()  # type: ignore[no-any-return]

    def hottest(self) -> list[ExpertId]:
        """All experts, the most used over the longest span first."""
        order = np.argsort(-self.rates[..., -1], axis=None, kind="stable")
        return [divmod(number, self.width) for number in order.tolist()]


class SlotPolicy:
    """Hands out a pool's slots, and chooses which experts to evict.

    It keeps plain lists, as it runs between layers, where each NumPy call costs as much as a small multiplication.
    """

    def __init__(self, slots: int, usage: Usage) -> None:
        self._usage = usage
        self.empty = list(range(slots))[::-1]
        self._held: list[dict[int, int]] = [{} for _ in range(usage.layers)]  # by layer: each expert's slot
        # By layer: its experts as (tokens until the next use, expert), in order; and the longest of those waits.
        self._ranked: list[list[tuple[float, int]]] = [[] for _ in self._held]
        self._longest = [NEVER] * usage.layers
        self._stale: set[int] = set()  # layers that must be ranked again
        # A slice of this gives each layer's wait for its next turn, in tokens.
        self._turns = [(1 + n % usage.layers) / usage.layers for n in range(2 * usage.layers)]

    def hold(self, layer: int, expert: int, slot: int) -> None:
        """Note that an expert has arrived in a slot that `take` gave. It may be evicted from now on."""
        self._held[layer][expert] = slot
        self._stale.add(layer)

    def held(self) -> dict[ExpertId, int]:
        return {(layer, expert): slot for layer, slots in enumerate(self._held) for expert, slot in slots.items()}

    def was_used(self, layer: int) -> None:
        self._stale.add(layer)

    def take(self, count: int, now: int, keep: Collection[ExpertId]) -> list[tuple[int, ExpertId | None]]:
        """Up to `count` slots to fill while layer `now` runs, each with the expert that it held, if any.

        The experts in `keep` are never evicted.
        """
        taken: list[tuple[int, ExpertId | None]] = [(self.empty.pop(), None) for _ in self.empty[:count]]
        if len(taken) == count:
            return taken
        while self._stale:
            self._rank(self._stale.pop())
        layers = self._usage.layers
        until_turn = self._turns[layers - 1 - now : 2 * layers - 1 - now]
        while len(taken) < count:
            waits = list(map(add, self._longest, until_turn))
            layer = waits.index(max(waits))
            ranked = self._ranked[layer]
            if not ranked:
                break
            expert = ranked.pop()[1]
            self._longest[layer] = ranked[-1][0] if ranked else NEVER
            if (layer, expert) in keep:
                self._stale.add(layer)
            else:
                taken.append((self._held[layer].pop(expert), (layer, expert)))
        return taken

    def _rank(self, layer: int) -> None:
        chances = self._usage.chances(layer)
        ranked = sorted([(1 / (chances[expert] + LEAST_CHANCE), expert) for expert in self._held[layer]])
        self._ranked[layer] = ranked
        self._longest[layer] = ranked[-1][0] if ranked else NEVER
