"""One cluster with two ingresses, named keys, TLS everywhere, spans and JSON logs, in order."""

import json
import os
import re
import secrets
import signal
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
import yaml

from tests.certificates import certificates
from tests.cluster.collector import over_http
from tests.cluster.harness import eventually
from tests.end_to_end.cluster import Cluster
from tests.support import DSPARK, GREEDY, PROMPT, TINY

pytestmark = [pytest.mark.ray, pytest.mark.long]

SECRET = "sk-hush"
TEAMS = {"two": {"max_concurrent": 2}, "metered": {"tokens_per_minute": 10}, "a": {}, "b": {}}
BODY = {"prompt": PROMPT, "temperature": 0, "return_token_ids": True}


@pytest.fixture(scope="module")
def collector():
    with over_http() as collector:
        yield collector


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, collector):
    folder = tmp_path_factory.mktemp("teams")
    keys = [{"name": name, "key": f"{SECRET}-{name}"} | each for name, each in TEAMS.items()]
    (folder / "keys.yaml").write_text(yaml.safe_dump(keys))
    args = {"model": TINY, "drafter": DSPARK, "dtype": "float32", "log_format": "json"}
    args |= {"api_keys": os.path.relpath(folder / "keys.yaml")}
    application = {
        "import_path": "paceline.app:build",
        "args": args | {"otlp_traces_endpoint": collector.url},
        "deployments": [{"name": "Ingress", "num_replicas": 2}],
    }
    (folder / "serve.yaml").write_text(yaml.safe_dump({"applications": [application]}))
    tls = certificates(folder)
    options = ["--ssl-certfile", tls["RAY_TLS_SERVER_CERT"], "--ssl-keyfile"]
    options += [tls["RAY_TLS_SERVER_KEY"], "--config", str(folder / "serve.yaml")]
    cluster = Cluster.serve(folder / "log", *options, environment=os.environ | tls)
    cluster.api_key, cluster.keys = f"{SECRET}-a", folder / "keys.yaml"
    cluster.http = httpx2.Client(
        base_url=cluster.url.replace("http", "https"),
        verify=ssl.create_default_context(cafile=tls["RAY_TLS_CA_CERT"]),
        headers={"x-api-key": cluster.api_key},
        timeout=120,
        trust_env=False,
    )
    with cluster:
        eventually(lambda: cluster.sizes()["ingresses"] == 2)
        yield cluster


def post(cluster, team, headers=(), **fields):
    headers = {"x-api-key": f"{SECRET}-{team}"} | dict(headers)
    return cluster.http.post("/v1/completions", json=BODY | fields, headers=headers)


def on_both_ingresses(cluster, team, metric, **fields):
    """Replies, until each ingress has counted one. Serve prefers the idler, so they overlap."""

    def counted():
        with ThreadPoolExecutor(8) as pool:
            replies.extend(pool.map(lambda _: post(cluster, team, **fields), range(8)))
        named = (s for s in cluster.samples() if s.name == f"paceline_key_{metric}_total")
        return len({s.labels["replica"] for s in named if s.value and s.labels["key"] == team}) == 2

    replies = []
    eventually(counted)
    return replies


def test_the_api_and_the_link_work_under_tls(cluster):
    reply = post(cluster, "a", speculation={"mode": "tree", "budget": 7}).json()
    assert reply["choices"][0]["token_ids"] == GREEDY[:16]
    assert reply["speculation"]["accepted"] > 0
    with pytest.raises(httpx2.TransportError):
        httpx2.get(f"{cluster.url}/health", trust_env=False)
    cluster.check_listeners()


def test_requests_at_once_are_counted_over_both_ingresses(cluster):
    def slow_body():
        yield b" "
        rest.wait(60)
        yield json.dumps(BODY).encode()

    def slow_post():
        headers = {"x-api-key": f"{SECRET}-two"}
        return cluster.http.post("/v1/completions", content=slow_body(), headers=headers)

    rest = threading.Event()
    with ThreadPoolExecutor() as pool:
        held = [pool.submit(slow_post) for _ in range(2)]
        eventually(lambda: cluster.total("key_requests_running", key="two") == 2)
        refused = on_both_ingresses(cluster, "two", "requests_refused")
        served = on_both_ingresses(cluster, "b", "requests")
        rest.set()
    assert {(each.status_code, each.headers["Retry-After"]) for each in refused} == {(429, "1")}
    assert {each.status_code for each in served + [each.result() for each in held]} == {200}
    assert {post(cluster, "two").status_code for _ in range(10)} == {200}


def test_tokens_are_counted_over_both_ingresses(cluster):
    assert post(cluster, "metered", max_tokens=64).status_code == 200
    refused = on_both_ingresses(cluster, "metered", "requests_refused")
    assert {each.status_code for each in refused} == {429}
    assert min(int(each.headers["Retry-After"]) for each in refused) > 60


def test_neither_key_sees_the_other_s_cache_hits(cluster):
    for team in "ab":
        usages = [post(cluster, team, prompt=3 * PROMPT[::-1]).json()["usage"] for _ in range(6)]
        hits = [each["prompt_tokens_details"]["cached_tokens"] > 0 for each in usages]
        assert hits == [False] + 5 * [True]


def test_a_key_s_debt_outlives_the_router(cluster):
    (router,) = cluster.replicas()["routers"]
    os.kill(router["pid"], signal.SIGKILL)

    def replaced():
        assert [post(cluster, team).status_code for team in ("two", "metered")] == [200, 429]
        return [each["pid"] != router["pid"] for each in cluster.replicas()["routers"]] == [True]

    eventually(replaced, seconds=120)
    assert {post(cluster, "metered").status_code for _ in range(8)} == {429}


def test_a_request_that_loses_its_target_can_be_followed_by_its_id(cluster, collector):
    (target,), trace = cluster.replicas()["targets"], secrets.token_hex(16)
    body = BODY | {"stream": True, "max_tokens": 480, "ignore_eos": True}
    body |= {"speculation": {"mode": "chain", "budget": 7}}
    headers = {"traceparent": f"00-{trace}-00f067aa0ba902b7-01"}
    with cluster.http.stream("POST", "/v1/completions", json=body, headers=headers) as reply:
        os.kill(target["pid"], signal.SIGKILL)
        reply.read()
    (name,) = reply.headers.get_list("X-Request-Id")
    spans = eventually(lambda: collector.trace(trace))
    assert {"queue", "prompt", "draft", "verify", "failover"} < {each.name for each in spans}
    assert name in {each.facts.get("paceline.request_id") for each in spans}
    field = f'"request_id": "{name}"'
    eventually(lambda: cluster.log.read_text().count(field) == 2)
    lost, ended = map(json.loads, re.findall(f".*{field}.*", cluster.log.read_text()))
    assert "lost its target" in lost["message"]
    assert (ended["trace_id"], ended["key_name"], ended["output"]) == (trace, "a", 480)


def test_no_key_reaches_a_log_or_a_span(cluster, collector):
    assert post(cluster, "wrong").status_code == 401
    cluster.keys.write_text(f"- name: a\n  key: *{SECRET}")
    eventually(lambda: cluster.log.read_text().count("Keeping the old API keys") == 2)
    assert post(cluster, "a").status_code == 200
    environments = (each.environ() for each in cluster.process.children())
    folder = Path(next(each["RAY_TMPDIR"] for each in environments if "RAY_TMPDIR" in each))
    logs = [cluster.log, *(path for path in folder.rglob("*") if path.is_file())]
    assert len(logs) > 10
    assert [path for path in logs if SECRET.encode() in path.read_bytes()] == []
    assert SECRET not in str(collector.spans)
