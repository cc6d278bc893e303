"""The models that a request may name."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from pathlib import Path

import mlxmoe
from mlxmoe.server.api_errors import without_folders
from mlxmoe.server.body import Json

FRESH_SECONDS = 60  # a scan reads every model's headers, so a name that is unknown starts one at most this often
# These describe one model, so the others do without them.
OF_THE_DEFAULT_ONLY = {"bits", "expert_bits", "routers", "head_density", "neuron_density"}


@dataclass(frozen=True)
class Offer:
    name: str
    source: str
    options: Json = field(default_factory=dict, compare=False)  # of `load`
    prompt_format: str | Path | None = None


class Catalog:
    def __init__(self, default: Offer, has_others: bool = False) -> None:
        self.default, self._has_others = default, has_others
        self._offers = {default.name: default}
        self._scanned_at = -math.inf
        self._scanning = asyncio.Lock()

    async def offers(self, oldest: float = 0) -> dict[str, Offer]:
        """By name, as they were at most `oldest` seconds ago."""
        asked_at = time.monotonic()
        async with self._scanning:
            if self._has_others and self._scanned_at < asked_at - oldest:
                self._offers, self._scanned_at = await asyncio.to_thread(self._scan), time.monotonic()
        return self._offers

    async def find(self, name: str) -> Offer:
        """A name is only ever looked up, so no client can have a path opened or a model downloaded."""
        offers = self._offers if name in self._offers or not name else await self.offers(FRESH_SECONDS)
        return offers.get(name, self.default)

    def _scan(self) -> dict[str, Offer]:
        options = {name: value for name, value in self.default.options.items() if name not in OF_THE_DEFAULT_ONLY}
        offers = {self.default.name: self.default}
        for found in mlxmoe.list_models():
            name = without_folders(found.name)
            if found.source != self.default.source:
                offers.setdefault(name, Offer(name, found.source, options))
        return offers
