"""Threads that read experts into their slots, the most urgent first. They touch only bytes."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue

from mlxmoe import machine
from mlxmoe.experts.activity import IN_MEMORY, ON_DISK, READING, Activity
from mlxmoe.experts.read_requests import Load, Priority, ReadRequest, plan_requests
from mlxmoe.formats.direct_io import Piece, PieceReader

PATIENCE = 0.02  # seconds between looks at whether the wait has been cancelled


class Reader:
    """Guesses are read only while nothing is demanded, and on threads of their own, so no demand waits behind one.

    Its methods are for the engine's thread.
    """

    def __init__(self, source: PieceReader, threads: int, activity: Activity, low_priority: bool = True) -> None:
        """`low_priority` is for the guesses."""
        self._source, self._activity, self._count, self._low_priority = source, activity, threads, low_priority
        self._guessers = (threads + 1) // 2  # a wrong guess cannot be called off once it has begun
        self._demands: SimpleQueue[ReadRequest | None] = SimpleQueue()
        self._guesses: dict[Priority, deque[ReadRequest]] = {Priority.PREDICTED: deque(), Priority.WARMING: deque()}
        self._chances: SimpleQueue[bool] = SimpleQueue()  # each wakes a thread to look at the guesses
        self._finished: deque[Load] = deque()
        self._news: SimpleQueue[None] = SimpleQueue()  # that the awaited load has finished
        self._awaited: Load | None = None
        self._lock = threading.Lock()  # for the figures below, and the state of every read and load
        self._demanded = self._running = 0  # reads
        self._counted_until = 0.0
        self._is_closing = False
        self._threads = [
            threading.Thread(target=serve, name="mlxmoe-reader", daemon=True)
            for serve in [self._serve_demands] * threads + [self._serve_guesses] * self._guessers
        ]
        for thread in self._threads:
            thread.start()

    def submit(self, loads: Sequence[tuple[Load, list[Piece]]]) -> None:
        """All have one priority."""
        priority = loads[0][0].priority
        # Guesses do not share reads, as each may be called off alone; nor do demands, if that would leave threads idle.
        may_share = priority is Priority.DEMANDED and len(loads) > self._count
        reads = plan_requests(loads, may_share)
        for read in reads:
            for load in read.loads:
                load.reads.append(read)
                load.unfinished += 1
        with self._lock:
            if priority is Priority.DEMANDED:
                self._demand(reads)
            else:
                self._guesses[priority] += reads
                self._offer_guesses()

    def demand(self, loads: Iterable[Load]) -> None:
        """Whichever of these were guesses are now wanted."""
        with self._lock:
            for load in loads:
                if load.priority is not Priority.DEMANDED:
                    load.priority = Priority.DEMANDED
                    self._demand([read for read in load.reads if read.is_waiting])

    def _demand(self, reads: list[ReadRequest]) -> None:
        self._demanded += len(reads)
        for read in reads:
            read.is_waiting = False
            self._demands.put(read)

    def drop(self, loads: Iterable[Load]) -> None:
        """Call off whatever has not begun of these guesses."""
        with self._lock:
            for load in loads:
                for read in [read for read in load.reads if read.is_waiting]:
                    read.is_waiting, load.is_dropped = False, True
                    self._finish(read, None)

    def wait(self, loads: Sequence[Load], check: Callable[[], None]) -> None:
        """`check` may raise, to give up waiting. The reads then go on."""
        for load in reversed(loads):  # the last is likely to finish last, which saves waking for the others
            self._awaited = load
            while not load.is_finished:
                check()
                with suppress(Empty):
                    self._news.get(timeout=PATIENCE)

    def take_finished(self) -> list[Load]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def _serve_demands(self) -> None:
        while (read := self._demands.get()) and not self._is_closing:
            with self._lock:
                self._begin(read)
            self._carry_out(read, was_demanded=True)

    def _serve_guesses(self) -> None:
        if self._low_priority:
            machine.lower_disk_priority()
        while self._chances.get():
            while read := self._next_guess():
                self._carry_out(read, was_demanded=False)

    def _next_guess(self) -> ReadRequest | None:
        with self._lock:
            for queue in self._guesses.values():
                while queue and not (self._demanded or self._is_closing):
                    if (read := queue.popleft()).is_waiting:
                        self._begin(read)
                        return read
        return None

    def _offer_guesses(self) -> None:
        if not self._demanded:
            waiting = sum(map(len, self._guesses.values()))
            for _ in range(min(waiting, self._guessers) - self._chances.qsize()):
                self._chances.put(True)

    def _begin(self, read: ReadRequest) -> None:
        read.is_waiting = False
        self._count_running(1)
        for load in read.loads:
            load.has_begun = True
            self._activity.states[load.layer, load.expert] = READING

    def _carry_out(self, read: ReadRequest, was_demanded: bool) -> None:
        count, error = 0, None
        try:
            for run in read.runs:
                count += self._source.read(run)
            self._source.check_unchanged(read.runs)
        except Exception as failure:  # it is raised in whichever pass needs the expert
            error = failure
        with self._lock:
            self._count_running(-1)
            self._activity.bytes_read += count
            self._finish(read, error)
            if was_demanded:
                self._demanded -= 1
                self._offer_guesses()

    def _count_running(self, change: int) -> None:
        now = time.perf_counter()
        if self._running:
            self._activity.read_s += now - self._counted_until
        self._counted_until = now
        self._running += change

    def _finish(self, read: ReadRequest, error: Exception | None) -> None:
        for load in read.loads:
            load.error = load.error or error
            load.unfinished -= 1
            if not load.unfinished:
                self._activity.states[load.layer, load.expert] = ON_DISK if load.error or load.is_dropped else IN_MEMORY
                self._finished.append(load)
                load.is_finished = True  # only now, so that whoever sees it finds the load among the finished
                if load is self._awaited:
                    self._news.put(None)
        read.runs, read.loads = [], []

    def close(self) -> None:
        """Waits for the reads under way, and forgets the rest."""
        self._is_closing = True
        for _ in range(self._count):
            self._demands.put(None)
            self._chances.put(False)
        for thread in self._threads:
            thread.join()
