"""Resuming a stream, against scripted targets."""

import asyncio
from types import SimpleNamespace

import pytest

from paceline import Settings
from paceline.deployments.health import ClusterView
from paceline.errors import Overloaded, Unavailable
from paceline.router.router import Replica
from paceline.serving import failover, retries
from paceline.serving.failover import Alive, with_failover
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Commit, Request, Sampling
from tests.support import (
    ADAPTED,
    PROMPT,
    TINY,
    drafter_engine,
    run,
    target_engine,
    tokens_of,
    tree,
    with_adapters,
)


def stream(*scripts, targets="1234"):
    """A script has a letter for each event: `t`oken, `q`ueued, `d`eath, `h`ang or `o`verload."""
    attempts, ids = [], set()

    async def attempt(request, avoid):
        assert request.id not in ids, "a stalled target may still hold that one"
        ids.add(request.id)
        attempts.append((list(request.output), set(avoid)))
        script, count = scripts[len(attempts) - 1], len(request.output)
        yield Alive(str(len(attempts)), "q" in script)
        for event in script:
            if event == "t":
                count += 1
                yield [Commit("a", [count], None, "length" if count == 4 else None)]
            elif event == "h":
                await asyncio.sleep(60)
            elif event != "q":
                raise {"d": Unavailable, "o": Overloaded}[event]("scripted")

    async def read():
        commits = with_failover(Request("a", [1], 4), attempt, lambda: set(targets))
        return [token async for each in commits for token in tokens_of(each)]

    return asyncio.run(read()), attempts


def test_a_stream_resumes_after_a_death_a_hang_and_a_cut(monkeypatch):
    monkeypatch.setattr(failover, "SILENCE_SECONDS", 0.2)
    assert stream("td", "th", "t", "t") == (
        [1, 2, 3, 4],
        [([], set()), ([1], {"1"}), ([1, 2], {"1", "2"}), ([1, 2, 3], {"1", "2", "3"})],
    )


def test_a_resumed_request_keeps_its_adapter():
    async def attempt(request, avoid):
        yield Alive(request.id, False)
        commits = run(target_engine(target=with_adapters(TINY, "some")), request)
        yield commits if avoid else commits[:5]

    async def read():
        commits = with_failover(
            Request("a", PROMPT, 32, adapter="some"), attempt, lambda: {"b", "c"}
        )
        return [token async for each in commits for token in tokens_of(each)]

    assert asyncio.run(read()) == ADAPTED["some"]


def test_a_request_that_kills_targets_is_given_up():
    with pytest.raises(Unavailable, match="3 targets were lost"):
        stream("d", "d", "d", "tttt")


def test_a_suspect_is_kept_from_the_last_target(monkeypatch):
    monkeypatch.setattr(failover, "OUTAGE_SECONDS", 0.3)
    with pytest.raises(Unavailable, match="no target took"):
        stream("d", "d", "tttt", targets="123")


def test_targets_that_only_stalled_count_as_survivors_again(monkeypatch):
    monkeypatch.setattr(retries, "RECOVERED_SECONDS", 0.2)
    assert stream("d", "d", "tttt", targets="12")[0] == [1, 2, 3, 4]


def test_a_request_is_blamed_less_while_it_is_queued():
    assert stream(*["qd"] * 7, "tttt")[0] == [1, 2, 3, 4]
    with pytest.raises(Unavailable, match="8 targets were lost"):
        stream(*["qd"] * 8, "tttt")


def test_a_refusal_is_not_retried():
    with pytest.raises(Overloaded):
        stream("o", "tttt")


@pytest.mark.parametrize("cut", [1, 16, 39])
def test_an_engine_goes_on_from_another_s_tokens(cut):
    request = Request("a", PROMPT, 40, Sampling(1, top_p=0.9, seed=5))
    whole = tokens_of(run(target_engine(), request))
    resumed = Request("a", PROMPT, 40, request.sampling, output=whole[:cut])
    rest = run(target_engine(), resumed, tree(7), LocalLink(drafter_engine()))
    assert tokens_of(rest) == whole[cut:]


def test_the_last_target_that_reports_is_preferred_to_one_that_has_hung():
    survivor = Replica("target", "survivor", "node", 1, requests=0, details={"max_model_len": 99})
    lengths = []

    async def routes():
        known = SimpleNamespace(remote=lambda: asyncio.sleep(0, [survivor]))
        router = SimpleNamespace(replicas=known)
        view = ClusterView(Settings(), router, lambda: survivor, lengths.append)
        await view.replicas()
        return [await view.route(Request("a", PROMPT, 4), avoid) for avoid in ([], ["survivor"])]

    assert asyncio.run(routes()) == ["survivor", None]
    assert set(lengths) == {99}
