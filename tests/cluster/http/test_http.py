"""The API, on a tiny model."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from paceline.http.reading import MAX_BODY_BYTES
from tests.cluster.fan_out import FAN_OUTS, check_fan_outs
from tests.cluster.harness import Server, events, eventually
from tests.cluster.on_ray import RayServer
from tests.support import DSPARK, GREEDY, PROMPT, TINY, ReplayLink

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(
    scope="module",
    params=[Server, pytest.param(RayServer, marks=pytest.mark.ray)],
    ids=["in-process", "ray"],
)
def server(request):
    """This one cluster is in the default run."""
    with request.param(model=TINY, drafter=DSPARK, dtype="float32", max_model_len=64) as server:
        yield server


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def test_the_openai_client(client):
    (model,) = client.models.list()
    options = {"model": model.id, "messages": HELLO, "seed": 1, "max_completion_tokens": 12}
    whole = client.chat.completions.create(**options)
    with client.chat.completions.stream(**options | {"max_completion_tokens": 12}) as stream:
        list(stream)
        streamed = stream.current_completion_snapshot
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].message.role == "assistant"
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens) == (24, 12)
    again = [*HELLO, whole.choices[0].message.model_dump() | {"content": "Hi"}, *HELLO]
    assert (
        client.chat.completions.create(
            model=model.id, messages=again, max_tokens=1
        ).usage.prompt_tokens
        == 52
    )
    with pytest.raises(openai.NotFoundError, match="not 'gpt-4'"):
        client.chat.completions.create(**options | {"model": "gpt-4"})


def test_each_request_has_its_own_mode(server):
    modes = ["off", "chain", "tree"]
    with ThreadPoolExecutor() as pool:
        results = list(
            pool.map(lambda mode: server.complete(PROMPT, mode, 7, max_tokens=40), modes)
        )
    for mode, (choice, summary) in zip(modes, results, strict=True):
        assert choice["token_ids"] == GREEDY[:40]
        assert summary["rounds_by_mode"] == dict.fromkeys(modes, 0) | {mode: summary["rounds"]}
    assert results[1][1]["trace"][0] == {
        "start": 13,
        "anchor": 112,
        "tokens": [79, 83, 133, 177, 130, 236, 85],
        "parents": [-1, 0, 1, 2, 3, 4, 5, 6],
        "accepted": 2,
    }


@pytest.mark.parametrize("name", FAN_OUTS)
@pytest.mark.parametrize("repeats", [6, pytest.param(100, marks=pytest.mark.long)])
def test_every_completion_of_a_request_is_answered_as_if_alone(server, name, repeats):
    check_fan_outs(server, FAN_OUTS[name], repeats)
    assert server.total("failovers_total") == 0


def test_the_most_completions_that_a_request_may_have(server):
    body = {"prompt": ["a", "b"], "n": 128, "max_tokens": 2}
    choices = server.http.post("/v1/completions", json=body).json()["choices"]
    assert [choice["index"] for choice in choices] == list(range(256))


def test_hanging_up_frees_every_completion(server):
    def held():
        pools = server.http.get("/v1/cluster").json()
        return sum(each["requests"] for replicas in pools.values() for each in replicas)

    body = {"prompt": list("abcd"), "n": 8, "max_tokens": 60, "ignore_eos": True, "stream": True}
    for _ in range(6):
        with server.http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200
    eventually(lambda: held() == 0)
    assert server.total("request_success_total", finished_reason="abort") > 0
    assert server.total("failovers_total") == 0


def test_a_budget_of_zero_or_none(server):
    assert server.complete(PROMPT, "tree", 0)[1]["drafted"] == 0
    body = {"prompt": PROMPT, "temperature": 0, "speculation": {"mode": "chain"}}
    assert server.http.post("/v1/completions", json=body).json()["speculation"]["drafted"] > 0


@pytest.mark.parametrize("mode", ["chain", "tree"])
def test_the_context_limit_is_exact_inside_a_block(server, mode):
    body = {"messages": HELLO, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    plain = server.http.post("/v1/chat/completions", json=body).json()["choices"]
    with server.drafting_with(ReplayLink(server.chat_prompt(HELLO) + plain[0]["token_ids"] * 2)):
        body["speculation"] = {"mode": mode, "budget": 30}
        reply = server.http.post("/v1/chat/completions", json=body).json()
    assert reply["choices"] == plain
    assert (reply["usage"]["total_tokens"], reply["speculation"]["rounds"]) == (64, 2)
    assert plain[0]["finish_reason"] == "length"


def test_end_token_bias_and_ignore_eos(server):
    ended, _ = server.complete(PROMPT, logit_bias={"258": 100}, max_tokens=5)
    assert (ended["token_ids"], ended["text"], ended["finish_reason"]) == ([258], "", "stop")
    ignored, _ = server.complete(PROMPT, logit_bias={"258": 100}, max_tokens=5, ignore_eos=True)
    assert (ignored["token_ids"], ignored["finish_reason"]) == ([258] * 5, "length")


def test_text_is_the_decoding_of_the_tokens_wherever_it_ends(server):
    for count in range(1, 30):
        choice, _ = server.complete(PROMPT, "chain", 7, max_tokens=count)
        assert choice["text"] == server.frontend.tokenizer.decode(GREEDY[:count])


def test_requests_without_a_seed_differ(server):
    body = {"prompt": PROMPT, "max_tokens": 30, "temperature": 2, "ignore_eos": True}
    first, second = (server.http.post("/v1/completions", json=body).json() for _ in "ab")
    assert first["choices"] != second["choices"]


def test_fields_that_ask_for_nothing_are_accepted(server):
    habits = {
        "n": 1,
        "frequency_penalty": 0.0,
        "logprobs": False,
        "user": "u",
        "stop": None,
        "tools": None,
        "suffix": None,
    }
    messages = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    body = b"\xef\xbb\xbf" + json.dumps({"messages": messages, "max_tokens": 1} | habits).encode()
    assert (
        server.http.post("/v1/chat/completions", content=body).json()["usage"]["prompt_tokens"]
        == 24
    )


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": [1] * 64}, "prompt is too long: 64 tokens > 63 maximum"),
        ({"prompt": "x" * 100_000}, "100000 characters"),
        ({"max_tokens": 99, "min_tokens": 52}, "above max_tokens of 51"),
        ({"prompt": ""}, "empty"),
        ({"prompt": []}, "empty"),
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": [272]}, "token id 272"),
        ({"prompt": [-1]}, "token id -1"),
        ({"prompt": ["a", 1]}, "must be a string or a list of token ids"),
        ({"prompt": ["a"] * 3, "n": 100}, "over the limit of 256"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"max_tokens": True}, "max_tokens"),
        ({"temperature": -0.1}, "temperature"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"top_k": -2}, "top_k"),
        ({"seed": 2**64}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"logit_bias": {"272": 1}}, "logit_bias: token id 272"),
        ({"logit_bias": {"a": 1}}, "logit_bias"),
        ({"logit_bias": {"1": 101}}, "logit_bias"),
        ({"speculation": {"mode": "fast"}}, "speculation.mode"),
        ({"speculation": {"budget": 256}}, "speculation.budget"),
        ({"speculation": {"depth": 2}}, "speculation.depth"),
        ({"n": 129}, "n: Input should be less than or equal to 128"),
        ({"logprobs": 21}, "logprobs"),
        ({"presence_penalty": 2.5}, "presence_penalty"),
        ({"min_tokens": 17}, "above max_tokens of 16"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop_token_ids": [272]}, "stop_token_ids: token id 272"),
        ({"store": True}, "store"),
        ({"suffix": "x"}, "suffix"),
        ({"temprature": 0}, "temprature: this option is unknown"),
    ],
)
def test_refusals_come_before_any_stream(server, fields, cause, stream):
    response = server.http.post(
        "/v1/completions", json={"prompt": PROMPT, "stream": stream} | fields
    )
    assert response.status_code == 400
    assert set(response.json()["error"]) == {"message", "type", "param", "code"}
    assert cause in response.json()["error"]["message"]


@pytest.mark.parametrize(
    ("content", "status", "cause"),
    [
        (b'{"messages": ', 400, "not valid JSON"),
        (b"\xff\xfe{\0}\0", 400, "not valid JSON"),
        (b"[" * 100_000, 400, "not valid JSON"),
        (b'{"temperature": NaN}', 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"messages": []}', 400, "messages"),
        (b'{"messages": [{"role": "robot", "content": "1"}]}', 400, "messages.0.role"),
        (b'{"messages": [{"role": "user", "contnet": "1"}]}', 400, "needs content"),
        (
            b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
            400,
            "only text, not parts of type 'image_url'",
        ),
        (b" " * (MAX_BODY_BYTES + 1), 413, "over the limit"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_malformed_bodies(server, content, status, cause):
    response = server.http.post("/v1/chat/completions", content=content)
    assert response.status_code == status
    assert cause in response.json()["error"]["message"]


def test_unknown_routes_have_the_error_shape(server):
    assert server.http.get("/v1/nothing").json()["error"]["message"] == "Not Found"
    assert server.http.get("/v1/completions").status_code == 405


def test_a_named_mode_needs_a_drafter_and_a_key_is_required(serve):
    with serve(api_key="sesame", model=TINY, drafter="none") as server:
        assert server.http.get("/health").status_code == 200
        for header in ("Bearer open", "sesame"):
            assert (
                server.http.get("/v1/models", headers={"Authorization": header}).status_code == 401
            )
        server.http.headers["Authorization"] = "Bearer sesame"
        assert server.complete(PROMPT)[1]["drafted"] == 0
        response = server.http.post(
            "/v1/completions", json={"prompt": "a", "speculation": {"mode": "tree"}}
        )
        assert "needs a drafter" in response.json()["error"]["message"]


def test_a_full_queue_and_then_a_failed_engine():
    with Server(model=TINY, drafter="none", max_num_seqs=1, max_queued_requests=0) as server:
        release, step = threading.Event(), server.engine.step

        def first_step_only(on_finish):
            if server.engine.scheduler.running:
                release.wait(60)
                raise RuntimeError("out of order")
            return step(on_finish)

        server.engine.step = first_step_only
        body = {"prompt": PROMPT, "stream": True, "temperature": 0}
        with server.http.stream("POST", "/v1/completions", json=body) as held:
            refused = server.http.post("/v1/completions", json=body)
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            release.set()
            held.read()
        assert "out of order" in events(held)[-1]["error"]["message"]
        assert server.http.post("/v1/completions", json=body).status_code == 503
        assert server.http.get("/health").status_code == 503
        eventually(lambda: server.service.requests == 0)
