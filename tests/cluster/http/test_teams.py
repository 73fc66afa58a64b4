"""Named keys on two ingresses that share a target."""

import asyncio
import contextlib

import pytest
import yaml

from paceline.errors import Overloaded
from tests.cluster.harness import Server, eventually
from tests.support import PROMPT, TINY

BODY = {"prompt": 3 * PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True}
ROUTES = {
    "completions": {"prompt": "Hi", "max_tokens": 2},
    "chat/completions": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    "messages": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2},
    "responses": {"input": "Hi", "max_output_tokens": 16},
}
TEAMS = {
    "one": {"max_concurrent": 1},
    "metered": {"tokens_per_minute": 10},
    "hasty": {"tokens_per_minute": 10},
    "counted": {"max_concurrent": 9, "tokens_per_minute": 10**6},
    "batch": {"priority": 5},
    "a": {},
    "b": {},
    "open": {"shared_cache": True},
    "also-open": {"shared_cache": True},
}
TEMPLATE = "{% for message in messages %}{{ message.content }}{% endfor %}"


def write(path, teams):
    entries = [{"name": name, "key": f"sk-{name}"} | fields for name, fields in teams.items()]
    path.write_text(yaml.safe_dump(entries))
    return str(path)


class TwoIngresses(Server):
    def application(self):
        apps = [Server.application(self) for _ in range(2)]

        async def choose(scope, receive, send):
            second = (b"ingress", b"1") in scope.get("headers", ())
            await apps[second](scope, receive, send)

        return choose

    def post(self, team, ingress=0, route="completions", body=BODY, headers=(), **fields):
        headers = as_team(team, ingress) | dict(headers)
        return self.http.post(f"/v1/{route}", json=body | fields, headers=headers)


def as_team(name, ingress=0):
    return {"Authorization": f"Bearer sk-{name}", "ingress": str(ingress)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("teams") / "keys.yaml"


@pytest.fixture(scope="module")
def server(path):
    settings = {"drafter": "lookup+replies", "chat_template": TEMPLATE}
    with TwoIngresses("sk-mine", model=TINY, api_keys=write(path, TEAMS), **settings) as server:
        yield server


@contextlib.contextmanager
def instead(server, generate):
    """`generate` is given the target's own, and a request's arguments."""
    usual = server.frontend._target
    server.frontend._target = lambda *arguments: generate(usual, *arguments)
    try:
        yield
    finally:
        server.frontend._target = usual


async def stalling(usual, request, speculation):
    async with contextlib.aclosing(usual(request, speculation)) as commits:
        async for each in commits:
            yield each
            await asyncio.sleep(60 * (request.max_tokens == 99))


def cached(response):
    return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_key_at_its_limit_is_refused_on_both_ingresses_until_its_client_hangs_up(server):
    held = {"json": BODY | {"stream": True, "max_tokens": 99}, "headers": as_team("one")}
    with instead(server, stalling), server.http.stream("POST", "/v1/completions", **held):
        assert server.total("key_requests_running", key="one") == 1
        for ingress, route in enumerate(("completions", "messages")):
            refused = server.post("one", ingress, route, ROUTES[route])
            assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
            assert refused.json()["error"]["type"] == "rate_limit_error"
            assert "max_concurrent" in refused.json()["error"]["message"]
            assert server.post("a", ingress).status_code == 200
    eventually(lambda: server.post("one", 1).status_code == 200)
    assert [server.post("one", n % 2, prompt="").status_code for n in range(2)] == [400, 400]
    assert [server.post("one", n % 2).status_code for n in range(6)] == 6 * [200]


def test_tokens_spent_on_one_ingress_are_gone_on_the_other(server):
    spent = server.post("metered").json()["usage"]["total_tokens"]
    for route, body in ROUTES.items():
        refused = server.post("metered", 1, route, body)
        assert refused.status_code == 429
    assert refused.json()["error"]["code"] == "rate_limit_exceeded"
    assert int(refused.headers["Retry-After"]) == pytest.approx(6 * (spent - 10), abs=10)
    assert server.total("key_requests_refused_total", key="metered", limit="tokens_per_minute") == 4
    assert server.post("a", 1).status_code == 200


def test_a_full_queue_costs_a_key_nothing(server):
    async def full(*_):
        raise Overloaded("full")
        yield

    with instead(server, full):
        assert server.post("hasty").json()["error"]["code"] == "queue_full"
    assert server.post("hasty").status_code == 200


def test_usage_in_the_metrics_is_that_in_the_replies(server):
    usages = [server.post("counted", each, n=2).json()["usage"] for each in range(2)]
    eventually(lambda: server.total("key_requests_total", key="counted") == 2)
    for metric, field in (("prompt", "prompt_tokens"), ("generation", "completion_tokens")):
        total = server.total(f"key_{metric}_tokens_total", key="counted")
        assert total == sum(usage[field] for usage in usages)
    assert "sk-" not in server.http.get("/metrics", headers=as_team("a")).text


def test_no_key_sees_another_s_cache_hits(server):
    def hit(team, ingress, **fields):
        return cached(server.post(team, ingress, prompt=3 * PROMPT[::-1], **fields)) > 0

    assert [hit("a", 0), hit("a", 1), hit("b", 0), hit("b", 1)] == [False, True, False, True]
    assert [hit("a", 0, cache_salt="x"), hit("b", 0, cache_salt="x")] == [False, False]
    assert [hit("open", 0), hit("also-open", 1), hit("mine", 0)] == [False, True, True]


def test_no_key_drafts_from_another_s_replies(server):
    def accepted(team):
        tree = {"mode": "chain", "budget": 7}
        reply = server.post(team, temperature=2, seed=3, max_tokens=48, speculation=tree)
        return reply.json()["speculation"]["accepted"]

    first = accepted("a")
    eventually(lambda: accepted("a") > first + 20)
    assert accepted("b") == first


@pytest.mark.parametrize("route", ROUTES)
def test_a_key_s_priority_is_its_default_and_its_ceiling_and_only_shared_keys_are_unsalted(
    server, route
):
    def given(team, **fields):
        with instead(server, lambda usual, *asked: seen.append(asked[0]) or usual(*asked)):
            reply = server.post(team, 0, route, ROUTES[route], **fields)
        assert reply.status_code == 200, reply.text
        return seen[-1].priority, reply.headers.get("X-Paceline-Priority")

    seen = []
    assert [given("batch"), given("batch", priority=9), given("batch", priority=0)] == [
        (5, None),
        (9, None),
        (5, "5"),
    ]
    assert [given("open", priority=-1), given("mine", priority=-1)] == [(0, "0"), (-1, None)]
    assert [bool(each.cache_salt) for each in seen] == 3 * [True] + 2 * [False]


@pytest.mark.parametrize(("owner", "other"), [("a", "b"), ("open", "also-open")])
def test_a_stored_response_is_its_key_s_alone(server, owner, other):
    body = ROUTES["responses"]
    name = server.post(owner, 0, "responses", body).json()["id"]
    for team, found in ((other, False), (owner, True)):
        fetched = server.http.get(f"/v1/responses/{name}", headers=as_team(team))
        continued = server.post(team, 0, "responses", body, previous_response_id=name)
        assert (fetched.is_success, continued.is_success) == (found, found)


def test_a_stream_resumes_only_under_its_own_key(server):
    lines = server.post("a", stream=True).text.splitlines()
    last = {"Last-Event-ID": lines[0].removeprefix("id: ")}
    resumed = [server.post(team, 1, headers=last, stream=True) for team in ("a", "b", "nobody")]
    assert [each.status_code for each in resumed] == [200, 400, 401]


def test_the_file_is_reread(server, path):
    def statuses(team):
        return {server.post(team, ingress).status_code for ingress in range(2)}

    path.write_text("- name: [")
    eventually(lambda: server.total("api_keys_stale") == 2)
    assert statuses("a") == {200}
    write(path, {name: TEAMS.get(name, {}) for name in TEAMS.keys() ^ {"b", "new"}})
    eventually(lambda: server.total("api_keys_stale") == 0)
    assert (statuses("new"), statuses("b"), statuses("metered")) == ({200}, {401}, {429})
