"""What the two ends of the link have in common.

The ranks form a chain. Each message from rank 0 is passed down it, and one comes back with whatever the ranks have
finished. An empty message is a beat: it asks for late answers, shows that all are alive, and has everyone sleep for a
NAP. That is the only way to rest, as the ring back end spins a core while it waits for a message.
"""

import sys
import threading
from abc import ABC, abstractmethod
from contextlib import suppress

import mlx.core as mx

from mlxmoe.distributed.wire import Lost, Wire
from mlxmoe.errors import RankError

# In seconds.
NAP = 0.05
PATIENCE = 0.25  # before waiting turns from spinning to beats
TICK = 0.5
SILENCE = 20  # after which a neighbour counts as gone, though its connection is still open


class Link(ABC):
    """One thread does all the talking, so that no long job silences a rank. Another sees that it is not stuck."""

    def __init__(self, group: mx.distributed.Group) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.ended = threading.Event()
        self.failure: str | None = None
        self._wire, self._ending = Wire(group), threading.Lock()
        self._talker = threading.Thread(target=self._run, name="mlxmoe-link", daemon=True)
        self._talker.start()
        threading.Thread(target=self._watch, name="mlxmoe-watch", daemon=True).start()

    @abstractmethod
    def _talk(self) -> None: ...

    @abstractmethod
    def _see_process_out(self) -> None:
        """Called once the link has ended. MLX cannot make another."""

    def _run(self) -> None:
        try:
            self._talk()
        except Lost as lost:
            self.end(f"Rank {self.rank} has lost rank {lost.rank}, whose process ended or whose connection broke.")
        except Exception as error:
            self.end(f"Rank {self.rank} cannot go on talking to the others: {error!r}.")
        finally:
            mx.clear_streams()
            self.end()

    def _watch(self) -> None:
        # Ticks are counted rather than time, so that ranks which were all suspended carry on.
        transfers, ticks = 0, 0
        while not self.ended.wait(TICK):
            ticks = ticks + 1 if transfers == self._wire.transfers else 0
            transfers = self._wire.transfers
            if ticks * TICK >= SILENCE:
                silent = self._wire.neighbour
                beyond = " or beyond" if 0 < silent < self.size - 1 else ""
                self.end(f"Rank {self.rank} has heard nothing from rank {silent}{beyond} for {SILENCE} seconds.")
        self._see_process_out()

    def end(self, cause: str | None = None) -> None:
        """A cause is printed at once, since mlx.launch is about to end this process too."""
        with self._ending:
            if cause and not self.ended.is_set():
                self.failure = f"{cause} Check the machines and their cables, and launch again."
                with suppress(OSError):  # the launcher may be what has gone
                    print(f"mlxmoe: {self.failure}", file=sys.stderr, flush=True)
            self.ended.set()

    def check(self) -> None:
        if self.ended.is_set():
            raise RankError(self.failure or "The other ranks have ended. Launch again.")
