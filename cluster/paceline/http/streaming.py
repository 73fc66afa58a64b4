"""Server-sent events."""

import asyncio
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from paceline.frontend.completion import Delta
from paceline.http.errors import describe_error
from paceline.http.replies import Json, TextReply

logger = logging.getLogger(__name__)

SLOW_READER_SECONDS = 60.0


def _event(payload: Json) -> str:
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"


class EventStream(StreamingResponse):
    """Made once the first delta is in hand, so that a refusal can still be a status code."""

    def __init__(
        self, reply: TextReply, first: Delta, rest: AsyncGenerator[Delta, None], include_usage: bool
    ) -> None:
        self._reply, self._rest, self._include_usage = reply, rest, include_usage
        headers = {"Cache-Control": "no-cache"}
        super().__init__(self._events(first), media_type="text/event-stream", headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            async with asyncio.timeout(SLOW_READER_SECONDS):
                await send(message)

        async with aclosing(self._rest):  # However the response ends, the request is freed.
            with suppress(TimeoutError, ClientDisconnect):
                await super().__call__(scope, receive, send_in_time)

    async def _events(self, first: Delta) -> AsyncIterator[str]:
        try:
            yield self._encode(first)
            async for delta in self._rest:
                yield self._encode(delta)
        except Exception as error:
            logger.warning("A stream ended in an error: %r", error)
            yield _event(describe_error(error)[1])
        yield "data: [DONE]\n\n"

    def _encode(self, delta: Delta) -> str:
        return "".join(map(_event, self._reply.chunks(delta, self._include_usage)))
