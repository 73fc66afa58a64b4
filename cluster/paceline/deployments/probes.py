"""Middleware by which Serve's HTTP proxy answers `/health` and `/live` from memory.

A probe that went on to an ingress would wait behind every request that came before it.
"""

import asyncio
import math
import time

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.requests import HTTPConnection
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from paceline.errors import Unavailable
from paceline.http.errors import error_response

POLL_SECONDS = 1.0
PATIENCE_SECONDS = 30.0
"""How long an answer stands while no ingress gives another."""
_ASK_ANOTHER_SECONDS = 5.0
_REFUSALS = {"/health": "the replicas are not ready", "/live": "no ingress answers"}


def middlewares() -> list[Middleware]:
    return [Middleware(Probes)]


class Probes:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._passed_at = dict.fromkeys(_REFUSALS, -math.inf)
        self._polling = asyncio.create_task(self._keep_polling())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = get_route_path(scope) if scope.get("method") == "GET" else ""
        answer: ASGIApp
        if path not in _REFUSALS or "origin" in Headers(scope=scope):  # CORS is the ingress's.
            answer = self._app
        elif time.monotonic() - self._passed_at[path] < PATIENCE_SECONDS:
            answer = JSONResponse({"status": "ok"})
        else:
            answer = await error_response(HTTPConnection(scope), Unavailable(_REFUSALS[path]))
        await answer(scope, receive, send)

    async def _keep_polling(self) -> None:
        """One frozen ingress must not silence the others, so a slow poll is left to run."""
        polls = set[asyncio.Task[None]]()
        while True:
            polls.add(poll := asyncio.create_task(self._poll()))
            poll.add_done_callback(polls.discard)
            await asyncio.wait([poll], timeout=_ASK_ANOTHER_SECONDS)
            await asyncio.sleep(POLL_SECONDS)

    async def _poll(self) -> None:
        status = await self._get("/health")
        if status not in (200, 404, 503):  # That ingress died or hung, and another may answer.
            return
        draining = await self._get("/-/healthz") != 200
        for path, passed in ("/live", status != 404), ("/health", status == 200 and not draining):
            self._passed_at[path] = time.monotonic() if passed else -math.inf

    async def _get(self, path: str) -> int | None:
        statuses, body = list[int](), [{"type": "http.request"}]

        async def receive() -> Message:
            if body:
                return body.pop()
            await asyncio.sleep(PATIENCE_SECONDS)
            return {"type": "http.disconnect"}

        async def send(message: Message) -> None:
            if message["type"] == "http.response.start":
                statuses.append(message["status"])

        scope = {"type": "http", "method": "GET", "path": path, "root_path": ""}
        await self._app(scope | {"headers": [], "query_string": b""}, receive, send)
        return next(iter(statuses), None)
