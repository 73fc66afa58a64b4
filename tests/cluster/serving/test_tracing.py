"""Spans and log lines, from a request over HTTP to a collector."""

import json
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing
from functools import partial
from itertools import pairwise

import pytest

from paceline import logs
from paceline.config import read_settings
from paceline.errors import Unavailable
from paceline.serving.failover import Alive, with_failover
from paceline.serving.tracing import MAX_COMPLETIONS, MAX_ROUNDS, Tracing, traced
from paceline_workers.errors import PacelineError
from tests.cluster.collector import over_grpc, over_http
from tests.cluster.harness import Server, eventually
from tests.support import DSPARK, GREEDY, PROMPT, TINY

PARENT = "00f067aa0ba902b7"
TREE = {"mode": "tree", "budget": 7}


class Traced(Server):
    """With failover as an ingress has it. A request with the seed 13 loses its first target."""

    def application(self):
        self.frontend._target = self._generate
        return super().application()

    async def _generate(self, request, speculation):
        with traced(request, partial(self._attempt, speculation)) as attempt:
            async with aclosing(with_failover(request, attempt, lambda: {"t0", "t1"})) as stream:
                async for commits in stream:
                    yield commits

    async def _attempt(self, speculation, request, avoid):
        self.timed = request.timed
        yield Alive(f"t{len(avoid)}", False)
        async with aclosing(self.service.generate(request, speculation)) as stream:
            async for commits in stream:
                yield commits
                if request.sampling.seed == 13 and not avoid:
                    raise Unavailable("lost")

    def ask(self, sampled="01", headers=(), **fields):
        trace = secrets.token_hex(16)
        headers = {"traceparent": f"00-{trace}-{PARENT}-{sampled}"} | dict(headers)
        body = {"prompt": PROMPT, "temperature": 0, "return_token_ids": True} | fields
        return self.http.post("/v1/completions", json=body, headers=headers).json(), trace


@pytest.fixture(scope="module")
def collector():
    with over_http() as collector:
        yield collector


@pytest.fixture(scope="module")
def server(collector):
    settings = {"dtype": "float32", "max_num_seqs": 1, "otlp_traces_endpoint": collector.url}
    with Traced(model=TINY, drafter=DSPARK, **settings) as server:
        yield server
        server.tracing.close()


def spans_of(collector, trace):
    """The HTTP request's, its completions', and theirs in order."""
    spans = sorted(eventually(lambda: collector.trace(trace)), key=lambda span: span.start)
    (root,) = [each for each in spans if each.parent == PARENT]
    completions = [each for each in spans if each.parent == root.id]
    return root, completions, [each for each in spans if each not in (root, *completions)]


def test_spans_join_the_caller_s_trace_and_agree_with_the_reply(server, collector):
    reply, trace = server.ask(headers={"X-Request-Id": "mine"}, speculation=TREE, max_tokens=12)
    assert reply["choices"][0]["token_ids"] == GREEDY[:12]
    root, (whole,), parts = spans_of(collector, trace)
    summary = reply["speculation"]
    assert (root.name, root.facts["service.name"]) == ("POST /v1/completions", "paceline")
    assert root.facts["paceline.request_id"] == "mine"
    assert whole.facts["gen_ai.request.id"] in reply["id"]
    assert [each.name for each in parts] == ["queue", "prompt"] + summary["rounds"] * [
        "draft",
        "verify",
    ]
    assert {each.parent for each in parts} == {whole.id}
    times = [whole.start, *(at for each in parts for at in (each.start, each.end)), whole.end]
    assert all(later > earlier - 1e-3 for earlier, later in pairwise(times))
    verified = [each for each in parts if each.name == "verify"]
    assert sum(each.facts["paceline.accepted"] for each in verified) == summary["accepted"]
    seconds = sum(each.end - each.start for each in verified)
    assert whole.facts["paceline.verify_seconds"] == pytest.approx(seconds, abs=1e-3)


def test_a_request_is_in_the_queue_for_as_long_as_another_has_its_place(server, collector):
    with ThreadPoolExecutor() as pool:
        first = pool.submit(
            server.ask, max_tokens=200, ignore_eos=True, speculation={"mode": "off"}
        )
        eventually(lambda: server.service.requests or first.done())
        second = server.ask(max_tokens=1)[1]
    earlier, later = (spans_of(collector, each)[2] for each in (first.result()[1], second))
    assert [each.name for each in earlier] == ["queue", "prompt"] + MAX_ROUNDS * ["verify"]
    assert [each.name for each in later] == ["queue", "prompt"]
    assert later[0].end >= earlier[-1].end


def test_a_failover_is_a_span_between_the_two_targets_spans(server, collector):
    reply, trace = server.ask(seed=13, max_tokens=64, speculation={"mode": "off"})
    assert reply["choices"][0]["token_ids"] == GREEDY
    parts = spans_of(collector, trace)[2]
    waits = [(s.name, s.facts["paceline.target"]) for s in parts if s.name != "verify"]
    on_each = [[("queue", target), ("prompt", target)] for target in ("t0", "t1")]
    assert waits == [*on_each[0], ("failover", "t0"), *on_each[1]]


def test_a_call_s_spans_are_bounded_and_an_unsampled_one_has_none(server, collector):
    unsampled = server.ask(sampled="00")[1]
    assert not server.timed
    refused, many = server.ask(prompt="")[1], server.ask(n=9, max_tokens=2)[1]
    assert len(spans_of(collector, many)[1]) == MAX_COMPLETIONS
    assert spans_of(collector, refused)[0].facts["http.response.status_code"] == 400
    assert unsampled not in {each.trace for each in collector.spans}


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_request_s_log_lines_carry_its_id(server, capsys, monkeypatch, log_format):
    for name in (*logs._LEVELS, "opentelemetry"):
        for attribute in ("handlers", "propagate", "level"):
            logger = logging.getLogger(name)
            monkeypatch.setattr(logger, attribute, getattr(logger, attribute))
    monkeypatch.setattr(logs, "disable_progress_bars", lambda: None)
    logs.configure_logging(log_format)
    trace = server.ask(seed=13, headers={"X-Request-Id": 'a "b" c=d'})[1]
    (line,) = capsys.readouterr().err.splitlines()
    fields = {"request_id": "a%20%22b%22%20c=d", "trace_id": trace}
    assert "lost its target" in line
    if log_format == "json":
        assert json.loads(line).items() >= (fields | {"level": "WARNING"}).items()
    else:
        assert line.endswith(" ".join(map("=".join, fields.items())))


def test_spans_also_go_by_grpc():
    with over_grpc() as collector:
        tracing = Tracing(collector.url)
        with tracing.call("mine", {"traceparent": "nonsense"}):
            pass
        tracing.close()
    assert [(span.name, span.parent) for span in collector.spans] == [("POST", "")]


@pytest.mark.parametrize(
    "url", ["", "localhost:4317", "ftp://a", "http://", "http://a:b", "http://me:secret@a"]
)
def test_an_endpoint_must_be_a_plain_url(url):
    with pytest.raises(PacelineError, match="otlp_traces_endpoint") as refusal:
        read_settings({"otlp_traces_endpoint": url})
    assert "secret" not in str(refusal.value)
