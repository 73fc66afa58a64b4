"""The real OpenAI and Anthropic clients, with their helpers, each through a two-step tool loop."""

from typing import Literal

import anthropic
import openai
import pydantic
import pytest

from tests.cluster.scripted import HELLO, WEATHER, Scripted, tagged

DRAFTS = {"speculation": {"mode": "tree", "budget": 7}}
FIRST = "<think>Look.</think>On it." + tagged('{"city": "Oslo"}')


class Weather(pydantic.BaseModel):
    city: Literal["Oslo", "Rome"]


@pytest.fixture(scope="module")
def server(serve):
    with Scripted(serve, "qwen3") as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="x", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(
        base_url=server.url, api_key="x", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client


LOOPED = '[weather]|user:Hi|assistant:Look.On it.(weather {"city": "Oslo"})|tool:Cold|assistant:'


def test_chat_completions(server, client, prompts):
    options = {"model": "m", "tools": [openai.pydantic_function_tool(Weather, name="weather")]}
    with (
        server.saying(FIRST),
        client.chat.completions.stream(messages=HELLO, **options, extra_body=DRAFTS) as stream,
    ):
        kinds = {event.type for event in stream}
        message = stream.get_final_completion().choices[0].message
    assert {"content.done", "tool_calls.function.arguments.done"} <= kinds
    assert message.tool_calls[0].function.parsed_arguments == Weather(city="Oslo")
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Cold"}
    with server.saying('{"city": "Rome"}'):
        reply = client.chat.completions.parse(
            messages=[*HELLO, message, result],
            response_format=Weather,
            **options,
            extra_body=DRAFTS,
        )
    assert reply.choices[0].message.parsed == Weather(city="Rome")
    assert prompts()[-1] == LOOPED


def test_responses(server, client, prompts):
    options = {
        "model": "m",
        "tools": [{"type": "function", **WEATHER}],
        "store": False,
        "extra_body": DRAFTS,
    }
    with server.saying(FIRST):
        whole = client.responses.create(input="Hi", **options)
        with client.responses.stream(input="Hi", **options) as stream:
            events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(e.delta for e in events if e.type == "response.output_text.delta") == "On it."
    for response in (whole, streamed):
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == ("Look.", "On it.")
        assert (call.name, call.arguments) == ("weather", '{"city": "Oslo"}')
        assert 0 < response.usage.output_tokens_details.reasoning_tokens < 10
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Cold"}
    with server.saying('{"city": "Rome"}'):
        reply = client.responses.parse(
            input=[*HELLO, *streamed.output, result], text_format=Weather, **options
        )
        assert (reply.output_parsed, prompts()[-1]) == (Weather(city="Rome"), LOOPED)
        cut = client.responses.create(input="Hi", instructions="Be", max_output_tokens=2, **options)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        client.responses.create(input="Hi", previous_response_id=cut.id, **options)


def test_messages(server, claude, prompts):
    asked = {"model": "m", "tools": [{"name": "weather", "input_schema": WEATHER["parameters"]}]}
    asked["thinking"] = {"type": "enabled", "budget_tokens": 100}
    options = asked | {"max_tokens": 200, "extra_body": DRAFTS}
    with server.saying(FIRST):
        whole = claude.messages.create(messages=HELLO, **options)
        with claude.messages.stream(messages=HELLO, **options) as stream:
            assert "".join(stream.text_stream) == "On it."
            streamed = stream.get_final_message()
    counted = claude.messages.count_tokens(messages=HELLO, **asked).input_tokens
    for message in (whole, streamed):
        thought, text, use = message.content
        assert (thought.thinking, text.text, use.input) == ("Look.", "On it.", {"city": "Oslo"})
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == counted
        assert (message.stop_reason, message.usage.output_tokens) == (
            "tool_use",
            whole.usage.output_tokens,
        )
    result = {
        "type": "tool_result",
        "tool_use_id": use.id,
        "content": [{"type": "text", "text": "Cold"}],
    }
    turns = [
        *HELLO,
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": [result]},
    ]
    with server.saying('{"city": "Rome"}'):
        reply = claude.messages.parse(messages=turns, output_format=Weather, **options)
    assert (reply.parsed_output, reply.stop_reason, prompts()[-1]) == (
        Weather(city="Rome"),
        "end_turn",
        LOOPED,
    )


def test_omitted_thinking_is_back_in_the_next_prompt(server, claude, prompts):
    options = {
        "model": "m",
        "max_tokens": 200,
        "thinking": {"type": "adaptive", "display": "omitted"},
    }
    with server.saying("<think>Look.</think>Yes."):
        whole = claude.messages.create(messages=HELLO, **options)
        with claude.messages.stream(messages=HELLO, **options) as stream:
            streamed = stream.get_final_message()
        for reply in (whole, streamed):
            assert reply.content[0].thinking == ""
            turns = [*HELLO, {"role": "assistant", "content": reply.content}, *HELLO]
            claude.messages.create(messages=turns, **options)
    assert prompts()[2:] == ["|user:Hi|assistant:Look.Yes.|user:Hi|assistant:"] * 2


def test_messages_with_a_begun_reply_a_stop_and_an_image(server, claude, prompts):
    options = {"model": "m", "max_tokens": 20, "system": "Be", "stop_sequences": ["!"]}
    with server.saying("lo! More"):
        reply = claude.messages.create(
            messages=[*HELLO, {"role": "assistant", "content": "Hel"}], **options
        )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (
        "lo",
        "stop_sequence",
        "!",
    )
    assert prompts() == ["|system:Be|user:Hi|assistant:Hel"]
    with pytest.raises(anthropic.BadRequestError, match="only text") as refusal:
        claude.messages.create(
            messages=[{"role": "user", "content": [{"type": "image"}]}], **options
        )
    assert refusal.value.body["type"] == "error"
