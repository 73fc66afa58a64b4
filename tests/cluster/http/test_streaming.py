"""A stream whose target is slow to start."""

import asyncio
import json

import pytest

from paceline.config import Settings
from paceline.errors import Overloaded
from paceline.frontend.frontend import Frontend
from paceline.frontend.preflight import resolve_models
from paceline.http import streaming
from paceline.http.dialects.completions import CompletionBody
from paceline.http.dialects.responses import ResponsesBody
from paceline.http.resuming import Events, Origin
from paceline_workers.requests import Commit
from tests.cluster.scripted import TEMPLATES
from tests.support import TINY


class Client:
    """Its target does nothing until two keep-alives have come."""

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

    async def run(self, body):
        settings = Settings(model=TINY, drafter="lookup", chat_template=TEMPLATES["plain"])
        frontend = Frontend(resolve_models(settings), self.target)
        events = Events(await body.start(frontend), Origin("", "", {}, None))
        await streaming.EventStream(events)({"type": "http"}, self.receive, self.send)
        assert self.freed


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    for name in ("KEEP_ALIVE_SECONDS", "ADMISSION_SECONDS"):
        monkeypatch.setattr(streaming, name, 0.01)


@pytest.mark.parametrize(
    ("outcome", "expected"),
    [("finish", b'"finish_reason":"length"'), ("fail", b"too late"), ("hang up", b"")],
)
def test_headers_and_keep_alives_come_before_the_first_token(outcome, expected):
    client = Client(outcome)
    asyncio.run(client.run(CompletionBody.read({"prompt": "Hi"})))
    start, *rest = client.sent
    assert (start["status"], dict(start["headers"])[b"x-accel-buffering"]) == (200, b"no")
    body = b"".join(message["body"] for message in rest)
    assert body.startswith(b":\n:\n")
    assert expected in body


def test_a_response_s_keep_alives_are_events():
    client = Client("finish")
    asyncio.run(client.run(ResponsesBody.read({"input": "Hi"})))
    lines = b"".join(message["body"] for message in client.sent[1:]).splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith(b"data: ")]
    kinds = [event["type"].removeprefix("response.") for event in events]
    assert kinds[:3] == ["created", "in_progress", "in_progress"]
    assert (kinds.count("created"), kinds[-1]) == (1, "incomplete")
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
