"""The socket, and uvicorn's life on it."""

import asyncio
import socket
from collections.abc import Callable
from types import FrameType

import uvicorn

from mlxmoe.errors import OptionError
from mlxmoe.server.access import Access
from mlxmoe.server.api_errors import log
from mlxmoe.server.app import make_app
from mlxmoe.server.service import Service

GRACE_SECONDS = 5.0  # for running requests, after a signal
FLUSH_SECONDS = 2  # more, for clients that have stopped reading
IDLE_CONNECTION_SECONDS = 75  # longer than clients keep one, or a request could meet it closing


def listen(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise OptionError(f"Cannot listen on {host} port {port}: {cause}. Choose another --port or --host.") from None
    # Connections inherit this. asyncio sets it only on sockets of its own, and without it a reply waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{f'[{host}]' if ':' in host else host}:{port}/v1"


class Server(uvicorn.Server):
    def __init__(self, service: Service, access: Access, on_ready: Callable[[], object]) -> None:
        config = uvicorn.Config(
            make_app(service, access),
            lifespan="off",
            ws="none",
            proxy_headers=False,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=IDLE_CONNECTION_SECONDS,
            timeout_graceful_shutdown=int(GRACE_SECONDS) + FLUSH_SECONDS,
        )
        super().__init__(config)
        self._service, self._on_ready = service, on_ready

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._on_ready()

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Unlike uvicorn's, this does not raise the signal again afterwards: being told to stop is no failure."""
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._service.end_requests)
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        log.info("Stopping. Running requests have %.0f seconds, or until a second signal.", GRACE_SECONDS)
        asyncio.get_running_loop().call_later(GRACE_SECONDS, self._service.end_requests)
        await super().shutdown(sockets)
