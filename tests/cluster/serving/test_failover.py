"""Resuming a stream, against scripted targets."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

import pytest

from paceline import Settings
from paceline.deployments.health import ClusterView
from paceline.errors import Overloaded, Unavailable
from paceline.router.router import Fit, Replica
from paceline.serving import failover, retries
from paceline.serving.failover import Alive, EngineFailed, Superseded, with_failover
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Commit, Request, Sampling
from tests.clock import simulate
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

FAULTS = {"d": Unavailable, "f": EngineFailed, "o": Overloaded, "s": Superseded}


def stream(*scripts, targets="1234"):
    """A script has a letter for each event.

    They are `t`oken, `q`ueued, `d`eath, `f`ailed engine, `h`ang, `o`verload and `s`uperseded.
    """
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
                raise FAULTS[event]("scripted")

    async def read():
        commits = with_failover(Request("a", [1], 4), attempt, lambda: set(targets))
        return [token async for each in commits for token in tokens_of(each)]

    return simulate(read(), failover, retries), attempts


def test_a_stream_resumes_after_a_death_a_hang_and_a_cut():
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

    assert simulate(read(), failover, retries) == ADAPTED["some"]


def test_a_request_that_kills_targets_is_given_up():
    with pytest.raises(Unavailable, match="3 targets were lost"):
        stream("d", "d", "d", "tttt")


@pytest.mark.parametrize(
    ("scripts", "targets"),
    [(["d"], "12"), (["tf"], "12"), (["td", "d"], "123"), (["d", "qd"], "123")],
)
def test_a_suspect_is_kept_from_the_last_target(monkeypatch, scripts, targets):
    monkeypatch.setattr(failover, "OUTAGE_SECONDS", retries.RECOVERED_SECONDS / 2)
    with pytest.raises(Unavailable, match="no target took"):
        stream(*scripts, "tttt", targets=targets)


@pytest.mark.parametrize(("script", "targets"), [("td", "12"), ("qf", "12"), ("tf", "1")])
def test_others_resume_at_once(script, targets):
    assert stream(script, "tttt", targets=targets)[1][1][1] == {"1"}


def test_suspects_all_spare_the_same_survivor():
    assert stream("d", "tttt", targets="1432")[1][1] == ([], {"1", "2"})


@pytest.mark.parametrize("names", [["poison", "bystander"], ["bystander", "poison"]])
def test_a_bystander_is_not_given_up_with_the_request_that_broke_its_batch(names):
    running = set()

    async def attempt(request, avoid):
        running.add(name := request.id.partition(".")[0])
        yield Alive("1", queued=False)
        await asyncio.sleep(0.01)
        broken = "poison" in running
        await asyncio.sleep(0.01)
        running.remove(name)
        if broken:
            raise EngineFailed("scripted")
        yield [Commit(name, [1], None, "length")]

    async def outcome(name):
        try:
            return len([_ async for _ in with_failover(Request(name, [1], 1), attempt, set)])
        except Unavailable as error:
            return str(error)

    async def together():
        return dict(zip(names, await asyncio.gather(*map(outcome, names)), strict=True))

    assert simulate(together(), failover, retries) == {
        "poison": "3 targets were lost while running this request",
        "bystander": 1,
    }


def test_targets_that_only_stalled_count_as_survivors_again():
    assert stream("d", "d", "tttt", targets="12")[0] == [1, 2, 3, 4]


def test_a_request_is_blamed_less_while_it_is_queued():
    assert stream(*["qd"] * 7, "tttt")[0] == [1, 2, 3, 4]
    with pytest.raises(Unavailable, match="8 targets were lost"):
        stream(*["qd"] * 8, "tttt")


@pytest.mark.parametrize("refusal", "os")
def test_a_refusal_is_not_retried(refusal):
    with pytest.raises(FAULTS[refusal]):
        stream(refusal, "tttt")


@pytest.mark.parametrize("cut", [1, 16, 39])
def test_an_engine_goes_on_from_another_s_tokens(cut):
    request = Request("a", PROMPT, 40, Sampling(1, top_p=0.9, seed=5))
    whole = tokens_of(run(target_engine(), request))
    resumed = Request("a", PROMPT, 40, request.sampling, output=whole[:cut])
    rest = run(target_engine(), resumed, tree(7), LocalLink(drafter_engine()))
    assert tokens_of(rest) == whole[cut:]


TARGET = Replica("target", "survivor", "node", 1, requests=0, details={"max_model_len": 99})
INGRESS = Replica("ingress", "own", "node", 2, requests=0)


async def view_of(*reports, settings=None, on_length=lambda _: None):
    """An ingress's, after it has heard each list of replicas in turn."""
    known = SimpleNamespace()
    router = SimpleNamespace(replicas=known)
    view = ClusterView(settings or Settings(drafter="none"), router, "", lambda: INGRESS, on_length)
    for replicas in reports:
        known.remote = lambda replicas=replicas: asyncio.sleep(0, replicas)
        await view.replicas()
    return view


def test_the_last_target_that_reports_is_preferred_to_one_that_has_hung():
    lengths = []

    async def routes():
        view = await view_of([TARGET], on_length=lengths.append)
        return [await view.route(Request("a", PROMPT, 4), avoid) for avoid in ([], ["survivor"])]

    assert asyncio.run(routes()) == ["survivor", None]
    assert set(lengths) == {99}


@pytest.mark.parametrize(
    ("change", "survives"),
    [
        ({"ready": False}, True),  # It has no drafter yet, and decodes plainly.
        ({"ready": False, "serving": False}, False),
        ({"fit": Fit(vocabulary="another")}, False),
    ],
)
def test_only_a_target_that_would_take_a_request_is_healthy_or_a_survivor(change, survives):
    view = asyncio.run(view_of([TARGET], [replace(TARGET, **change)]))
    assert (view.healthy(), bool(view.targets())) == (survives, survives)


@pytest.mark.parametrize("started", [False, True])
def test_a_new_ingress_does_not_wait_for_a_whole_pool_once_the_cluster_has_started(started):
    replicas = [TARGET, replace(INGRESS, id="old", ready=started)]
    assert asyncio.run(view_of(replicas, settings=Settings(targets=2))).healthy() == started
