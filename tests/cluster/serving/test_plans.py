"""A target follows the router's plans, and keeps them while the router is away."""

import asyncio
from types import SimpleNamespace

from paceline.router.policy import SpeculationOptions
from paceline.router.router import Plans
from paceline.serving.plans import PlanFollower
from paceline_workers.requests import Commit, Plan, Request, Round
from paceline_workers.target.costs import StepCosts
from tests.clock import simulate
from tests.support import PROMPT, target_engine


def test_loads_go_out_and_plans_come_back():
    engine, chain, tree = target_engine(), Plan("chain", 3), Plan("tree", 7)
    request, loads = Request("a", PROMPT, 8), asyncio.Queue()
    engine.add(request, Plan(), None)
    follower = PlanFollower(engine, SimpleNamespace(call=lambda f: f(engine)), lambda: True)

    async def router(load):
        loads.put_nowait(load)
        if not load.request_stats:
            raise ConnectionError
        return Plans({"a": tree}, newcomer=chain, overlap=True)

    async def story():
        assert follower.add(request, SpeculationOptions()) == Plan()
        follower.observe(Commit("a", [5, 6], None, None))
        task = asyncio.create_task(follower.follow(router, StepCosts({1: 0.01, 8: 0.02}, 0)))
        assert (await loads.get()).request_stats["a"].context == len(PROMPT) + 2
        assert (engine.sequences["a"].plan, engine.drafting.overlap) == (tree, True)
        follower.remove("a")
        assert not (await loads.get()).request_stats
        assert follower.add(request, SpeculationOptions()) == chain
        assert "a" in (await loads.get()).request_stats
        task.cancel()

    simulate(asyncio.wait_for(story(), 30))


def test_a_request_starts_from_the_acceptance_of_its_own_adapter():
    follower = PlanFollower(target_engine(), None, lambda: True)
    for adapter, accepted in ("", 4), ("tuned", 0):
        follower.add(Request("old", PROMPT, 8, adapter=adapter), SpeculationOptions())
        for _ in range(50):
            follower.observe(Commit("old", [], Round("chain", 0, 0, (), (), accepted, True), None))
        follower.add(Request(adapter, PROMPT, 8, adapter=adapter), SpeculationOptions())
    stats = follower._load(StepCosts({1: 0.01, 8: 0.02}, 0)).request_stats
    assert stats["tuned"].acceptance < 0.1 < 0.75 < stats[""].acceptance
