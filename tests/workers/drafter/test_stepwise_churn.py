"""Stepwise drafters among requests that come, go, share prefixes, change plans and are evicted."""

import random

import pytest

from paceline_workers.checkpoints.targets import open_target
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Plan, Request, Sampling
from tests.support import TARGETS, chain, rounds_of, run, stepwise_drafter, target_engine, tree
from tests.workers.oracles import load_case

TEXT = [random.Random(at).randrange(256) for at in range(70)]
PLANS = [Plan(), chain(1), chain(6), tree(4), tree(20)]


def load(case):
    if "/" not in case:
        target, drafter = load_case(case)
        return target, drafter, drafter.model.config.taps
    target = open_target(str(TARGETS / case))
    return target, stepwise_drafter(TARGETS / case, target), ()


@pytest.mark.parametrize("case", ["qwen3/hf", "qwen35/hf", "eagle3_yuhuili", "mtp"])
def test_first_drafts_are_those_of_a_request_alone_and_nothing_leaks(case):
    (target, drafter, taps), rng = load(case), random.Random(0)
    link, slots = LocalLink(DrafterEngine(drafter)), len(drafter.contexts._free_state_slots)
    engine = target_engine(taps, 11, 4, 24, target=target, max_cached=11, snapshots=2)
    lengths = [rng.choice([1, 16, 17, 32, 33, 48, 49, 70]) for _ in range(10)]
    requests = [Request(str(n), TEXT[:k], 36, Sampling(1.0, seed=n)) for n, k in enumerate(lengths)]
    waiting, drafts = [*requests], {}
    while waiting or engine.sequences:
        if waiting and len(engine.sequences) < 5:
            engine.add(waiting.pop(), rng.choice(PLANS), link)
        engine.replan({key: rng.choice(PLANS) for key in engine.sequences if rng.random() < 0.15})
        for commit in engine.step():
            if commit.round and commit.round.tokens:
                drafts[commit.request_id, commit.round.start] = commit.round.tokens[0]
        if engine.sequences and rng.random() < 0.02:
            engine.remove(rng.choice([*engine.sequences]))
    engine.drafting.flush()
    contexts = drafter.contexts
    assert link.alive
    assert engine.scheduler.preemptions
    assert (contexts.pool.used, contexts.written, len(contexts._free_state_slots)) == (0, {}, slots)

    engine, alone = target_engine(taps, target=target), {}
    link = LocalLink(DrafterEngine(load(case)[1]))
    for request in requests:
        rounds = rounds_of(run(engine, request, chain(1), link))
        alone |= {(request.id, each.start): each.tokens[0] for each in rounds if each.tokens}
    assert len(both := drafts.keys() & alone.keys()) > 30
    assert {key: drafts[key] for key in both} == {key: alone[key] for key in both}
