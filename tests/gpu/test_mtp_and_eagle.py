"""MTP heads and EAGLE-3 drafters on Triton."""

import pytest

from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.local import LocalLink
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Request, Sampling
from paceline_workers.target.device_verifier import DeviceVerifier
from paceline_workers.target.engine import TargetEngine
from tests.gpu.device import LONG_IF_INTERPRETED, ON_GPU, triton
from tests.support import chain, finish, rounds_of, run, target_engine, tokens_of, tree
from tests.workers.oracles import CASES, examine, load_case


def long(*cases):
    return [pytest.param(case, marks=LONG_IF_INTERPRETED) for case in cases]


@pytest.mark.parametrize(
    "case", CASES if ON_GPU else long("eagle3_angelslim", "eagle3_speculators", "mtp_experts")
)
def test_logits_are_the_oracles(case):
    """Without graphs, whose replays would not show their logits."""
    print(f"The largest error of {case} is {examine(case, triton(), graphs=False):.1e}")


@pytest.mark.parametrize("case", long("eagle3_specforge", "mtp"))
def test_graphs_give_the_plain_text_and_the_native_cores_drafts(case):
    target, native = load_case(case)
    taps = native.model.config.taps
    requests = Request("a", [5, 6, 7], 5), Request("b", [9, 8], 5, Sampling(4.0, seed=1))

    def together(engine, drafter):
        link = LocalLink(DrafterEngine(drafter))
        for request, plan in zip(requests, (tree(4), chain(3)), strict=True):
            engine.add(request, plan, link)
        return finish(engine)

    model = TargetModel(target, triton(), 512, 64, taps, state_slots=4)
    ours = together(TargetEngine(DeviceVerifier(model, True), 64), load_case(case, triton())[1])
    theirs = together(engine := target_engine(taps, target=target), native)
    for request in requests:
        assert tokens_of(ours[request.id]) == tokens_of(run(engine, request))
        assert rounds_of(ours[request.id]) == rounds_of(theirs[request.id])
    assert any(each.accepted for each in rounds_of(ours["b"]))
