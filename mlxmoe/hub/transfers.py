"""Runs network jobs on threads, so that the caller never blocks on a socket, and can always be interrupted."""

import queue
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import httpx2
from huggingface_hub.errors import HfHubHTTPError
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from mlxmoe.progress import Progress, Report

T = TypeVar("T")
R = TypeVar("R")

THREADS = 8  # as in huggingface_hub
REPORT_SECONDS = 0.1
BACKOFF_SECONDS: Sequence[float] = (1, 2, 4, 8, 15, 30, 30, 30)  # after each failure in a row
LONGEST_WAIT = 300  # seconds that a server may ask for: the window of the Hub's rate limit


class Stopped(Exception):
    """Ends a job whose caller has gone."""


class Transfer:
    """What the jobs of one `in_parallel` share."""

    def __init__(self) -> None:
        self.stopped = threading.Event()
        self.on_stop: list[Callable[[], object]] = []
        self.warnings: list[str] = []
        self.xet_works = True
        self.xet_session: Any = None
        self.lock = threading.Lock()

    def pause(self, seconds: float = 0) -> None:
        """Waits this long, and raises `Stopped` if the caller has gone."""
        if self.stopped.wait(seconds):
            raise Stopped

    def back_off(self, error: Exception, failures: int) -> None:
        """Wait before the next try, or raise the error if there is to be none. `failures` came before this one."""
        if not is_transient(error) or failures >= len(BACKOFF_SECONDS):
            raise error
        if isinstance(error, HfHubHTTPError):
            cause = f"The Hub answered {error.response.status_code}"
            asked = _asked_wait(error.response)
        else:
            cause = "The connection to the Hub failed"
            asked = 0
        self.warnings.append(f"{cause}. Waiting, and trying again.")
        self.pause(max(BACKOFF_SECONDS[failures], min(asked, LONGEST_WAIT)))


def is_transient(error: Exception) -> bool:
    """True if a request that failed in this way is worth repeating."""
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, httpx2.TransportError)


def _asked_wait(response: httpx2.Response) -> int:
    """The seconds for which the Hub has asked us to wait."""
    limit = parse_ratelimit_headers(response.headers)
    after = response.headers.get("Retry-After", "")
    if limit and limit.remaining == 0:
        return limit.reset_in_seconds
    return int(after) if after.isdecimal() else 0


def in_parallel(
    job: Callable[[T, Transfer], R], items: Sequence[T], report: Report, progress: Callable[[], Progress]
) -> list[R]:
    """Runs a job for each item, and returns the results. A failure, also one of `report`, stops them all."""
    transfer = Transfer()
    results: dict[int, R] = {}
    reported: set[str] = set()
    waiting = iter(list(enumerate(items)))
    outcomes: queue.SimpleQueue[BaseException | None] = queue.SimpleQueue()

    def work() -> None:
        try:
            for index, item in waiting:
                transfer.pause()
                results[index] = job(item, transfer)
        except BaseException as error:
            outcomes.put(error)
        else:
            outcomes.put(None)

    # Not a ThreadPoolExecutor: Python waits for its threads at exit, and one may be stuck on a dead connection.
    threads = [threading.Thread(target=work, name="mlxmoe-download", daemon=True) for _ in items[:THREADS]]
    try:
        for thread in threads:
            thread.start()
        running = len(threads)
        while running:
            try:
                error = outcomes.get(timeout=REPORT_SECONDS)
                if error:
                    raise error
                running -= 1
            except queue.Empty:
                report(progress())
            for warning in sorted(set(transfer.warnings) - reported):
                reported.add(warning)
                report(Progress("warning", warning))
    finally:
        transfer.stopped.set()
        for stop in list(transfer.on_stop):
            with suppress(OSError):  # closing a file on a full disk must not hide the first error
                stop()
        deadline = time.monotonic() + REPORT_SECONDS
        for thread in filter(threading.Thread.is_alive, threads):
            thread.join(max(0, deadline - time.monotonic()))
    return [results[index] for index in range(len(items))]
