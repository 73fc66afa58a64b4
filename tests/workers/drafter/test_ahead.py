"""Drafting ahead of the verdict saves passes, and changes no draft."""

from contextlib import closing

import pytest

from paceline_workers.checkpoints.targets import open_target
from paceline_workers.drafter.ahead import likeliest_verdicts
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.drafter.guesses import Guesses
from paceline_workers.link.client import SocketLink
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Ask, Update
from paceline_workers.link.server import DraftServer
from paceline_workers.requests import Request, Sampling
from tests.cluster.harness import eventually
from tests.support import TARGETS, chain, rounds_of, run, stepwise_drafter, target_engine, tree
from tests.workers.drafter.test_stepwise import QWEN, TEXT, ask_all, count_rows

CHAIN = Ask(False, 4, 99, (), 0, 0)


def drafter(verdicts, family="qwen3/hf", sources=()):
    return DrafterEngine(stepwise_drafter(TARGETS / family, open_target(QWEN)), sources, verdicts)


def test_verdicts_are_ranked_by_their_whole_path():
    tree = {(): Guesses([1, 2, 3], [0.6, 0.3, 0.1]), (1,): Guesses([4, 5], [0.75, 0.25])}
    verdicts = likeliest_verdicts(tree, 3)
    assert list(verdicts) == [(1, 4), (2,), (1, 5)]
    assert list(verdicts.values()) == pytest.approx([0.45, 0.3, 0.15])


@pytest.mark.parametrize("family", ["qwen3/hf", "qwen35/hf", "laguna/hf"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(0.9, seed=5)])
@pytest.mark.parametrize(("plan", "passes"), [(chain(4), 99), (tree(9), 99), (chain(3), 2)])
def test_drafts_are_the_same_however_far_it_got(family, sampling, plan, passes):
    engine, rounds = target_engine((), target=open_target(QWEN)), []
    for verdicts in (0, 4):
        link, commits = LocalLink(drafter(verdicts, family, ["lookup"])), []
        engine.add(Request("a", TEXT, 24, sampling), plan, link)
        while engine.sequences:
            commits += engine.step()
            all(link.engine.work_ahead() for _ in range(passes))
        rounds.append(rounds_of(commits))
    assert rounds[0] == rounds[1]


def test_a_foreseen_verdict_is_answered_without_a_pass():
    engine, oracle = drafter(4), drafter(0)
    rows, first = count_rows(engine.proposer), Update("a", TEXT, len(TEXT) - 1, CHAIN)
    text = ask_all(engine, [first]).drafts["a"].tokens
    busy = engine.busy_seconds
    while engine.work_ahead():
        pass
    assert engine.busy_seconds == busy
    known = engine.proposer._lone.known
    verdict = next(path for path in known if path and list(path) != text[: len(path)])
    rows.clear()
    draft = ask_all(engine, [Update("a", list(verdict), len(verdict), CHAIN)]).drafts["a"]
    assert rows == []
    whole = [*TEXT, *verdict]
    assert draft == ask_all(oracle, [Update("b", whole, len(whole) - 1, CHAIN)]).drafts["b"]


def test_only_a_lone_request_is_worked_on_and_only_while_it_lasts():
    engine = drafter(4)
    ask_all(engine, [Update("a", TEXT, len(TEXT) - 1, CHAIN)])
    assert engine.work_ahead()
    engine.forget(0)
    assert not engine.work_ahead()
    ask_all(engine, [Update("a", TEXT, len(TEXT) - 1, CHAIN), Update("b", TEXT, 5, None)])
    assert not engine.work_ahead()


def test_a_split_drafter_works_while_it_has_no_message():
    engine, request = target_engine((), target=open_target(QWEN)), Request("a", TEXT, 21)
    expected = rounds_of(run(engine, request, chain(4), LocalLink(drafter(0))))
    with closing(DraftServer(drafter(4), "127.0.0.1")) as server:
        engine.add(request, chain(4), SocketLink(server.lease("target"), 60))
        commits = []
        while not rounds_of(commits):
            commits += engine.step()
        eventually(lambda: len(server.engine.proposer._lone.known) > 16)
        while engine.sequences:
            commits += engine.step()
    assert rounds_of(commits) == expected
