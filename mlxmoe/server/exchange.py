"""The one handler: a request in any protocol, from its body to its last byte."""

import asyncio
import json
import threading
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlxmoe.server.api_errors import APIError, api_error_for
from mlxmoe.server.delta import Delta, Deltas, Ending, join
from mlxmoe.server.job import Job
from mlxmoe.sizes import format_size

if TYPE_CHECKING:
    from mlxmoe.server.service import Service

MAX_BODY_BYTES = 50_000_000  # a history has every image that an agent has read
BODY_SECONDS = 60.0
KEEP_ALIVE_SECONDS = 2.0
MOST_UNSENT = 64  # deltas; with this many, the choices wait for the client to read
ABANDONED = 499  # the status that logs commonly give to a client that has gone
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]

JobKind = Callable[[bytes], Job]


class Exchange:
    def __init__(self, service: "Service", scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._scope, self._receive, self._send = service, scope, receive, send
        self._loop = asyncio.get_running_loop()
        self._inbox: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._room = threading.Semaphore(MOST_UNSENT)
        self._cancel = threading.Event()
        self._interruption: asyncio.Future[Exception] = self._loop.create_future()
        self._watcher: asyncio.Task[None] | None = None
        self._streamed: Job | None = None  # once the status has gone out
        self.places = self.body_bytes = 0  # what it has of the server's limits
        self.endings: list[Ending] = []
        self.complaint = ""

    def end(self, reason: Exception) -> None:
        """Wherever it is: waiting for its body, a thread, the model, a token, or its client to read."""
        if not self._interruption.done():
            self._interruption.set_result(reason)

    async def run(self, kind: JobKind) -> int:
        """Returns how it ended, as a status."""
        work = asyncio.create_task(self._work(kind))
        either: list[asyncio.Future[Any]] = [work, self._interruption]
        try:
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._cancel.set()
            self._room.release(max(self.places, 1))  # for each choice that is waiting for it
            for task in filter(None, (work, self._watcher)):
                task.cancel()
        await asyncio.wait([work])
        try:
            if work.cancelled():
                raise self._interruption.result()
            await self._finish(work.result())
            return 200
        except ClientDisconnect:
            return ABANDONED
        except Exception as error:
            return await self._refuse(api_error_for(error))

    async def _work(self, kind: JobKind) -> str:
        """Returns the end of the answer, which for one that is not streamed is all of it."""
        service = self._service
        service.admit(self, places=1)
        job = await self._parse(kind)
        service.admit(self, places=job.choices)
        async with service.host.using(job.model_name) as served:
            choices = deque(await self._loop.run_in_executor(service.checkers, job.prepare, served, self._cancel))
            deltas = self._deltas(job, len(choices))
            # No more than a batch at a time, so that other requests do not queue behind them all.
            for _ in range(min(len(choices), served.batch_size)):
                service.runners.submit(self._forward, choices)
            return await (self._stream(job, deltas) if job.is_streamed else self._gather(job, deltas))

    async def _parse(self, kind: JobKind) -> Job:
        body = await self._body()
        self._watcher = asyncio.create_task(self._watch_client())
        return await self._loop.run_in_executor(self._service.parsers, kind, body)

    async def _body(self) -> bytes:
        request, body = Request(self._scope, self._receive), bytearray()
        too_large = f"The body is over the limit of {format_size(MAX_BODY_BYTES)}. Shorten the prompt."
        if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
            raise APIError(413, "request_too_large", too_large)
        try:
            async with asyncio.timeout(BODY_SECONDS):
                async for part in request.stream():
                    body += part
                    if len(body) > MAX_BODY_BYTES:
                        raise APIError(413, "request_too_large", too_large)
                    self._service.admit_body(self, len(body))
        except TimeoutError:
            raise APIError(408, "timeout", f"The body did not arrive within {BODY_SECONDS:.0f} seconds.") from None
        return bytes(body)

    async def _watch_client(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.end(ClientDisconnect())

    def _forward(self, choices: deque[Deltas]) -> None:
        """On a thread of its own, since it blocks; the engine batches the calls of all such threads."""
        while not self._cancel.is_set():
            try:
                choice = choices.popleft()
            except IndexError:
                return
            try:
                with closing(choice):
                    for delta in filter(None, choice):
                        self._room.acquire()
                        if self._cancel.is_set():
                            return
                        self._post(delta)
            except Exception as error:
                return self._post(error)

    def _post(self, item: Delta | Exception) -> None:
        with suppress(RuntimeError):  # the server has ended
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, item)

    async def _deltas(self, job: Job, choices: int) -> AsyncIterator[Delta]:
        while len(self.endings) < choices:
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS if job.is_streamed else None):
                    item = await self._inbox.get()
            except TimeoutError:
                await self._write(job.keep_alive())
                continue
            if isinstance(item, Exception):
                raise item
            self._room.release()
            if item.ending:
                self.endings.append(item.ending)
            yield item

    async def _gather(self, job: Job, deltas: AsyncIterator[Delta]) -> str:
        by_choice: dict[int, list[Delta]] = {}
        async for delta in deltas:
            by_choice.setdefault(delta.index, []).append(delta)
        return json.dumps(job.response([join(by_choice[index]) for index in sorted(by_choice)]))

    async def _stream(self, job: Job, deltas: AsyncIterator[Delta]) -> str:
        await self._send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        self._streamed = job
        await self._write(job.opening())
        async for delta in deltas:
            await self._write(job.events(delta))
        return job.closing()

    async def _write(self, text: str, is_last: bool = False) -> None:
        if text or is_last:
            await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})

    async def _finish(self, text: str) -> None:
        if self._streamed:
            await self._write(text, is_last=True)
        else:
            await Response(text, media_type="application/json")(self._scope, self._receive, self._send)

    async def _refuse(self, refusal: APIError) -> int:
        self.complaint = str(refusal.__cause__ or refusal)
        if self._streamed:  # the status has gone out, so clients look for the error in an event
            await self._write(self._streamed.failure(refusal), is_last=True)
        else:
            await refusal.response(self._scope)(self._scope, self._receive, self._send)
        return refusal.status
