"""Rank 0's end of the link: it hands out tasks, one at a time, and gathers an answer from every other rank."""

import os
import queue
import signal
import threading
from collections.abc import Callable, Sequence

import mlx.core as mx

from mlxmoe.distributed.link import NAP, PATIENCE, Link
from mlxmoe.distributed.wire import Body, Kind, Part
from mlxmoe.errors import RankError

GRACE = 2  # seconds that a process has to end by itself, once a rank is lost


class Request:
    """It may be abandoned at any point: the link still sees it through, and so stays in step."""

    def __init__(self, link: Link, task: Part) -> None:
        self._link, self.task = link, task
        self.is_awaited = threading.Event()
        self.arrivals: queue.SimpleQueue[Part] = queue.SimpleQueue()

    def answers(self, check: Callable[[], object], on_note: Callable[[Part], object]) -> list[Body]:
        """Those of rank 1 and up. `check` is called now and then, and may raise."""
        self.is_awaited.set()
        found: dict[int, Body] = {}
        while len(found) < self._link.size - 1:
            try:
                part = self.arrivals.get(timeout=NAP)
            except queue.Empty:
                self._link.check()
                check()
                continue
            if part.kind == Kind.FAILURE:
                raise RankError(f"On rank {part.rank}: {part.text}")
            if part.kind == Kind.NOTE:
                on_note(part)
            else:
                found[part.rank] = part.body
        return [found[rank] for rank in sorted(found)]


class Leader(Link):
    def __init__(self, group: mx.distributed.Group) -> None:
        self.in_use = threading.Lock()  # by a model
        self._requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self._leaving = threading.Event()
        self._unread: list[Part] = []  # notes that came between requests
        super().__init__(group)

    def ask(self, kind: Kind, body: Body) -> Request:
        request = Request(self, Part(kind, 0, body))
        self._requests.put(request)
        return request

    def leave(self) -> None:
        """Tell the other ranks to end, whatever they are doing."""
        self._leaving.set()
        self._requests.put(None)
        self.ended.wait()
        self._talker.join(PATIENCE)  # unless it is stuck on a silent rank

    def _talk(self) -> None:
        pause = 0.0
        while not self._leaving.is_set():
            pause = self._talk_once(pause)
        self._exchange([Part(Kind.END, 0)])

    def _talk_once(self, pause: float) -> float:
        """Returns how long to wait for a request before the next beat."""
        try:
            request = self._requests.get(timeout=pause)
        except queue.Empty:
            request = None
        if request is None:
            self._unread += self._exchange([])
            return NAP
        self._wire.send(1, [request.task])
        request.is_awaited.wait(PATIENCE)  # listening any sooner would take a core from this rank's own experts
        arrived, missing = self._unread + self._wire.receive(1), self.size - 1
        self._unread = []
        while True:
            for part in arrived:
                request.arrivals.put(part)
                missing -= part.kind != Kind.NOTE
            if not missing or self._leaving.wait(NAP):
                return PATIENCE if request.task.kind == Kind.COMPUTE else 0
            arrived = self._exchange([])

    def _exchange(self, parts: Sequence[Part]) -> list[Part]:
        self._wire.send(1, parts)
        return self._wire.receive(1)

    def _see_process_out(self) -> None:
        if not self._leaving.wait(GRACE):  # such as an idle server, which would otherwise live on to refuse everyone
            os.kill(os.getpid(), signal.SIGTERM)
