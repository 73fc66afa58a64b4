"""Metrics, access, and the monitoring files that name those metrics."""

import json
import re
import subprocess

import pytest
import yaml

from paceline.config import Settings
from paceline.frontend.preflight import resolve_models
from paceline.http.access import warn_if_open
from paceline.http.page import PAGE_FILES
from paceline.serving.metrics import KeyMetrics
from tests.cluster.harness import Server, eventually
from tests.support import DSPARK, PROMPT, ROOT, TINY, edited, program

MONITORING = ROOT / "deploy" / "monitoring"
KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def server(serve):
    with serve("sesame", model=TINY, drafter=DSPARK, allowed_origins=["http://ours"]) as server:
        yield server


def test_metrics_agree_with_the_replies(server):
    body = {"prompt": 2 * PROMPT, "temperature": 0, "max_tokens": 40}
    replies = [
        server.http.post("/v1/completions", json=body | {"speculation": asked}, headers=KEY).json()
        for asked in ({"mode": "tree", "budget": 7, "trace": True}, {"mode": "off"})
    ]
    total, tree = server.total, replies[0]["speculation"]
    eventually(lambda: total("generation_tokens_total") == 80)
    assert total("prefix_cache_queries_total") == 4 * len(PROMPT)
    cached = replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert total("prefix_cache_hits_total") == cached > 0
    assert total("rounds_total", mode="tree") == tree["rounds"]
    assert total("rounds_total", mode="off") == 39
    assert total("spec_decode_num_draft_tokens_total") == tree["drafted"]
    assert total("spec_decode_num_accepted_tokens_total") == tree["accepted"]
    first = sum(each["parents"].count(0) for each in tree["trace"])
    assert total("spec_decode_num_draft_tokens_per_pos_total", position="0") == first
    second = sum(each["accepted"] > 1 for each in tree["trace"])
    assert total("spec_decode_num_accepted_tokens_per_pos_total", position="1") == second
    assert total("request_success_total", finished_reason="length") == 2
    assert total("time_to_first_token_seconds_count") == 2


@pytest.mark.parametrize("name", ["dashboard.json", "alerts.yaml"])
def test_every_metric_that_is_named_exists(server, name):
    named = set(re.findall(r"paceline_\w+", (MONITORING / name).read_text()))
    assert len(named) > 5
    keys = KeyMetrics().collect(["a team"], stale=False)  # Only a server with keys has these.
    samples = [*server.samples(), *(sample for each in keys for sample in each.samples)]
    assert named <= {sample.name for sample in samples}


def test_promtool_accepts_the_metrics_the_rules_and_the_dashboard_s_queries(server, tmp_path):
    def check(*arguments, **options):
        subprocess.run([program("promtool"), *arguments], check=True, **options)

    check("check", "metrics", input=server.http.get("/metrics", headers=KEY).content)
    check("check", "config", MONITORING / "prometheus.yaml")
    check("test", "rules", ROOT / "tests" / "data" / "alert_cases.yaml")
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = (
        each["expr"].replace("$__rate_interval", "1m") for p in panels for each in p["targets"]
    )
    rules = [{"record": f"query{index}", "expr": query} for index, query in enumerate(queries)]
    (tmp_path / "rules").write_text(yaml.safe_dump({"groups": [{"name": "g", "rules": rules}]}))
    check("check", "rules", tmp_path / "rules")


def test_only_health_and_the_page_are_open(server):
    for route in ("/health", "/live", *PAGE_FILES):
        assert server.http.get(route).status_code == 200
    wrong = [
        {},
        {"Authorization": "Bearer sesam"},
        {"Authorization": "sesame"},
        {"x-api-key": b"\xe9"},
    ]
    for route in ("/metrics", "/v1/cluster", "/v1/models", "/detokenize", "/page/x", "/health/"):
        assert {server.http.get(route, headers=each).status_code for each in wrong} == {401}
    for headers in (KEY, {"x-api-key": "sesame"}, {"Authorization": "bearer sesame"}):
        assert server.http.get("/v1/models", headers=headers).status_code == 200


def test_only_listed_origins_may_call(server):
    def allowed(server, origin):
        asking = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        answer = server.http.options("/v1/completions", headers=asking)
        return answer.headers.get("Access-Control-Allow-Origin")

    assert (allowed(server, "http://ours"), allowed(server, "http://other")) == (
        "http://ours",
        None,
    )
    with Server(model=TINY, drafter="none") as plain:
        assert allowed(plain, "http://ours") is None


@pytest.mark.parametrize(
    ("host", "key", "warns"),
    [
        ("0.0.0.0", None, 1),
        ("box", None, 1),
        ("::", "k", 0),
        ("::1", None, 0),
        ("127.0.0.1", "", 0),
    ],
)
def test_an_open_server_warns(monkeypatch, host, key, warns):
    said = []
    monkeypatch.setattr("paceline.http.access.logger.warning", lambda *words: said.append(words))
    warn_if_open(host, key)
    assert len(said) == warns


def test_a_model_s_own_code_never_runs(tmp_path):
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM", "AutoTokenizer"], "own.Thing")
    folder = edited(TINY, tmp_path, {"auto_map": classes})
    (tmp_path / "a model" / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    assert resolve_models(Settings(model=folder)).target == folder
    with Server(model=folder) as own:
        assert own.complete(PROMPT, max_tokens=2)[0]["token_ids"]
    assert not (tmp_path / "ran").exists()
