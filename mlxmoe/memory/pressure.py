"""Says when a cache should give memory back, before the system has to swap, and when it may have it again."""

import math
import time

from mlxmoe import machine
from mlxmoe.machine import PressureLevel
from mlxmoe.memory.plan import SPARE_SHARE

LOOK_EVERY = 0.25  # seconds
CALM_FOR = 30.0  # seconds with room to spare before the cache grows back; it doubles each time that proves too soon
SHRINK_TO = 0.75  # at most, so that changes of size are few
# For each of macOS's levels: the share of the cache that a step keeps, the seconds until the next step, and the least
# share of the planned cache. Some Macs stay at the first level all day, and must still be usable.
RESPONSES = {PressureLevel.WARNING: (SHRINK_TO, 5.0, 0.25), PressureLevel.CRITICAL: (0.5, 1.0, 0.0)}


class Pressure:
    """Watches the system for one cache, which would like to be `wanted` bytes."""

    def __init__(self, planned_with: int, smallest: int, wanted: int) -> None:
        self.wanted = wanted
        self._smallest = smallest
        self._spare = int(planned_with * SPARE_SHARE)  # what the plan left to the rest of the system
        self._looked = self._tight = time.monotonic()
        self._shrunk = self._grown = -math.inf
        self._calm_for = CALM_FOR

    def better_size(self, size: int) -> int:
        """The size that the cache should have now. It is cheap to ask often."""
        now = time.monotonic()
        if now - self._looked < LOOK_EVERY:
            return size
        self._looked = now
        available = machine.available_memory(for_gpu=False)
        level = machine.memory_pressure()
        if level in RESPONSES or available < 2 * self._spare + self.wanted - size:
            self._tight = now
        smaller = max(self._smallest, self._most_allowed(size, available, level, now))
        if smaller < size:
            if self._shrunk < self._grown and now - self._grown < self._calm_for:
                self._calm_for *= 2
            self._shrunk = now
            return smaller
        if size < self.wanted and now - self._tight > self._calm_for:
            self._grown = now
            return self.wanted
        return size

    def _most_allowed(self, size: int, available: int, level: PressureLevel, now: float) -> int:
        most = size
        if available < self._spare // 2:
            most = min(int(size * SHRINK_TO), size - (self._spare - available))
        if level in RESPONSES:
            kept, seconds, least = RESPONSES[level]
            if now - self._shrunk >= seconds:
                most = min(most, int(max(size * kept, self.wanted * least)))
        return most
