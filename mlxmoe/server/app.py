"""The routes, and the checks that come before them."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mlxmoe.server.access import Access
from mlxmoe.server.api_errors import APIError, log
from mlxmoe.server.chat import ChatJob
from mlxmoe.server.service import Endpoint, Service
from mlxmoe.server.text import TextJob


def make_app(service: Service, access: Access) -> Starlette:
    served = service.served
    listing = {"id": served.name, "object": "model", "created": int(time.time()), "owned_by": "mlxmoe"}

    def described() -> dict[str, object]:
        return listing | {"max_model_len": served.model.stats().context_limit}

    async def models(_: Request) -> Response:
        return JSONResponse({"object": "list", "data": [described()]})

    async def model(_: Request) -> Response:
        return JSONResponse(described())

    async def health(_: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def metrics(_: Request) -> Response:
        return Response(generate_latest(served.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    def check_caller(_: str, headers: Headers) -> APIError | None:
        if not access.knows_host(host := headers.get("host", "")):
            return APIError(403, "foreign_host", f"The Host {host!r:.80} is not this server's. See --allow-host.")
        if not access.allows_origin(headers):
            return APIError(403, "foreign_origin", f"{headers['origin']!r:.80} may not call. See --allow-origin.")
        return None

    def check_key(path: str, headers: Headers) -> APIError | None:
        if path == "/health" or access.has_key(headers):
            return None
        return APIError(401, "invalid_api_key", "The API key is missing or wrong. Send it as a Bearer token.")

    return Starlette(
        routes=[
            Route("/v1/chat/completions", Endpoint(service, ChatJob), methods=["POST"]),
            Route("/v1/completions", Endpoint(service, TextJob), methods=["POST"]),
            Route("/v1/models", models),
            Route("/v1/models/{name:path}", model),
            Route("/health", health),
            Route("/metrics", metrics),
        ],
        middleware=[
            Middleware(_Gate, check_caller),
            # Before the key, which a browser's preflight request never has.
            Middleware(
                CORSMiddleware,
                allow_origins=access.origins,
                allow_methods=["*"],
                allow_headers=["*"],
                allow_private_network=True,
            ),
            Middleware(_Gate, check_key),
        ],
        exception_handlers={HTTPException: _no_such_route},
    )


@dataclass
class _Gate:
    app: ASGIApp
    check: Callable[[str, Headers], APIError | None]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if refusal := self.check(scope["path"], Headers(scope=scope)):
            log.info("%r %d: %s", scope["path"][:80], refusal.status, refusal)
        await (refusal.response() if refusal else self.app)(scope, receive, send)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    wanted = f"{request.method} {request.scope['path']!r:.80}"
    message = f"There is no {wanted}. Use POST /v1/chat/completions, POST /v1/completions or GET /v1/models."
    log.info("%s %d", wanted, error.status_code)
    response = APIError(error.status_code, "unknown_url", message).response()
    response.headers.update(error.headers or {})
    return response
