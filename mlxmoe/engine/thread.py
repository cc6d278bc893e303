"""The one thread on which a model does all its MLX work: a lazy array cannot be evaluated in any other."""

import os
import queue
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlxmoe.errors import ClosedError

T = TypeVar("T")

IDLE_SECONDS = 0.5

# MLX never ends the thread behind a CPU stream, so each of ours is passed on to the next model.
_idle_streams: queue.SimpleQueue[mx.Stream] = queue.SimpleQueue()


_threads: weakref.WeakSet["EngineThread"] = weakref.WeakSet()
_has_started, _is_forked = threading.Event(), threading.Event()


def _after_fork() -> None:
    """A child has none of its parent's threads, MLX's own included, and would wait for them for ever."""
    if _has_started.is_set():
        _is_forked.set()
        for thread in _threads:
            thread.abandon()


os.register_at_fork(after_in_child=_after_fork)


def closed_error() -> ClosedError:
    if _is_forked.is_set():
        return ClosedError(
            "mlxmoe cannot run in a process that was forked after it had been used. "
            'Start processes with spawn instead: multiprocessing.get_context("spawn").'
        )
    return ClosedError("The model is closed. Load it again.")


class EngineThread:
    """Runs jobs one at a time, in the order given."""

    def __init__(self) -> None:
        if _is_forked.is_set():
            raise closed_error()
        _has_started.set()
        self.closing = threading.Event()
        self.when_idle: Callable[[], object] | None = None  # called every IDLE_SECONDS that pass without a job
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._lock = threading.RLock()  # the garbage collector may post a job at any moment
        self._thread = threading.Thread(target=self._serve, name="mlxmoe-engine", daemon=True)
        self._thread.start()
        _threads.add(self)

    def abandon(self) -> None:
        """After a fork. Whichever thread held the lock is gone."""
        self._lock = threading.RLock()
        self.closing.set()

    def post(self, job: Callable[[], T]) -> Future[T]:
        result: Future[T] = Future()
        with self._lock:
            if self.closing.is_set():
                result.set_exception(closed_error())
            else:
                self._jobs.put((job, result))
        return result

    def call(self, job: Callable[[], T]) -> T:
        return self.post(job).result()

    def close(self, last_job: Callable[[], object]) -> None:
        with self._lock:
            if not self.closing.is_set():
                self.post(last_job)
                self.closing.set()
                self._jobs.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        try:
            cpu_stream = _idle_streams.get_nowait()
        except queue.Empty:
            cpu_stream = mx.new_thread_unsafe_stream(mx.cpu)
        mx.set_default_stream(cpu_stream)
        np.seterr(all="ignore")  # as in MLX, overflow is silent; the sampler refuses its results
        while self._run_next():
            pass
        mx.synchronize()
        mx.synchronize(cpu_stream)
        mx.clear_streams()
        _idle_streams.put(cpu_stream)

    def _run_next(self) -> bool:
        # A function of its own, so that a finished job's values are let go before the wait for the next.
        try:
            item = self._jobs.get(timeout=IDLE_SECONDS if self.when_idle else None)
        except queue.Empty:
            item = self.when_idle or (lambda: None), Future()
        if item is None:
            return False
        job, result = item
        try:
            result.set_result(job())
        except BaseException as error:
            result.set_exception(error)
        return True


def run_apart(job: Callable[[], T]) -> T:
    """Do one job on a thread of its own, so that MLX leaves nothing in the caller's."""
    thread = EngineThread()
    try:
        return thread.call(job)
    finally:
        thread.close(lambda: None)
