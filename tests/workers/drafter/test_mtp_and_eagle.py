"""MTP heads and EAGLE-3 drafters against their oracles, and through both engines."""

import random

import pytest
import torch

from paceline_kernels.reference import Backend
from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.local import LocalLink
from paceline_workers.requests import Request, Sampling
from tests.support import chain, finish, rounds_of, run, target_engine, tokens_of, tree
from tests.workers.oracles import CASES, examine, load_case

TEXT = [random.Random(at).randrange(256) for at in range(90)]


@pytest.mark.parametrize("case", CASES)
def test_logits_at_each_depth_after_any_verdict_and_a_prefix_hit(case):
    print(f"The largest error of {case} is {examine(case):.1e}")


@pytest.mark.parametrize("case", ["eagle3_specforge", "mtp_experts"])
def test_the_reference_gives_them_too(case):
    assert examine(case, Backend(torch.device("cpu"), torch.float32)) < 1e-3


@pytest.mark.parametrize("case", ["eagle3_yuhuili", "eagle3_deepspec", "mtp", "mtp_experts_gguf"])
@pytest.mark.parametrize("sampling", [Sampling(), Sampling(2.0, seed=5)], ids=["greedy", "seeded"])
def test_a_batch_of_chains_and_trees_has_the_plain_text(case, sampling):
    target, drafter = load_case(case)
    engine = target_engine(drafter.model.config.taps, target=target, max_cached=64, snapshots=4)
    link = LocalLink(DrafterEngine(drafter))
    requests = [Request(str(n), TEXT[: 9 + 27 * n], 24, sampling) for n in range(4)]
    for request, plan in zip(requests, [chain(3), tree(48), tree(12), chain(6)], strict=True):
        engine.add(request, plan, link)
    drafted = finish(engine)
    plain = target_engine((), target=target)
    for request in requests:
        assert tokens_of(drafted[request.id]) == tokens_of(run(plain, request))
        assert all(each.tokens for each in rounds_of(drafted[request.id])[:-1])
    assert any(each.accepted for commits in drafted.values() for each in rounds_of(commits))

    # From both prefix caches, and from features that a new drafter is sent again.
    for again in (link, LocalLink(DrafterEngine(load_case(case)[1]))):
        assert rounds_of(run(engine, requests[3], chain(6), again)) == rounds_of(drafted["3"])
