"""What agents send, and what they need to hear."""

import json
import re
from functools import partial

import pytest

from tests.cluster.scripted import HELLO, Scripted, noting_prompts

CONTEXT = 512


@pytest.fixture(scope="module")
def server(serve):
    with Scripted(
        serve, "qwen3", max_model_len=CONTEXT, served_model_name=["m", "alias"]
    ) as server:
        yield server


@pytest.fixture
def prompts(server, tmp_path):
    """Gives the text of each prompt that has reached the engine."""
    path, decode = tmp_path / "prompts", server.frontend.tokenizer.decode
    with server.rigged(partial(noting_prompts, path)):
        yield lambda: [decode(json.loads(line)) for line in path.read_text().splitlines()]


def asking(route, text, limit=1):
    if route == "responses":
        return {"input": text, "max_output_tokens": limit}
    if route == "completions":
        return {"prompt": text, "max_tokens": limit}
    return {"messages": [{"role": "user", "content": text}], "max_tokens": limit}


ROUTES = ["chat/completions", "completions", "responses", "messages"]


@pytest.mark.parametrize("route", ROUTES)
def test_an_output_limit_is_lowered_to_the_room_left(server, route):
    body = asking(route, "x" * (CONTEXT - 50), 32000) | {"ignore_eos": True}
    usage = server.http.post(f"/v1/{route}", json=body).json()["usage"]
    assert (usage.get("total_tokens") or sum(usage.values())) == CONTEXT


@pytest.mark.parametrize("length", [CONTEXT, 100 * CONTEXT])
@pytest.mark.parametrize("route", ROUTES)
def test_a_full_context_has_the_code_and_the_words_that_clients_know(server, route, length):
    response = server.http.post(f"/v1/{route}", json=asking(route, "x" * length) | {"stream": True})
    error = response.json()["error"]
    assert (response.status_code, error["code"]) == (400, "context_length_exceeded")
    assert re.match(
        rf"prompt is too long: \d+ .*This model's maximum context length is {CONTEXT} tokens",
        error["message"],
    )


def test_a_model_has_several_names(server):
    assert [card["id"] for card in server.http.get("/v1/models").json()["data"]] == ["m", "alias"]
    assert server.http.get("/v1/models/alias").json()["id"] == "alias"
    body = {"messages": HELLO, "max_tokens": 1}
    assert server.http.post("/v1/messages", json=body | {"model": "alias"}).json()["model"] == "m"
    assert server.http.post("/v1/messages", json=body | {"model": "other"}).status_code == 404


@pytest.mark.parametrize(
    ("sent", "read"),
    [
        (r"done \ud83e", "done \ufffd"),
        (r"\uDD14 on", "\ufffd on"),
        (r"\ud83e\ud83e\udd14\udd14", "\ufffd\U0001f914\ufffd"),
        (r"\\ud83e\udd14", "\\ud83e\ufffd"),
        (r"\\\ud83e\\udd14", "\\\ufffd\\udd14"),
    ],
)
def test_half_a_surrogate_pair_is_replaced(server, prompts, sent, read):
    server.http.post("/v1/completions", content=f'{{"prompt": "{sent}", "max_tokens": 1}}')
    assert prompts() == [read]
