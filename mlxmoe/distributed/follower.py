"""The other ranks' end of the link: it passes messages along, and brings rank 0's tasks to the thread that works."""

import os
import queue
import sys
import time
from contextlib import suppress
from typing import NoReturn

import mlx.core as mx

from mlxmoe.distributed.link import NAP, PATIENCE, Link
from mlxmoe.distributed.wire import Body, Kind, Lost, Part

GRACE = 5  # seconds to finish the work in hand


class Follower(Link):
    def __init__(self, group: mx.distributed.Group) -> None:
        self.tasks: queue.SimpleQueue[Part] = queue.SimpleQueue()  # each is owed one ANSWER or FAILURE
        self._results: queue.SimpleQueue[Part] = queue.SimpleQueue()
        super().__init__(group)

    def tell(self, kind: Kind, body: Body) -> None:
        self._results.put(Part(kind, self.rank, body))

    def _talk(self) -> None:
        try:
            while self._relay():
                pass
        except Lost as lost:
            other = self.rank + 1 if lost.rank < self.rank else self.rank - 1
            if other < self.size:
                with suppress(Lost):
                    self._wire.send(other, [Part(Kind.LOST, lost.rank)])
            raise

    def _relay(self) -> bool:
        wire, is_last = self._wire, self.rank == self.size - 1
        message = wire.receive(self.rank - 1)
        kind = message[0].kind if message else None
        if not is_last:
            wire.send(self.rank + 1, message)
        results = []
        if kind in (Kind.ORDER, Kind.COMPUTE):
            self.tasks.put(message[0])
            with suppress(queue.Empty):
                results.append(self._results.get(timeout=PATIENCE))
        while not self._results.empty():
            results.append(self._results.get())
        wire.send(self.rank - 1, results if is_last else results + wire.receive(self.rank + 1))
        if kind is None:
            time.sleep(NAP)
        return kind != Kind.END

    def _see_process_out(self) -> None:
        self.tasks.put(Part(Kind.END, 0))
        time.sleep(GRACE)
        self.exit()

    def exit(self) -> NoReturn:
        """Ends the process from any thread. The rest of the user's script is rank 0's alone to run."""
        with suppress(OSError, ValueError):
            sys.stdout.flush()
            sys.stderr.flush()
        os._exit(1 if self.failure else 0)
