"""Failures in OpenAI's error shape."""

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from paceline.errors import Overloaded, TooLarge, Unavailable, UnknownModel
from paceline.http.replies import Json
from paceline_workers.errors import PacelineError

_MAX_MESSAGE = 1000  # Messages may quote what the client sent.
_KINDS: list[tuple[type[Exception], int, str, str | None]] = [
    (UnknownModel, 404, "invalid_request_error", "model_not_found"),
    (TooLarge, 413, "invalid_request_error", "request_too_large"),
    (Overloaded, 429, "rate_limit_error", "queue_full"),
    (Unavailable, 503, "server_error", "unavailable"),
    (PacelineError, 400, "invalid_request_error", None),
]


def describe_error(error: Exception) -> tuple[int, Json]:
    status, kind, code, message = 500, "server_error", None, "internal error; see the server's log"
    if isinstance(error, HTTPException):
        status, kind, message = error.status_code, "invalid_request_error", error.detail
    elif isinstance(error, PacelineError):
        _, status, kind, code = next(row for row in _KINDS if isinstance(error, row[0]))
        message = str(error)[:_MAX_MESSAGE]
    return status, {"error": {"message": message, "type": kind, "param": None, "code": code}}


async def error_response(_: object, error: Exception) -> JSONResponse:
    status, body = describe_error(error)
    return JSONResponse(body, status, {"Retry-After": "1"} if status in (429, 503) else None)
