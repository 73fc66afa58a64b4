"""The Responses API's kinds of tool, and what it stores."""

import json

import openai
import pytest
from starlette.datastructures import Headers

from paceline.errors import TooLarge
from paceline.http.dialects.response_items import History, Item
from paceline.http.dialects.response_tools import freeform_input
from paceline.http.skipping import HEADER
from paceline.http.store import Store, UserStore
from tests.cluster.scripted import HELLO, Scripted

STORE_BYTES = 20_000
PATCH = {"type": "custom", "name": "patch"}
FIND = {"type": "function", "name": "find"}
TOOLS = [
    PATCH,
    FIND,
    {"type": "namespace", "name": "mcp__docs__", "description": "Docs.", "tools": [FIND]},
    {"type": "namespace", "name": "team", "description": "", "tools": [PATCH | {"name": "tell"}]},
]
LISTED = "[patch][find][mcp__docs__find][team__tell]"


@pytest.fixture(scope="module")
def server(serve):
    with Scripted(serve, "qwen3", response_store_bytes=STORE_BYTES) as server:
        yield server


@pytest.fixture
def responses(server):
    with openai.OpenAI(
        base_url=f"{server.url}/v1", api_key="x", max_retries=0, _strict_response_validation=True
    ) as client:
        yield client.responses


def calling(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("written", "name", "namespace", "kind"),
    [
        ("find", "find", None, "function_call"),
        ("mcp__docs__find", "find", "mcp__docs__", "function_call"),
        ("patch", "patch", None, "custom_tool_call"),
        ("team__tell", "tell", "team", "custom_tool_call"),
        ("tell", "tell", "team", "custom_tool_call"),
    ],
)
def test_a_call_comes_back_as_its_tool_was_declared(
    server, responses, prompts, written, name, namespace, kind
):
    text, options = '+ "a"\n', {"model": "m", "tools": TOOLS}
    with server.saying(calling(written, input=text) * 2):
        whole = responses.create(input="Hi", **options)
        with responses.stream(input="Hi", **options) as stream:
            events, streamed = list(stream), stream.get_final_response()
    arguments = json.dumps({"input": text})
    key, value = ("input", text) if kind == "custom_tool_call" else ("arguments", arguments)
    for call in (*whole.output, *streamed.output):
        assert (call.type, call.name, call.namespace) == (kind, name, namespace)
        assert getattr(call, key) == value
    assert "".join(e.delta for e in events if e.type.endswith(f"{key}.delta")) == value * 2
    assert [getattr(e, key) for e in events if e.type.endswith(f"{key}.done")] == [value] * 2
    result = {"type": f"{kind}_output", "call_id": call.call_id, "output": "Done"}
    responses.create(input=[*HELLO, whole.output[1], result], max_output_tokens=1, **options)
    flat = written.replace("tell", "team__tell") if written == "tell" else written
    assert prompts()[-1] == f"{LISTED}|user:Hi|assistant:({flat} {arguments})|tool:Done|assistant:"


def test_a_custom_tool_s_text_only_grows_as_its_arguments_arrive():
    text = 'a\\"\n\u00e9\U0001f914 z'
    arguments = json.dumps({"input": text})
    known = [freeform_input(arguments[:end]) for end in range(len(arguments) + 1)]
    assert list(dict.fromkeys(known)) == [text[:end] for end in range(len(text) + 1)]
    assert known == sorted(known, key=len)


def test_tools_may_be_chosen_narrowed_or_added_by_an_item(server, responses, prompts):
    with server.saying(calling("team__tell", input="a")):
        choice = {"type": "custom", "name": "tell"}
        reply = responses.create(model="m", input="Hi", tools=TOOLS, tool_choice=choice)
    assert (reply.output[0].name, reply.output[0].input) == ("tell", "a")
    options = {"model": "m", "max_output_tokens": 1}
    choice = {"type": "allowed_tools", "mode": "auto", "tools": [FIND]}
    responses.create(input="Hi", tools=TOOLS, tool_choice=choice, **options)
    added = {"type": "additional_tools", "role": "developer", "tools": TOOLS}
    responses.create(input=[added, *HELLO, added], tools=[FIND], **options)
    assert [each.partition("|user")[0] for each in prompts()[1:]] == ["[find]", LISTED]


FIRST = "<think>Look.</think>On it." + calling("find")
LOOPED = "[find]|user:Hi|assistant:Look.On it.(find {})|tool:Done|assistant:"


@pytest.mark.parametrize("stream", [False, True])
def test_a_conversation_goes_on_by_id_or_by_references(server, responses, prompts, stream):
    options = {"model": "m", "tools": [FIND]}
    with server.saying(FIRST):
        first = responses.create(input="Hi", instructions="Once", stream=stream, **options)
        first = list(first)[-1].response if stream else first
    assert responses.retrieve(first.id) == first
    result = {"type": "function_call_output", "call_id": first.output[2].call_id, "output": "Done"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    with server.saying("Found."):
        responses.create(input=[*HELLO, *references, result], **options)
        second = responses.create(input=[result], previous_response_id=first.id, **options)
        responses.delete(first.id)
        responses.create(input="Thanks", previous_response_id=second.id, **options)
    assert second.previous_response_id == first.id
    assert prompts()[1:] == [LOOPED, LOOPED, f"{LOOPED}Found.|user:Thanks|assistant:"]


def ask(server, key="x", **fields):
    body = {"input": "Hi", "max_output_tokens": 2} | fields
    with server.saying("Yes"):
        return server.http.post("/v1/responses", json=body, headers={"x-api-key": key})


def statuses(server, response, key="x", **salt):
    """Of fetching it, of going on from it, and of referring to its item."""
    reference = {"type": "item_reference", "id": response["output"][0]["id"]}
    answers = [
        server.http.get(f"/v1/responses/{response['id']}", params=salt, headers={"x-api-key": key}),
        ask(server, key, previous_response_id=response["id"], store=False, **salt),
        ask(server, key, input=[*HELLO, reference, *HELLO], store=False, **salt),
    ]
    assert all(each.is_success or "is not stored" in each.text for each in answers)
    return [each.status_code for each in answers]


THERE, GONE = [200, 200, 200], [404, 400, 400]


def test_an_entry_is_only_for_its_key_and_its_salt(server):
    made = ask(server, cache_salt="s").json()
    assert statuses(server, made, cache_salt="t") == statuses(server, made) == GONE
    assert statuses(server, made, "y", cache_salt="s") == GONE
    path = f"/v1/responses/{made['id']}?cache_salt=s"
    assert server.http.delete(path, headers={"x-api-key": "y"}).status_code == 404
    assert statuses(server, made, cache_salt="s") == THERE
    assert server.http.delete(path, headers={"Authorization": "Bearer x"}).json()["deleted"]
    assert statuses(server, made, cache_salt="s") == GONE


def test_store_false_keeps_nothing(server):
    made = ask(server, store=False).json()
    assert statuses(server, made) == GONE
    error = ask(server, previous_response_id=made["id"]).json()["error"]
    assert error["code"] == "previous_response_not_found"


def test_what_was_used_least_recently_makes_room(server):
    unused, used = ask(server).json(), ask(server).json()
    for _ in range(6):
        ask(server, metadata={"weight": "x" * (STORE_BYTES // 5)})
        assert statuses(server, used) == THERE
    assert statuses(server, unused) == GONE


def test_a_server_without_a_store_says_so(serve):
    with Scripted(serve, "qwen3", response_store_bytes=0) as server:
        response = ask(server, store=True)
        assert (response.json()["store"], response.headers[HEADER]) == (False, "store")
        assert statuses(server, response.json()) == GONE


def test_references_cannot_multiply_a_request_without_limit():
    history, name = History(UserStore(Store(2**22), Headers(), "")), f"item_{'a' * 20}_0_0"
    item = {"id": name, "role": "assistant", "content": "x" * 2**20}
    history.save([], {"id": "resp", "output": [item]})
    with pytest.raises(TooLarge):
        history.resolve(None, [Item.read({"id": name})] * 8000, set())


def test_the_store_never_passes_its_capacity():
    store = Store(5000)
    for number in range(200):
        store.put(b"%d" % (number % 7), b"x" * (number * 37 % 6000))
        held = [value for key in range(7) if (value := store.get(b"%d" % key)) is not None]
        assert sum(map(len, held)) <= store.size <= 5000
    for key in range(7):
        store.delete(b"%d" % key)
    assert store.size == 0
