"""Failures in OpenAI's error shape, or Anthropic's."""

from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse

from paceline.errors import (
    ContextFull,
    Diverged,
    OverLimit,
    Overloaded,
    TooLarge,
    Unavailable,
    UnknownModel,
    UnknownResponse,
)
from paceline.frontend.request.fields import Json
from paceline_workers.errors import PacelineError

_MAX_MESSAGE = 1000  # Messages may quote what the client sent.
_KINDS: list[tuple[type[Exception], int, str, str | None]] = [
    (UnknownModel, 404, "invalid_request_error", "model_not_found"),
    (UnknownResponse, 400, "invalid_request_error", "previous_response_not_found"),
    (ContextFull, 400, "invalid_request_error", "context_length_exceeded"),
    (Diverged, 409, "invalid_request_error", "stream_diverged"),
    (TooLarge, 413, "invalid_request_error", "request_too_large"),
    (Overloaded, 429, "rate_limit_error", "queue_full"),
    (OverLimit, 429, "rate_limit_error", "rate_limit_exceeded"),
    (Unavailable, 503, "server_error", "unavailable"),
    (PacelineError, 400, "invalid_request_error", None),
]


_ANTHROPIC_KINDS = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


def describe_error(error: Exception, anthropic: bool = False) -> tuple[int, Json]:
    status, kind, code, message = 500, "server_error", None, "internal error; see the server's log"
    if isinstance(error, HTTPException):
        status, kind, message = error.status_code, "invalid_request_error", error.detail
    elif isinstance(error, PacelineError):
        _, status, kind, code = next(row for row in _KINDS if isinstance(error, row[0]))
        message = str(error)[:_MAX_MESSAGE]
    if anthropic:
        fault = {"type": _ANTHROPIC_KINDS.get(status, kind), "message": message}
        if code and status == 400:  # Any other status says it all.
            fault["code"] = code
        return status, {"type": "error", "error": fault}
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


async def error_response(request: HTTPConnection, error: Exception) -> JSONResponse:
    status, body = describe_error(error, anthropic="/v1/messages" in request.scope["path"])
    headers = error.headers if isinstance(error, HTTPException) else None
    if status in (429, 503):
        headers = {"Retry-After": str(error.seconds if isinstance(error, OverLimit) else 1)}
    return JSONResponse(body, status, headers)
