"""Server-sent events."""

import asyncio
import json
import logging
from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing, suppress

from starlette.requests import ClientDisconnect
from starlette.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from paceline.http.resuming import Event, Events

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 5.0
ADMISSION_SECONDS = 2.0
"""A target that has not refused a request by now is taken to have accepted it."""
_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}


class EventStream(StreamingResponse):
    """Its headers wait a moment for the first events, so that a refusal is still a status code."""

    def __init__(self, events: Events) -> None:
        self._events, self._reply, self._batches = events, events.reply, events.batches()
        super().__init__(self._text(), media_type="text/event-stream", headers=_HEADERS)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        compiles = self._reply.answer.completions[0].request.grammar
        async with aclosing(self._batches):  # However the response ends, the request is freed.
            self._coming = asyncio.ensure_future(anext(self._batches, None))
            try:
                if await self._arrives(KEEP_ALIVE_SECONDS if compiles else ADMISSION_SECONDS):
                    self._coming.result()
                with suppress(ClientDisconnect):
                    await super().__call__(scope, receive, send)
            finally:
                self._coming.cancel()
                await asyncio.gather(self._coming, return_exceptions=True)

    async def _arrives(self, seconds: float) -> bool:
        await asyncio.wait([self._coming], timeout=seconds)
        return self._coming.done()

    async def _text(self) -> AsyncIterator[str]:
        try:
            while True:
                while not await self._arrives(KEEP_ALIVE_SECONDS):
                    yield self._encode(self._events.waiting())
                if (batch := self._coming.result()) is None:
                    break
                yield self._encode(batch)
                self._coming = asyncio.ensure_future(anext(self._batches, None))
        except Exception as error:
            logger.warning("Request %s ended in an error: %r", self._reply.answer.id, error)
            yield self._encode([self._events.failure(error)])
        if not self._reply.named_events:
            yield "data: [DONE]\n\n"

    def _encode(self, events: Iterable[Event]) -> str:
        """Without events, a comment keeps the connection alive."""
        lines = []
        for data, name in events:
            if name:
                lines.append(f"id: {name}\n")
            if self._reply.named_events:
                lines.append(f"event: {data['type']}\n")
            lines.append(f"data: {json.dumps(data, separators=(',', ':'))}\n\n")
        # After an id, OpenAI's client takes any blank line for an event, and fails on it.
        return "".join(lines) or (":\n" if self._reply.has_ids else ":\n\n")
