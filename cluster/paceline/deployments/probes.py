"""Middleware by which Serve's HTTP proxy answers `/health` and `/live` from memory.

A probe that went on to an ingress would wait behind every request that came before it.
"""

import asyncio
import math
import time
from functools import partial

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
"""How long an answer stands while nothing comes from any ingress."""
_ASK_ANOTHER_SECONDS = 5.0
_GIVE_WAY_SECONDS, _TURNS_TO_ARRIVE = 0.5, 3
_REFUSALS = {"/health": "the replicas are not ready", "/live": "no ingress answers"}


def middlewares() -> list[Middleware]:
    return [Middleware(Probes)]


class Probes:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._passing, self._heard_at = dict.fromkeys(_REFUSALS, False), -math.inf
        self._arrivals, self._seen, self._starting = 0, 0, asyncio.Lock()
        self._polling = asyncio.create_task(self._keep_polling())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = get_route_path(scope) if scope.get("method") == "GET" else ""
        answer: ASGIApp
        if path.startswith("/-/"):  # The proxy's own.
            answer = self._app
        elif path not in _REFUSALS or "origin" in Headers(scope=scope):  # CORS is the ingress's.
            await self._give_way()
            answer, send = self._app, partial(self._pass_on, send)
        elif self._passing[path] and time.monotonic() - self._heard_at < PATIENCE_SECONDS:
            answer = JSONResponse({"status": "ok"})
        else:
            answer = await error_response(HTTPConnection(scope), Unavailable(_REFUSALS[path]))
        await answer(scope, receive, send)

    async def _pass_on(self, send: Send, message: Message) -> None:
        """An ingress that replies is alive, however long a poll queues there."""
        if message.get("status") == 200 or message.get("more_body"):
            self._heard_at = time.monotonic()
        await send(message)

    async def _give_way(self) -> None:
        """Requests start one at a time, and after the connections behind them have been read.

        The loop accepts one connection a turn, and Serve takes milliseconds to start a request.
        So a probe behind a burst of them would wait for it all.
        """
        self._arrivals += 1
        deadline = time.monotonic() + _GIVE_WAY_SECONDS
        async with self._starting:
            await asyncio.sleep(0)
            while self._seen != self._arrivals and time.monotonic() < deadline:
                self._seen = self._arrivals
                for _ in range(_TURNS_TO_ARRIVE):
                    await asyncio.sleep(0)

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
        self._passing = {"/live": status != 404, "/health": status == 200 and not draining}
        self._heard_at = time.monotonic()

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
