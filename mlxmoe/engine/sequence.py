"""One reply in the making, as plain data."""

import threading
import time
from dataclasses import dataclass, field
from enum import Enum, auto
from queue import SimpleQueue
from typing import Any

from mlxmoe.engine.drafter import Drafter
from mlxmoe.engine.sampler import Sampler, SamplerOutput
from mlxmoe.kv.cache import Cache
from mlxmoe.kv.labels import Label
from mlxmoe.progress import Progress
from mlxmoe.stats import Chunk
from mlxmoe.text.output import OutputProcessor
from mlxmoe.text.prompts import Prompt

# A sequence's last item is a chunk with a finish reason, an error, or None if it was cancelled.
Item = Progress | Chunk | BaseException | None
Outbox = SimpleQueue[tuple["Sequence", Item]]


class Status(Enum):
    WAITING = auto()  # for a place in the batch, or for memory
    RUNNING = auto()
    PAUSED = auto()  # until its reader has caught up
    FINISHED = auto()


@dataclass(eq=False)
class Sequence:
    prompt: Prompt
    tokens: list[int]  # the prompt's, and those of the reply that have been read
    max_length: int
    sampler: Sampler
    output: OutputProcessor
    stop_on: list[threading.Event]
    outbox: Outbox
    figures: dict[str, Any]  # its own fields of `Stats`
    # Each count of items has one writer: the reader's thread for those asked for, and the engine's for those sent.
    asked: float
    must_repeat: bool = False  # as in `Cache`
    cache_label: Label | None = None
    drafter: Drafter | None = None  # if it speculates
    sent: int = 0
    status: Status = Status.WAITING
    cache: Cache | None = None  # none until it first runs, or after it is preempted
    pending: SamplerOutput | None = None  # the next token, which the GPU may still be computing
    added_at: float = field(default_factory=time.perf_counter)
    started_at: float = 0.0

    @property
    def length(self) -> int:
        return len(self.tokens) + (self.pending is not None)

    @property
    def computed(self) -> int:
        return 0 if self.cache is None else len(self.cache)
