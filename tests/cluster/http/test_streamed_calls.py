"""Each syntax through each dialect, a token at a time: a stream joins to the whole reply."""

import json
from collections import defaultdict

import pydantic_core
import pytest
from starlette.testclient import TestClient

from paceline.config import Settings
from paceline.frontend.frontend import Frontend
from paceline.frontend.preflight import resolve_models
from paceline.http.api import create_app
from paceline.http.dialects.response_tools import FreeformStream
from paceline.http.teams import Teams
from paceline_workers.requests import Commit
from tests.cluster.families import ARGUMENTS, FAMILIES, TEXT, WRITE
from tests.cluster.scripted import HELLO, MODELS

WHOLE = json.dumps(ARGUMENTS, ensure_ascii=False)


class Server:
    """Its target says `tokens`, one in each commit."""

    def __init__(self, template):
        settings = Settings(model=MODELS["tokens"], drafter="lookup", chat_template=template)
        frontend = Frontend(resolve_models(settings), self._target)
        self.tokenizer, self._http = (
            frontend.tokenizer,
            TestClient(create_app(frontend, None, settings, Teams(settings, None, None), None)),
        )

    async def _target(self, request, speculation):
        tokens = [*self.tokens, max(request.stop_token_ids)]
        for count, token in enumerate(tokens[: request.max_tokens], 1):
            reason = {request.max_tokens: "length", len(tokens): "stop"}.get(count)
            yield [Commit(request.id, [token], None, reason)]

    def ask(self, route, **body):
        whole, stream = (
            self._http.post(f"/v1/{route}", json=body | {"stream": each}) for each in (False, True)
        )
        lines = (line for line in stream.text.split("\n") if line.startswith("data: {"))
        return whole.json(), [json.loads(line[6:]) for line in lines]


def chat(server, limit):
    whole, events = server.ask(
        "chat/completions", messages=HELLO, tools=[{"function": WRITE}], max_tokens=limit
    )
    (choice,), deltas = whole["choices"], [event["choices"][0]["delta"] for event in events]
    pieces, calls = defaultdict(list), choice["message"].get("tool_calls", [])
    for call in (call for delta in deltas for call in delta.get("tool_calls", ())):
        assert ("id" in call) == ("name" in call["function"]) == (call["index"] not in pieces)
        pieces[call["index"]].append(call["function"]["arguments"])
    assert ["".join(each) for each in pieces.values()] == [
        c["function"]["arguments"] for c in calls
    ]
    for key in ("content", "reasoning"):
        assert "".join(each.get(key) or "" for each in deltas) == (choice["message"].get(key) or "")
    assert events[-1]["choices"][0]["finish_reason"] == choice["finish_reason"]
    return list(pieces.values()), choice["finish_reason"]


def responses(server, limit):
    whole, events = server.ask(
        "responses", input="Hi", tools=[{"type": "function", **WRITE}], max_output_tokens=limit
    )
    pieces, items = defaultdict(list), []
    for event in events:
        if event["type"] == "response.function_call_arguments.delta":
            pieces[event["output_index"]].append(event["delta"])
        elif event["type"] == "response.output_item.done":
            items.append(event["item"])
    ids = {"id": "", "call_id": ""}
    assert [item | ids for item in items] == [item | ids for item in whole["output"]]
    for index, each in pieces.items():
        assert items[index]["arguments"] == "".join(each)
        assert (items[index]["status"] == "completed") == ("".join(each) == WHOLE)
    return list(pieces.values()), whole["status"]


def messages(server, limit):
    tools = [{"name": "write", "input_schema": WRITE["parameters"]}]
    whole, events = server.ask("messages", messages=HELLO, tools=tools, max_tokens=limit)
    pieces = defaultdict(list)
    for event in events:
        if "partial_json" in event.get("delta", ()):
            pieces[event["index"]].append(event["delta"]["partial_json"])
    assert [pydantic_core.from_json("".join(p), allow_partial=True) for p in pieces.values()] == [
        block["input"] for block in whole["content"] if block["type"] == "tool_use"
    ]
    assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"]
    return list(pieces.values()), whole["stop_reason"]


# After whole calls, at the limit, and after a malformed call.
ENDINGS = {
    chat: ("tool_calls", "length", "stop"),
    responses: ("completed", "incomplete", "completed"),
    messages: ("tool_use", "max_tokens", "end_turn"),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stride"),
    [(name, 1000) for name in ("hermes", "qwen3-coder", "harmony")]
    + [pytest.param(name, 40, marks=pytest.mark.long) for name in FAMILIES],
)
def test_a_streamed_call_joins_to_the_whole_one(name, stride):
    server, reply = Server(FAMILIES[name].template), FAMILIES[name].reply
    inside = len(server.tokenizer.encode(reply.partition("one")[0] + "one", False))
    for dialect, (called, cut, failed) in ENDINGS.items():
        server.tokens = server.tokenizer.encode(reply, False)
        calls, ending = dialect(server, 1000)
        assert (list(map("".join, calls)), ending) == ([WHOLE] * 2, called)
        assert len(calls[0]) > 10
        for limit in {inside, *range(1, len(server.tokens), stride)}:
            calls, ending = dialect(server, limit)
            assert ending == cut
            assert all(WHOLE.startswith("".join(each).rstrip("\ufffd")) for each in calls)
            assert limit != inside or "".join(calls[0]).endswith('"one')
        server.tokens = server.tokenizer.encode(reply.replace("20", "oops", 1), False)
        calls, ending = dialect(server, 1000)
        assert ("".join(calls[0]), ending) == ('{"at": [1, ', failed)


def test_a_custom_tool_s_text_is_decoded_piece_by_piece():
    pieces = ['{"n": 1, "input": ', '"', "a", '\\"', "\\\\", "\\n", '\\\\"', ', "b": "', "c", '"}']
    stream = FreeformStream()
    texts = [stream.more("".join(pieces[: at + 1]), each) for at, each in enumerate(pieces)]
    assert texts == ["", "", "a", '"', "\\", "\n", "\\", "", "", ""]


def test_a_custom_tool_s_text_under_another_name_comes_at_the_end():
    pieces, stream = ['{"op": "add", "patch": "', "the text", '"', "}"], FreeformStream()
    texts = [stream.more("".join(pieces[: at + 1]), each) for at, each in enumerate(pieces)]
    assert texts == ["", "", "", "the text"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=[] if n == "qwen3-coder" else pytest.mark.long) for n in FAMILIES],
)
def test_a_custom_tool_in_a_namespace_streams_in_each_syntax(name):
    server = Server(FAMILIES[name].template)
    reply = FAMILIES[name].reply.replace("write", "files__write").replace("text", "input")
    server.tokens = server.tokenizer.encode(reply, False)
    tool = {"type": "namespace", "name": "files", "tools": [{"type": "custom", "name": "write"}]}
    whole, events = server.ask("responses", input="Hi", tools=[tool])
    pieces = defaultdict(list)
    for event in events:
        if event["type"] == "response.custom_tool_call_input.delta":
            pieces[event["output_index"]].append(event["delta"])
    assert list(map("".join, pieces.values())) == [TEXT] * 2
    for index, each in pieces.items():
        item = whole["output"][index]
        assert (item["namespace"], item["name"], item["input"]) == ("files", "write", TEXT)
        assert len(each) > 5
