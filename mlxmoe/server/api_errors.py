"""Failures, in the shape and with the status that OpenAI's clients expect."""

import logging
from typing import Any

from starlette.responses import JSONResponse

from mlxmoe.errors import CapacityError, ClosedError, ContextError, Error, OptionError

log = logging.getLogger("mlxmoe.server")


class APIError(Exception):
    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}
        return JSONResponse(self.body(), self.status, headers.get(self.status))


def unsupported(param: str, reason: str) -> APIError:
    return APIError(400, "unsupported_parameter", f"This {param} is not supported: {reason}.", param)


def api_error_for(error: Exception) -> APIError:
    if isinstance(error, APIError):
        return error
    if isinstance(error, ContextError):
        return APIError(400, "context_length_exceeded", str(error))
    if isinstance(error, OptionError):
        return APIError(400, "invalid_value", str(error))
    if isinstance(error, CapacityError | ClosedError):
        return APIError(503, "unavailable", str(error))
    if isinstance(error, Error):
        return APIError(500, "model_error", str(error))
    log.error("A request failed unexpectedly.", exc_info=error)
    return APIError(500, "internal_error", f"Unexpected {type(error).__name__}. The server's log has the details.")
