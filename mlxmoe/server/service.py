"""Admits completion requests up to a limit, and keeps track of those in progress."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

from starlette.types import Receive, Scope, Send

from mlxmoe.server.api_errors import APIError, log
from mlxmoe.server.exchange import Exchange
from mlxmoe.server.job import Job
from mlxmoe.server.served import Served

CHECKERS = 2  # threads; few, because tokenizing a huge prompt takes much memory

JobKind = Callable[[Served, bytes, threading.Event], Job]


class Service:
    def __init__(self, served: Served, max_requests: int) -> None:
        self.served, self._max_requests = served, max_requests
        self._exchanges: set[Exchange] = set()
        self._checkers = ThreadPoolExecutor(CHECKERS, "mlxmoe-check")
        self._runners = ThreadPoolExecutor(max_requests, "mlxmoe-reply")
        served.metrics.in_progress.set_function(self._exchanges.__len__)

    async def complete(self, kind: JobKind, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, started = Exchange(scope, receive, send), time.perf_counter()
        if len(self._exchanges) >= self._max_requests:
            message = f"The server already has its limit of {self._max_requests} requests. Try again shortly."
            status = await exchange.refuse(APIError(503, "overloaded", message))
        else:
            self._exchanges.add(exchange)
            try:
                status = await exchange.run(partial(kind, self.served), self._checkers, self._runners)
            finally:
                self._exchanges.remove(exchange)
        self.served.metrics.requests.labels(status).inc()
        log.info("%s %d in %.2f s: %s", scope["path"], status, time.perf_counter() - started, _summary(exchange))

    def end_requests(self) -> None:
        for exchange in self._exchanges:
            exchange.end(APIError(503, "shutting_down", "The server is shutting down. Send the request again later."))

    def close(self) -> None:
        for threads in (self._checkers, self._runners):
            threads.shutdown(cancel_futures=True)


@dataclass
class Endpoint:
    """Starlette gives an object, unlike a function, the connection itself."""

    service: Service
    kind: JobKind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.service.complete(self.kind, scope, receive, send)


def _summary(exchange: Exchange) -> str:
    if exchange.complaint:
        return repr(exchange.complaint)  # it may quote the request, which must not act on a terminal
    replies = [
        f"prompt {stats.prompt_tokens} ({stats.cached_tokens} cached), "
        f"reply {stats.generated_tokens} at {stats.decode_tok_s:.1f} tok/s"
        for delta in exchange.last_deltas
        if (stats := delta.stats)
    ]
    return "; ".join(replies) or "the client left"
