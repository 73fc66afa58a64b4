"""What agents send, and what they need to hear."""

import logging
import re

import pytest

from paceline.http import skipping
from paceline.http.skipping import HEADER, SkipReporter
from tests.cluster.scripted import HELLO, Scripted

CONTEXT = 512


@pytest.fixture(scope="module")
def server(serve):
    with Scripted(
        serve, "qwen3", max_model_len=CONTEXT, served_model_name=["m", "alias"]
    ) as server:
        yield server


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


def test_a_past_call_that_was_cut_short_does_not_spoil_the_conversation(server):
    function = {"name": "weather", "arguments": '{"city": "Os'}
    messages = [
        {"role": "assistant", "tool_calls": [{"id": "c", "function": function}]},
        {"role": "tool", "tool_call_id": "c", "content": "Cold"},
    ]
    items = [
        {"type": "function_call", "call_id": "c", **function},
        {"type": "function_call_output", "call_id": "c", "output": "Cold"},
    ]
    for route, body in (
        ("chat/completions", {"messages": HELLO + messages, "max_tokens": 1}),
        ("responses", asking("responses", HELLO + items)),
    ):
        assert server.http.post(f"/v1/{route}", json=body).status_code == 200


def test_a_last_turn_that_calls_is_kept_whole_and_not_continued(server, prompts):
    use = {"type": "tool_use", "id": "c", "name": "sh", "input": {"cmd": "ls"}}
    body = {"messages": [*HELLO, turn(HI, use, role="assistant")], "max_tokens": 1}
    assert server.http.post("/v1/messages", json=body).status_code == 200
    assert '"ls"' in prompts()[0]


@pytest.mark.parametrize("display", ["updates", "titles"])
def test_each_way_to_display_thinking_is_known(server, display):
    body = asking("messages", "Hi") | {"thinking": {"type": "adaptive", "display": display}}
    response = server.http.post("/v1/messages", json=body)
    assert (response.status_code, response.headers.get("X-Paceline-Skipped")) == (200, None)


def test_a_thinking_budget_that_cannot_be_reached_needs_no_token_to_end_it(serve):
    with Scripted(serve, "qwen3", "spelt", max_model_len=64) as server:
        for budget, status in ((31999, 200), (4, 400)):
            thinking = {"type": "enabled", "budget_tokens": budget}
            body = asking("messages", "Hi", 32000) | {"thinking": thinking}
            assert server.http.post("/v1/messages", json=body).status_code == status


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


def turn(*blocks, role="user"):
    return {"role": role, "content": list(blocks)}


HI = {"type": "text", "text": "Hi"}
SHELL = {"name": "sh", "input_schema": {}}
RUN = {"type": "function", "name": "sh"}
SKIPPED = [
    ("messages", {"safeguards": [1], "novel": None}, "safeguards"),
    ("messages", {"diagnostics": {"previous_message_id": "msg_1"}}, "diagnostics"),
    ("messages", {"thread": {"type": "create"}}, "thread"),
    ("messages", {"thinking": {"type": "disabled", "binding": {}}}, "thinking.binding"),
    ("messages", {"thinking": {"type": "disabled", "display": "haiku"}}, "display"),
    ("messages", {"output_config": {"task_budget": {"total": 9}}}, "output_config.task_budget"),
    ("messages", {"context_management": {"edits": [{"type": "tidy"}]}}, "edits.tidy"),
    ("messages", {"tools": [{"type": "web_search_1", "name": "w"}]}, "tools.web_search_1"),
    (
        "messages",
        {
            "tools": [SHELL | {"defer_loading": True, "examples": []}],
            "tool_choice": {"type": "none"},
        },
        "defer_loading, tools.examples",
    ),
    ("messages", {"messages": [turn({"type": "mcp_use", "input": 1}, HI)]}, "content.mcp_use"),
    ("messages", {"messages": [*HELLO, turn({"type": "add"}, role="system")]}, "content.add"),
    ("messages", {"system": [{"type": "note"}]}, "system.note"),
    (
        "responses",
        {"max_tool_calls": 1, "reasoning": {"mode": "a"}},
        "max_tool_calls, reasoning.mode",
    ),
    ("responses", {"text": {"verbosity": "low", "format": {"a": 1}}}, "format.a, verbosity"),
    ("responses", {"tools": [{"type": "web_search", "filters": 1}]}, "tools.web_search"),
    (
        "responses",
        {"tools": [{"type": "namespace", "name": "n", "tools": [{"type": "mcp"}]}]},
        "tools.mcp",
    ),
    ("responses", {"tools": [RUN | {"async": True}], "tool_choice": "none"}, "tools.async"),
    ("responses", {"include": ["file_search_call.results"]}, "include.file_search_call.results"),
    ("responses", {"reasoning": {"effort": "utmost"}}, "effort"),
    ("responses", {"stream_options": {"pace": 1}}, "stream_options.pace"),
    ("responses", {"input": [{"type": "shell_call", "input": {}}, *HELLO]}, "input.shell_call"),
    ("responses", {"input": [{"id": "msg_1"}, *HELLO]}, "input.item_reference"),
    ("responses", {"input": [turn({"type": "mood"}, HI)]}, "content.mood"),
]


@pytest.mark.parametrize(("route", "fields", "names"), SKIPPED)
def test_what_is_unknown_is_skipped_and_named(server, prompts, route, fields, names):
    plain = server.http.post(f"/v1/{route}", json=asking(route, "Hi"))
    assert HEADER not in plain.headers
    for stream in (False, True):
        body = asking(route, "Hi") | fields | {"stream": stream}
        response = server.http.post(f"/v1/{route}", json=body)
        assert (response.status_code, response.headers.get(HEADER)) == (200, names), response.text
    assert prompts() == prompts()[:1] * 3


def test_strict_requests_refuses_all_that_would_be_skipped(serve):
    with Scripted(serve, "qwen3", strict_requests=True) as server:
        for route, fields, names in [*SKIPPED, ("messages/count_tokens", {"new": 1}, "new")]:
            response = server.http.post(f"/v1/{route}", json=asking(route, "Hi") | fields)
            assert response.status_code == 400
            assert response.json()["error"]["message"].endswith(f"not supported: {names}")
        assert server.http.post("/v1/messages", json=asking("messages", "Hi")).status_code == 200


IMAGE_RESULT = {"type": "tool_result", "content": [{"type": "image"}]}


@pytest.mark.parametrize(
    ("route", "fields", "cause"),
    [
        ("chat/completions", {"novel": 1}, "novel: this option is unknown"),
        ("messages", {"thread": {"type": "continue"}}, "keeps no threads"),
        ("messages", {"context_management": {"edits": [{"type": "compact_1"}]}}, "never shortens"),
        ("messages", {"messages": [turn({"type": "document"})]}, "only text"),
        ("messages", {"messages": [turn(IMAGE_RESULT)]}, "only text"),
        ("messages", {"messages": [{"role": "user"}]}, "needs content"),
        ("messages", {"temperature": "hot"}, "temperature"),
        (
            "messages",
            {"tools": [{"type": "web", "name": "w"}], "tool_choice": {"type": "tool", "name": "w"}},
            "not among the tools",
        ),
        ("responses", {"tools": [{"type": "web"}], "tool_choice": {"type": "web"}}, "tool_choice"),
        ("responses", {"input": [turn({"type": "input_file"})]}, "only text"),
        ("responses", {"input": None}, "no message"),
        ("responses", {"background": True}, "background"),
        ("responses", {"truncation": "auto"}, "truncation"),
        ("responses", {"conversation": "conv_1"}, "conversation"),
        ("responses", {"response_format": {"type": "json_object"}}, "response_format"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "logprobs"),
    ],
)
def test_what_would_change_the_answer_is_still_refused(server, route, fields, cause):
    response = server.http.post(f"/v1/{route}", json=asking(route, "Hi") | fields)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_the_header_is_safe_and_small_whatever_is_sent(server):
    names = ["", "\r\nSet-Cookie: a=b", "\0, \x7f", *(f"{n}{'雪' * 300}" for n in range(1000))]
    body = asking("messages", "Hi") | dict.fromkeys(names, 1)
    response = server.http.post("/v1/messages", json=body)
    assert (response.status_code, "set-cookie" in response.headers) == (200, False)
    assert re.fullmatch(r"([\w%.-]{1,80}, ){24}\.\.\.", response.headers[HEADER], re.ASCII)


def test_a_name_is_logged_once_and_only_so_many_are(caplog):
    reporter = SkipReporter(strict=False)
    with caplog.at_level(logging.WARNING):
        for number in range(1000):
            assert reporter.headers({"a", f"n{number}"}) == {HEADER: f"a, n{number}"}
    logged = [record.args[0] for record in caplog.records]
    assert len(logged) == len(set(logged)) == skipping.MAX_LOGGED


def test_the_older_name_of_an_output_format_is_honoured(server):
    wanted = {"type": "json_schema", "schema": {"const": 7}}
    body = asking("messages", "Hi", 9) | {"output_format": wanted}
    assert server.http.post("/v1/messages", json=body).json()["content"][0]["text"] == "7"


@pytest.mark.parametrize("form", ["blocks", "joined", "by a gateway"])
def test_a_changing_stamp_leaves_the_prefix_cached(server, prompts, form):
    def send(stamp):
        texts = [f"x-anthropic-billing-header: cc_version=2.1.7.a; cch={stamp};", form * 20]
        body = {"messages": HELLO, "max_tokens": 1, "system": "\n".join(texts)}
        if form == "blocks":
            body["system"] = [{"type": "text", "text": text} for text in texts]
        if form == "by a gateway":
            body["messages"] = [{"role": "system", "content": body.pop("system")}, *HELLO]
            usage = server.http.post("/v1/chat/completions", json=body).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]
        return server.http.post("/v1/messages", json=body).json()["usage"][
            "cache_read_input_tokens"
        ]

    assert send("11aa1") < 16 < len(form * 20) <= send("b22b2")
    assert all(each.startswith(f"|system:{form * 20}|user:Hi") for each in prompts())
