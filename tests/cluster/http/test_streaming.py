"""A stream whose target is slow to start."""

import asyncio

import pytest

from paceline.config import Settings
from paceline.errors import Overloaded
from paceline.frontend.frontend import Frontend
from paceline.frontend.preflight import resolve_models
from paceline.http import streaming
from paceline.http.dialects.completions import CompletionBody
from paceline_workers.requests import Commit
from tests.support import TINY


class Client:
    """Its target does nothing until two comments have come."""

    def __init__(self, outcome):
        self.outcome, self.sent, self.freed = outcome, [], False
        self.waited = asyncio.Event()

    async def target(self, request, speculation):
        try:
            await self.waited.wait()
            if self.outcome == "hang up":
                await asyncio.Future()
            if self.outcome == "fail":
                raise Overloaded("too late")
            yield [Commit(request.id, [40], None, "length")]
        finally:
            self.freed = True

    async def receive(self):
        await (self.waited.wait() if self.outcome == "hang up" else asyncio.Future())
        return {"type": "http.disconnect"}

    async def send(self, message):
        self.sent.append(message)
        if len(self.sent) == 3:
            self.waited.set()

    async def run(self):
        frontend = Frontend(resolve_models(Settings(model=TINY, drafter="lookup")), self.target)
        reply = await CompletionBody.read({"prompt": "Hi"}).start(frontend)
        await streaming.EventStream(reply)({"type": "http"}, self.receive, self.send)
        assert self.freed


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [("finish", b'"finish_reason":"length"'), ("fail", b"too late"), ("hang up", b"")],
)
def test_headers_and_keep_alives_come_before_the_first_token(monkeypatch, outcome, expected):
    for name in ("KEEP_ALIVE_SECONDS", "ADMISSION_SECONDS"):
        monkeypatch.setattr(streaming, name, 0.01)
    client = Client(outcome)
    asyncio.run(client.run())
    start, *rest = client.sent
    assert (start["status"], dict(start["headers"])[b"x-accel-buffering"]) == (200, b"no")
    body = b"".join(message["body"] for message in rest)
    assert body.startswith(b":\n\n:\n\n")
    assert expected in body
