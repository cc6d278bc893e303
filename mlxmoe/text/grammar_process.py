"""Runs work on a user's schema or grammar in another process, where it can be stopped.

llguidance recurses without a bound, so a grammar can overflow its stack, and it cannot be interrupted. One process is
kept between calls. Calls that overlap get one each, so that none waits for another.
"""

import atexit
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

import psutil

from mlxmoe.errors import CapacityError
from mlxmoe.sizes import format_size

T = TypeVar("T")

MOST_MEMORY = 300_000_000  # bytes
MOST_IDLE_MEMORY = 60_000_000  # bytes; a process that has grown past this is not kept
# Half of what a thread of ours has, so that a grammar which compiles there is safe to compile here.
STACK_BYTES = 4 * 2**20
_SECONDS_BETWEEN_CHECKS = 0.02


class Stopped(Exception):
    """The work passed a limit, or ended its process. The message says which."""


class Cancelled(Exception):
    """The caller no longer wants the result."""


class _Worker:
    """The caller's handle on one process."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                close_fds=False,  # so Python spawns it, and does not fork a process that holds a model
            )
        self._usage = psutil.Process(self._child.pid)
        self._connection.recv()  # once it has imported everything

    def call(self, work: Callable[[], Any], seconds: float, cancel: threading.Event | None) -> Any:
        """The work's result, or the exception that it raised."""
        deadline = self._processor_seconds() + seconds
        try:
            self._connection.send(work)
            while not self._connection.poll(_SECONDS_BETWEEN_CHECKS):
                if cancel and cancel.is_set():
                    raise Cancelled
                if self._processor_seconds() > deadline:
                    raise Stopped(f"it takes over {seconds:.2g} s to compile")
                if self._usage.memory_info().rss > MOST_MEMORY:
                    raise Stopped(f"it takes over {format_size(MOST_MEMORY)} to compile")
            return self._connection.recv()
        except (EOFError, OSError, psutil.Error):
            raise Stopped("it ended the grammar compiler, probably because it is nested too deeply") from None

    def _processor_seconds(self) -> float:
        times = self._usage.cpu_times()
        return times.user + times.system

    def is_reusable(self) -> bool:
        with suppress(psutil.Error):
            return self._child.poll() is None and self._usage.memory_info().rss <= MOST_IDLE_MEMORY
        return False

    def close(self) -> None:
        self._child.kill()
        self._child.wait()
        self._connection.close()


_idle: list[_Worker] = []
os.register_at_fork(after_in_child=_idle.clear)


def run_in_worker(work: Callable[[], T], seconds: float, cancel: threading.Event | None = None) -> T:
    """Calls `work`, which must pickle, and allows it that much processor time.

    Raises `Stopped`, `Cancelled`, or whatever the work raises.
    """
    worker = _take_worker()
    try:
        outcome: T | Exception = worker.call(work, seconds, cancel)
    except BaseException:
        worker.close()
        raise
    if worker.is_reusable() and not _idle:
        _idle.append(worker)
    else:
        worker.close()
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _take_worker() -> _Worker:
    with suppress(IndexError):
        worker = _idle.pop()
        if worker.is_reusable():
            return worker
        worker.close()
    try:
        return _Worker()
    except (EOFError, OSError, psutil.Error) as error:
        cause = str(error) or "it ended at once"
        raise CapacityError(f"Cannot start {sys.executable} to compile the constraint: {cause}.") from None


@atexit.register
def _close_idle_workers() -> None:
    while _idle:
        _idle.pop().close()


def _serve() -> None:
    """The worker's main thread. It only listens, so that it sees the caller go even while work is under way."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl+C is the caller's to handle
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(STACK_BYTES)
    import mlxmoe.text.grammars  # noqa: F401 (its import must not count as the first call's time)

    connection = Connection(sys.stdin.fileno())
    thread = ThreadPoolExecutor(1)

    def answer(done: Future[Any]) -> None:
        error = done.exception()
        if error is None:
            connection.send(done.result())
        else:  # a panic in Rust is no `Exception`, and does not pickle
            connection.send(error if isinstance(error, Exception) else ValueError(str(error)))

    connection.send("ready")
    try:
        while True:
            thread.submit(connection.recv()).add_done_callback(answer)
    finally:
        os._exit(0)


if __name__ == "__main__":
    _serve()
