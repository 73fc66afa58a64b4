"""Tools, reasoning and grammars through the whole server, with long blocks accepted."""

import json
import re

import jsonschema
import pytest

from tests.cluster.scripted import HELLO, MODELS, TOOLS, WEATHER, Scripted, tagged

MODES = [("off", None), ("chain", 16), ("tree", 16)]
OSLO, SEVEN = '{"city": "Oslo"}', '{"city": "7", "hot": true}'
CALLS = [("weather", OSLO), ("weather", SEVEN)]
STRICT = [{"type": "function", "function": WEATHER | {"strict": True}}]
OK = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FORMAT = {
    "type": "json_schema",
    "json_schema": {"name": "a", "schema": OK | {"additionalProperties": False}},
}


@pytest.fixture(scope="module", params=MODELS)
def server(serve, request):
    with Scripted(serve, "qwen3", request.param) as server:
        yield server


def in_every_mode(server, **fields):
    plain, *drafted = (server.chat(*mode, **fields) for mode in MODES)
    assert drafted == [plain, plain]
    return plain


@pytest.mark.slow
def test_one_block_closes_a_call_and_opens_the_next(server):
    with server.saying(f"<think>Use f.</think>{tagged(OSLO)}\n{tagged(SEVEN)}"):
        for budget in range(16):
            mode = ("off", "chain", "tree")[budget and 1 + budget % 2]
            assert server.chat(mode, budget, tools=TOOLS) == ("Use f.", "", CALLS, "tool_calls")
        for fields in ({"tools": STRICT}, {"tools": TOOLS, "tool_choice": "required"}):
            assert in_every_mode(server, **fields) == ("Use f.", "", CALLS, "tool_calls")
        assert in_every_mode(server, tools=TOOLS, parallel_tool_calls=False)[2] == CALLS[:1]
        assert in_every_mode(server, tools=TOOLS, tool_choice="none")[2:] == ([], "stop")


def test_a_grammar_starts_just_after_the_reasoning(server):
    with server.saying('<think>ok</think>{"ok":true}'):
        assert in_every_mode(server, response_format=FORMAT) == ("ok", '{"ok":true}', [], "stop")
    with server.saying("<think>ok</think>I will not."):
        reasoning, content, _, reason = in_every_mode(server, response_format=FORMAT)
    assert (reasoning, list(json.loads(content)), reason) == ("ok", ["ok"], "stop")


@pytest.mark.parametrize("template", ["qwen3", "llama", "plain"])
def test_a_model_that_would_rather_talk_can_be_made_to_call(serve, template):
    named = {"type": "function", "function": {"name": "weather"}}
    with Scripted(serve, template) as server, server.saying("No."):
        for fields in (
            {"tool_choice": named},
            {"tool_choice": "required", "parallel_tool_calls": False},
        ):
            _, content, [(name, arguments)], reason = in_every_mode(server, tools=TOOLS, **fields)
            jsonschema.validate(json.loads(arguments), WEATHER["parameters"])
            assert (content, name, reason) == ("", "weather", "tool_calls")
        assert in_every_mode(server, tools=STRICT) == ("", "No.", [], "stop")


def test_a_loose_tool_s_schema_is_never_refused(server):
    odd = {"name": "weather", "parameters": {"properties": {"city": {"pattern": "^(?!x)"}}}}
    with server.saying(tagged(OSLO)):
        assert server.chat(tools=[{"function": odd}], tool_choice="required")[2] == CALLS[:1]


def test_reasoning_that_a_message_has_begun(server):
    messages = [*HELLO, {"role": "assistant", "content": "<think>Let me"}]
    with server.saying(" see</think>Yes"):
        assert server.chat(messages=messages, continue_final_message=True)[:2] == (" see", "Yes")


def test_a_strict_tool_gets_only_what_its_schema_allows(server):
    with server.saying("So:" + tagged('{"town": 1}')):
        _, content, calls, _ = in_every_mode(server, tools=STRICT, parallel_tool_calls=False)
    assert content == "So:"
    jsonschema.validate(json.loads(calls[0][1]), WEATHER["parameters"])


def test_reasoning_that_the_prompt_opens_and_its_budget(serve):
    with Scripted(serve, "qwen3.5") as server, server.saying("a b c d e f</think>Hi"):
        assert in_every_mode(server) == ("a b c d e f", "Hi", [], "stop")
        for off in (
            {"chat_template_kwargs": {"enable_thinking": False}},
            {"reasoning_effort": "none"},
        ):
            assert server.chat(**off)[:2] == ("", "a b c d e f</think>Hi")
        first = server.frontend.tokenizer.decode(server.frontend.tokenizer.encode("a b c d")[:3])
        assert in_every_mode(server, thinking_token_budget=3)[0] == first


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("qwen3", '[weather]|system:A\n\nB|assistant:R(weather {"city": "Oslo"})|tool:Cold|'),
        ("plain", f"|assistant:R{tagged(OSLO)}|user:<tool_response>\nCold\n</tool_response>|"),
    ],
)
def test_a_past_call_reaches_the_template(serve, template, expected):
    call = {"id": "c", "type": "function", "function": {"name": "weather", "arguments": OSLO}}
    messages = [
        {"role": "system", "content": "A"},
        {"role": "developer", "content": [{"type": "text", "text": "B"}]},
        {"role": "assistant", "content": None, "reasoning": "R", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "c", "content": "Cold"},
    ]
    with Scripted(serve, template) as server:
        body = {"messages": messages, "tools": TOOLS}
        tokens = server.http.post("/tokenize", json=body).json()["tokens"]
        prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert expected in prompt
    assert "weather" in prompt.partition("|assistant")[0]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


CHAIN = {"$ref": "#/$defs/0", "$defs": {str(n): {"$ref": f"#/$defs/{n + 1}"} for n in range(7000)}}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"guided_json": nested(70)}, "deeper than the limit of 64"),
        ({"guided_json": {"description": "x" * 2**18}}, "over the limit of 262144"),
        ({"guided_json": {"type": "nothing"}}, "grammar or schema is refused"),
        ({"guided_json": CHAIN}, "too long a chain|is refused"),
        ({"guided_regex": "("}, "grammar or schema is refused"),
        ({"guided_grammar": "root ::= ("}, "refused"),
        ({"guided_grammar": "start: a\na[max_tokens=3]: /a+/"}, "refused"),
        ({"guided_regex": "a", "response_format": FORMAT}, "not both"),
        ({"guided_regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"structured_outputs": {}}, "exactly one"),
        ({"response_format": {"type": "json_schema"}}, "needs a schema"),
        ({"tool_choice": "required"}, "not among the tools"),
        ({"tools": TOOLS * 2}, "two tools are named weather"),
        ({"tools": TOOLS * 513}, "at most 512"),
        ({"messages": HELLO * 8193}, "at most 8192"),
        ({"chat_template_kwargs": {"chat_template": "x"}}, "may not set chat_template"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "disagree"),
        ({"prediction": {"content": "q" * 600}}, "prediction has 600 tokens"),
        ({"top_logprobs": 1}, "needs logprobs"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("server", ["tokens"], indirect=True)
def test_refusals(server, fields, cause):
    response = server.http.post(
        "/v1/chat/completions", json={"messages": HELLO, "stream": True} | fields
    )
    assert response.status_code == 400
    assert re.search(cause, response.json()["error"]["message"])
