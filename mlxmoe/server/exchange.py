"""One completion request, from its body to its last byte."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Executor
from contextlib import closing, suppress

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from mlxmoe.server.api_errors import APIError, api_error_for
from mlxmoe.server.job import Delta, Deltas, Job, Json
from mlxmoe.sizes import format_size

MAX_BODY_BYTES = 8_000_000
BODY_SECONDS = 60.0
KEEP_ALIVE_SECONDS = 2.0
ABANDONED = 499  # the status that logs commonly give to a client that has gone
STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds the stream back
]


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._receive, self._send = scope, receive, send
        self._loop = asyncio.get_running_loop()
        # Whatever happens next arrives here: a delta, a failure, the client's leaving or the server's.
        self._inbox: asyncio.Queue[Delta | Exception] = asyncio.Queue()
        self._cancel = threading.Event()
        self._is_streaming = False
        self.last_deltas: list[Delta] = []
        self.complaint = ""

    def end(self, reason: Exception) -> None:
        self._inbox.put_nowait(reason)

    async def run(self, prepare: Callable[[bytes, threading.Event], Job], checkers: Executor, runners: Executor) -> int:
        """Returns how it ended, as a status."""
        watcher = None
        try:
            body = await self._body()
            watcher = asyncio.create_task(self._watch_client())
            job = await self._loop.run_in_executor(checkers, prepare, body, self._cancel)
            for choice in job.choices:
                runners.submit(self._forward, choice)
            await (self._stream(job) if job.is_streamed else self._answer(job))
            return 200
        except ClientDisconnect:
            return ABANDONED
        except Exception as error:
            self._cancel.set()
            return await self.refuse(api_error_for(error))
        finally:
            self._cancel.set()
            if watcher:
                watcher.cancel()

    async def refuse(self, refusal: APIError) -> int:
        self.complaint = str(refusal)
        if self._is_streaming:  # the status has gone out, so clients look for the error in an event
            await self._write(_event(refusal.body()), is_last=True)
        else:
            await refusal.response()(self._scope, self._receive, self._send)
        return refusal.status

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
        except TimeoutError:
            raise APIError(408, "timeout", f"The body did not arrive within {BODY_SECONDS:.0f} seconds.") from None
        return bytes(body)

    async def _watch_client(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.end(ClientDisconnect())

    def _forward(self, choice: Deltas) -> None:
        """On a thread of its own, since it blocks; the engine batches the calls of all such threads."""
        try:
            with closing(choice):
                for delta in filter(None, choice):
                    self._post(delta)
        except Exception as error:
            self._post(error)

    def _post(self, item: Delta | Exception) -> None:
        with suppress(RuntimeError):  # the server has ended
            self._loop.call_soon_threadsafe(self._inbox.put_nowait, item)

    async def _deltas(self, job: Job) -> AsyncIterator[Delta]:
        while len(self.last_deltas) < len(job.choices):
            try:
                async with asyncio.timeout(KEEP_ALIVE_SECONDS if job.is_streamed else None):
                    item = await self._inbox.get()
            except TimeoutError:
                await self._write(": keep-alive\n\n")
                continue
            if isinstance(item, Exception):
                raise item
            if item.finish_reason:
                self.last_deltas.append(item)
            yield item

    async def _answer(self, job: Job) -> None:
        deltas = [delta async for delta in self._deltas(job)]
        response = Response(json.dumps(job.response(deltas)), media_type="application/json")
        await response(self._scope, self._receive, self._send)

    async def _stream(self, job: Job) -> None:
        self._is_streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": list(STREAM_HEADERS)})
        for choice in job.opening_choices():
            await self._write(_event(job.event(choice)))
        async for delta in self._deltas(job):
            await self._write(_event(job.event(job.choice(delta))))
        closing_events = "".join(map(_event, job.closing_events(self.last_deltas)))
        await self._write(closing_events + "data: [DONE]\n\n", is_last=True)

    async def _write(self, text: str, is_last: bool = False) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": not is_last})


def _event(content: Json) -> str:
    # Escaped to ASCII, because some clients split lines at Unicode's separators too.
    return f"data: {json.dumps(content)}\n\n"
