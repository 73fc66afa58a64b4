"""Who may call."""

import contextlib
import ipaddress
import logging

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Receive, Scope, Send

from paceline.http.errors import error_response
from paceline.http.keys import UNRESTRICTED
from paceline.http.page import PAGE_FILES
from paceline.http.teams import Caller, Teams
from paceline.logs import log_context

logger = logging.getLogger(__name__)

_OPEN = {"/health", "/live", *PAGE_FILES}


def given_keys(headers: Headers) -> tuple[str, str]:
    """In OpenAI's header, and in Anthropic's."""
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")


class RequireKey:
    """Outside the routes, so that a new route is closed unless it is listed here."""

    def __init__(self, app: ASGIApp, teams: Teams) -> None:
        self._app, self._teams = app, teams

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or get_route_path(scope) in _OPEN:
            await self._app(scope, receive, send)
        elif key := self._teams.ring.find(given_keys(Headers(scope=scope))):
            named = {} if key is UNRESTRICTED else {"key_name": key.name}
            with Caller(self._teams, key) as scope["caller"], log_context(**named):
                await self._app(scope, receive, send)
        else:
            refusal = await error_response(
                HTTPConnection(scope), HTTPException(401, "the API key is missing or wrong")
            )
            await refusal(scope, receive, send)


def warn_if_open(host: str | None, key: str | None) -> None:
    with contextlib.suppress(ValueError):
        if key or host in (None, "localhost") or ipaddress.ip_address(host or "").is_loopback:
            return
    logger.warning("Listening on %s without an API key: whoever can reach it can use it", host)
