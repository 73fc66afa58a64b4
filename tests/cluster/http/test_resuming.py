"""A stream cut after any event, and resumed with `Last-Event-ID` on another ingress."""

import asyncio
import random
import re

import anthropic
import httpx2
import openai
import pytest
from starlette.testclient import TestClient

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.preflight import resolve_models
from paceline.http import streaming
from paceline.http.api import create_app
from paceline.http.teams import Teams
from paceline_workers.requests import Commit, Logprobs
from tests.cluster.families import FAMILIES, WRITE
from tests.cluster.harness import identified
from tests.cluster.scripted import HELLO, MODELS

FAMILY = FAMILIES["hermes"]
TOOLS = [{"type": "function", "function": WRITE}]
USAGE = {"stream_options": {"include_usage": True}, "return_token_ids": True}
REQUESTS = {
    "choices": ("chat/completions", {"messages": HELLO, "tools": TOOLS, "n": 2} | USAGE),
    "stop": ("chat/completions", {"messages": HELLO, "stop": ["So!", "é1"], "logprobs": True}),
    "prompts": (
        "completions",
        {"prompt": ["a", "a"], "n": 2, "echo": True, "logprobs": 1, "max_tokens": 12} | USAGE,
    ),
    "scores": ("completions", {"prompt": ["a", "b"], "echo": True, "max_tokens": 0}),
    "responses": ("responses", {"input": "Hi", "tools": [{"type": "function", **WRITE}]}),
    "messages": (
        "messages",
        {
            "messages": HELLO,
            "tools": [{"name": "write", "input_schema": WRITE["parameters"]}],
            "thinking": {"type": "enabled"},
        },
    ),
}


class Ingress:
    """Its target's text depends on the seed, and comes in other pieces each time."""

    def __init__(self, pauses=0, **settings):
        settings = {"chat_template": FAMILY.template} | settings
        settings = Settings(model=MODELS["tokens"], drafter="lookup", **settings)
        frontend = Frontend(resolve_models(settings), self._target)
        self.http = TestClient(
            create_app(frontend, None, settings, Teams(settings, None, None), None)
        )
        self.tokenizer, self.pauses, self.wrong_token = frontend.tokenizer, pauses, None
        self._cuts = random.Random(0)

    async def _target(self, request, speculation):
        reply = FAMILY.reply.replace("</think>", f"</think>é1{request.sampling.seed % 10**6}")
        reply = reply.replace("So.", f"{request.sampling.seed % 10**6} So.")
        tokens = [*self.tokenizer.encode(reply, False), max(request.stop_token_ids)]
        reason = "stop" if len(tokens) <= request.max_tokens else "length"
        tokens = tokens[: request.max_tokens]
        if self.wrong_token is not None:
            tokens[self.wrong_token] += 1
        given, most = [Logprobs(-1.0, ())] * (len(request.prompt) - 1), 3
        while tokens:
            await asyncio.sleep(0)
            for _ in range(self.pauses):  # After a stall, one timer could fall due with any other.
                await asyncio.sleep(0.001)
            cut = self._cuts.randint(1, most)
            some, tokens = tokens[:cut], tokens[cut:]
            scores = [Logprobs(-token / 1000, ()) for token in some]
            yield [Commit(request.id, some, None, None if tokens else reason, 0, scores, given)]
            given, most = [], max(5, len(tokens) // 2)

    def post(self, route, body, last=None):
        headers = {"Last-Event-ID": last} if last else {}
        return self.http.post(f"/v1/{route}", json={"stream": True} | body, headers=headers)


@pytest.fixture(scope="module")
def first():
    return Ingress()


@pytest.fixture(scope="module")
def second():
    return Ingress()


def cuts(stream):
    """Each event's id, and the stream up to its end."""
    events = re.finditer(r"^id: (.*)\n(?:.+\n)+\n", stream, re.MULTILINE)
    return [(event[1], stream[: event.end()]) for event in events]


def parsed(route, stream):
    """What the official client makes of a stream, less what depends on how it was cut."""
    transport = httpx2.MockTransport(lambda _: httpx2.Response(200, text=stream))
    options = {"api_key": "x", "base_url": "http://127.0.0.1"}
    options["http_client"] = httpx2.Client(transport=transport, verify=False)
    if route == "messages":
        client = anthropic.Anthropic(**options)
        with client.messages.stream(model="m", messages=HELLO, max_tokens=1) as events:
            kinds = [each.type for each in events if each.type.endswith(("_start", "_stop"))]
            return kinds, events.get_final_message().to_dict(warnings=False)
    client = openai.OpenAI(**options)
    if route == "responses":
        events = [each.to_dict() for each in client.responses.create(stream=True)]
        assert [each.pop("sequence_number") for each in events] == list(range(len(events)))
        deltas = [(e["item_id"], c) for e in events for c in e.get("delta", "")]
        return deltas, [e for e in events if not e["type"].endswith((".delta", ".in_progress"))]
    if route == "completions":
        chunks = [chunk for _, chunk in identified(stream.split("\n"))]
        joined = {}
        for choice in (choice for chunk in chunks for choice in chunk["choices"]):
            for name, value in (choice | (choice.pop("logprobs") or {})).items():
                if name not in ("index", "logprobs") and value:
                    joined.setdefault((choice["index"], name), []).extend(value)
        return joined, {(c["id"], c["created"]) for c in chunks}, chunks[-1].get("usage")
    assert stream.count('"role"') == stream.count('"finish_reason":"')
    with client.chat.completions.stream(model="m", messages=HELLO) as events:
        whole = events.get_final_completion().to_dict(warnings=False)
    pieces = [each for _, chunk in identified(stream.split("\n")) for each in chunk["choices"]]
    for choice in whole["choices"]:  # The client keeps only the first chunk's.
        own = (each for each in pieces if each["index"] == choice["index"])
        choice["token_ids"] = [token for each in own for token in each.get("token_ids", ())]
    return whole


@pytest.mark.parametrize("name", REQUESTS)
def test_a_stream_resumes_after_any_event(first, second, name):
    route, body = REQUESTS[name]
    whole = first.post(route, body).text
    expected = parsed(route, whole)
    assert len(cuts(whole)) == whole.count("data: {") > 1
    for last, start in cuts(whole):
        rest = second.post(route, dict(reversed(body.items())), last)
        assert parsed(route, start + rest.text) == expected
    last, start = cuts(whole)[0]
    again, more = cuts(second.post(route, body, last).text)[0]
    assert parsed(route, start + more + first.post(route, body, again).text) == expected


@pytest.mark.parametrize("name", ["stop", "responses", "messages"])
def test_keep_alives_harm_neither_a_client_nor_a_resumed_stream(monkeypatch, name):
    for wait in ("KEEP_ALIVE_SECONDS", "ADMISSION_SECONDS"):
        monkeypatch.setattr(streaming, wait, 0.001)
    slow, (route, body) = Ingress(pauses=8), REQUESTS[name]
    whole = slow.post(route, body).text
    assert ":" in whole.split("\n")
    for last, start in cuts(whole)[:6]:
        assert parsed(route, start + slow.post(route, body, last).text) == parsed(route, whole)


def test_unseeded_choices_and_streams_still_differ(first):
    route, body = REQUESTS["prompts"]
    streams = (parsed(route, first.post(route, body).text)[0] for _ in range(2))
    assert len({str(each[index, "text"]) for each in streams for index in range(4)}) == 8


def test_ids_can_be_left_out(first):
    body = {"prompt": "a", "stream_options": {"include_event_ids": False}}
    assert re.fullmatch(r"(data: .*\n\n)+", first.post("completions", body).text)


@pytest.mark.parametrize(
    ("change", "spoil", "message"),
    [
        ({}, lambda _: "17", "not the id of an event"),
        ({}, lambda last: last + "-0" * 300, "not the id of an event"),
        ({}, lambda last: last[:-1], "was altered"),
        ({}, lambda last: last.replace("-", "-1", 1), "was altered"),
        ({"stop": "x"}, str, "from another request"),
        ({"stream": False}, str, "needs stream to be true"),
    ],
)
def test_a_wrong_id_is_refused(first, change, spoil, message):
    last, _ = cuts(first.post("completions", {"prompt": "a"}).text)[0]
    response = first.post("completions", {"prompt": "a"} | change, spoil(last))
    assert response.status_code == 400
    assert message in response.json()["error"]["message"]


@pytest.mark.parametrize("name", ["choices", "responses", "messages"])
def test_other_text_is_an_error(monkeypatch, first, second, name):
    route, body = REQUESTS[name]
    last, _ = cuts(first.post(route, body).text)[-1]
    monkeypatch.setattr(second, "wrong_token", 1)
    for ingress in (second, Ingress(chat_template=f"Today. {FAMILY.template}")):
        response = ingress.post(route, body, last)
        assert response.status_code == 409
        assert "came out differently" in response.json()["error"]["message"]
    monkeypatch.setattr(streaming, "ADMISSION_SECONDS", 0)
    monkeypatch.setattr(second, "pauses", 8)
    ((without_id, error),) = identified(second.post(route, body, last).text.split("\n"))
    assert without_id is None
    assert "came out differently" in str(error)


def test_a_resumed_response_is_stored_where_it_ends(first, second):
    route, body = REQUESTS["responses"]
    whole = first.post(route, body).text
    second.post(route, body, cuts(whole)[3][0])
    response = list(identified(whole.split("\n")))[-1][1]["response"]
    assert second.http.get(f"/v1/responses/{response['id']}").json() == response
