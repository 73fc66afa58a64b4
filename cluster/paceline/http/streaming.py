"""Server-sent events."""

import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from paceline.frontend.reply.completion import Delta
from paceline.frontend.request.fields import Json
from paceline.http.dialects import Reply

logger = logging.getLogger(__name__)


class EventStream(StreamingResponse):
    """Made once the first delta is in hand, so that a refusal can still be a status code."""

    def __init__(self, reply: Reply, first: Delta, rest: AsyncGenerator[Delta, None]) -> None:
        self._reply, self._rest = reply, rest
        headers = {"Cache-Control": "no-cache"}
        super().__init__(self._events(first), media_type="text/event-stream", headers=headers)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._rest):  # However the response ends, the request is freed.
            with suppress(ClientDisconnect):
                await super().__call__(scope, receive, send)

    async def _events(self, first: Delta) -> AsyncIterator[str]:
        try:
            yield self._encode(self._reply.events(first))
            async for delta in self._rest:
                yield self._encode(self._reply.events(delta))
        except Exception as error:
            logger.warning("Request %s ended in an error: %r", self._reply.answer.id, error)
            yield self._encode([self._reply.failure(error)])
        if not self._reply.named_events:
            yield "data: [DONE]\n\n"

    def _encode(self, events: Iterable[Json]) -> str:
        """Without events, a comment keeps the connection alive while a call is written."""
        text = "".join(
            (f"event: {each['type']}\n" if self._reply.named_events else "")
            + f"data: {json.dumps(each, separators=(',', ':'))}\n\n"
            for each in events
        )
        return text or ":\n\n"
