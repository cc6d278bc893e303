"""The one thread on which a model does all its MLX work: a lazy array cannot be evaluated in any other."""

import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from mlxmoe.errors import ClosedError, OptionError
from mlxmoe.experts.manager import IDLE_SECONDS
from mlxmoe.kernels.interface import Interrupted

T = TypeVar("T")
Job = tuple[Callable[[], Any], Future[Any]]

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
    """Runs the jobs that it is given, in order, and between them calls `step` for as long as that has work."""

    def __init__(self) -> None:
        if _is_forked.is_set():
            raise closed_error()
        _has_started.set()
        self.closing = threading.Event()
        self.step: Callable[[], bool] = lambda: False
        self.when_idle: Callable[[], object] = lambda: None  # called every IDLE_SECONDS that pass without work
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # None only wakes the thread
        self._last: Future[Any] | None = None
        self._lock = threading.RLock()  # the garbage collector may close a model at any moment
        self._thread = threading.Thread(target=self._serve, name="mlxmoe-engine", daemon=True)
        self._thread.start()
        _threads.add(self)

    def abandon(self) -> None:
        """After a fork. Whichever thread held the lock is gone."""
        self._lock = threading.RLock()
        self.closing.set()

    def check_open(self) -> None:
        if self.closing.is_set():
            raise closed_error()

    def wake(self) -> None:
        self._jobs.put(None)

    def post(self, job: Callable[..., T], *arguments: Any) -> Future[T]:
        with self._lock:
            self.check_open()
            self._jobs.put((partial(job, *arguments), result := Future[T]()))
        return result

    def call(self, job: Callable[..., T], *arguments: Any) -> T:
        if threading.current_thread() is self._thread:
            raise OptionError("A model cannot be used from within its own callback or logits processor.")
        return self.post(job, *arguments).result()

    def call_stoppable(self, job: Callable[..., T], *arguments: Any) -> T:
        """The job's last argument is the events on which it should stop."""
        abandoned = threading.Event()
        try:
            return self.call(job, *arguments, [abandoned, self.closing])
        except Interrupted:
            raise closed_error() from None
        finally:
            abandoned.set()  # after Ctrl+C, the job stops too

    def close(self, last_job: Callable[[], object]) -> None:
        with self._lock:
            if not self.closing.is_set():
                self._last = self.post(last_job)
                self.closing.set()
                self.wake()
        if threading.current_thread() is not self._thread:
            self._thread.join()

    def _serve(self) -> None:
        is_busy = False
        with _own_stream():
            while not (self._last and self._last.done()):
                # All that are queued, so that prompts which arrive together share a pass.
                for _ in range(max(self._jobs.qsize(), not is_busy)):
                    if item := self._next_job():
                        try:
                            item[1].set_result(item[0]())
                        except BaseException as error:
                            item[1].set_exception(error)
                        del item  # its values must not outlive it
                is_busy = self.step()

    def _next_job(self) -> Job | None:
        try:
            return self._jobs.get(timeout=IDLE_SECONDS)
        except queue.Empty:
            return self.when_idle, Future()


@contextmanager
def _own_stream() -> Iterator[None]:
    try:
        cpu_stream = _idle_streams.get_nowait()
    except queue.Empty:
        cpu_stream = mx.new_thread_unsafe_stream(mx.cpu)
    mx.set_default_stream(cpu_stream)
    np.seterr(all="ignore")  # as in MLX, overflow is silent; the sampler refuses its results
    yield
    mx.synchronize()
    mx.synchronize(cpu_stream)
    mx.clear_streams()
    _idle_streams.put(cpu_stream)


def run_apart(job: Callable[[], T]) -> T:
    """Do one job on a thread of its own, so that MLX leaves nothing in the caller's."""
    thread = EngineThread()
    try:
        return thread.call(job)
    finally:
        thread.close(lambda: None)
