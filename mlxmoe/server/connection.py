"""uvicorn's connection, with limits on those that do nothing. Each holds a descriptor, and the model needs some too."""

import asyncio
import resource
import time

from uvicorn.protocols.http.h11_impl import H11Protocol

IDLE_SECONDS = 75.0  # longer than clients keep a connection, or a request could meet it closing
UNREAD_SECONDS = 300.0  # for a client to read again, once its buffers are full
MOST_IDLE = 256


class Connection(H11Protocol):
    """It is idle until a request's headers are whole, so sending them slowly gains nothing."""

    _idle_since = 0.0
    _idle_timer: asyncio.TimerHandle | None = None
    _unread_timer: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.transport.is_closing()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_idling()
        descriptors = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        most = MOST_IDLE if descriptors == resource.RLIM_INFINITY else min(MOST_IDLE, descriptors // 4)
        if len(self.connections) > most:
            idle = [each for each in self.connections if isinstance(each, Connection) and each.is_idle]
            for oldest in sorted(idle, key=lambda each: each._idle_since)[:-most]:
                oldest.transport.abort()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._start_idling()

    def _start_idling(self) -> None:
        _cancel(self._idle_timer)
        self._idle_since, self._idle_timer = time.monotonic(), self.loop.call_later(IDLE_SECONDS, self._close_if_idle)

    def _close_if_idle(self) -> None:
        if self.is_idle:
            self.transport.close()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._unread_timer = self.loop.call_later(UNREAD_SECONDS, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        _cancel(self._unread_timer)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        _cancel(self._idle_timer)
        _cancel(self._unread_timer)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
