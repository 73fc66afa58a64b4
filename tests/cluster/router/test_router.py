"""The policy on made-up machines, and the router's memory."""

import asyncio
import itertools
from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given, strategies

from paceline.router import policy, router
from paceline.router.acceptance import EXPECTED_ACCEPTANCE, Acceptance
from paceline.router.affinity import Candidate, choose_target, home_drafters
from paceline.router.costs import Costs, Work
from paceline.router.policy import RequestStats, SpeculationOptions, allocate, node_values
from paceline.router.router import Load, Replica, Router, plan_load
from paceline_workers.requests import Plan, Round

CPU = Costs({1: 0.0086, 2: 0.0088, 4: 0.0102, 8: 0.0156, 16: 0.0267, 32: 0.052}, draft=0.001)
GPU = Costs({1: 0.010, 64: 0.0105, 128: 0.012, 256: 0.022}, draft=0.00002)


def choose_plans(costs, request_stats):
    return policy.choose_plans(costs, request_stats, allocate(costs, request_stats))


def plan(costs, requests=1, acceptance=0.6):
    return choose_plans(costs, [RequestStats(SpeculationOptions(), acceptance)] * requests)[0]


def test_budgets_shrink_as_load_grows():
    for costs, loads in ((CPU, (1, 2, 64)), (GPU, (1, 64, 1024))):
        alone, busy, full = (plan(costs, requests) for requests in loads)
        assert alone.budget > busy.budget > full.budget == 0
        assert (alone.mode, full.mode) == ("tree", "off")


def test_dear_rows_make_a_chain():
    assert plan(GPU, requests=64, acceptance=0.8).mode == "chain"


def test_drafting_stops_when_it_does_not_pay():
    assert plan(CPU, acceptance=0.02) == Plan()
    assert plan(Costs(CPU.steps, draft=0.03)) == Plan()


def test_a_stepwise_drafter_is_charged_for_each_depth():
    block = replace(GPU, draft=0.004)
    stepwise = replace(block, stepwise=True)
    assert plan(block, acceptance=0.8).expected == 32
    assert 0 < plan(stepwise, acceptance=0.8).rate < 0.7 * plan(block, acceptance=0.8).rate
    assert plan(stepwise, acceptance=0.8).expected < 32
    assert plan(replace(stepwise, draft=0.012), acceptance=0.8) == Plan()
    assert plan(replace(block, draft=0.012), acceptance=0.8) != Plan()


def test_rows_go_to_the_request_that_accepts_them():
    good, poor = choose_plans(
        CPU, [RequestStats(SpeculationOptions(), 0.9), RequestStats(SpeculationOptions(), 0.15)]
    )
    assert good.budget > 3
    assert poor.mode == "off"


def test_a_fixed_tree_counts_as_load():
    crowded = choose_plans(
        GPU,
        [
            RequestStats(SpeculationOptions("tree", 255), 0.6),
            RequestStats(SpeculationOptions(), 0.6),
        ],
    )[1]
    assert crowded.prices[0] > plan(GPU, requests=2).prices[0]


asked = strategies.builds(
    SpeculationOptions,
    strategies.sampled_from([None, "off", "chain", "tree"]),
    strategies.none() | strategies.integers(0, 255),
)
curves = strategies.lists(strategies.floats(1e-4, 1), min_size=2, max_size=6).map(
    lambda seconds: {2**index: each for index, each in enumerate(seconds)}
)


@given(
    curves,
    strategies.lists(
        strategies.builds(RequestStats, asked, strategies.floats(0, 1)),
        min_size=1,
        max_size=6,
    ),
)
def test_a_client_s_options_are_honoured_on_any_curve(curve, request_stats):
    for stats, chosen in zip(
        request_stats, choose_plans(Costs(curve, 0.001), request_stats), strict=True
    ):
        speculation = stats.speculation
        if speculation.mode == "off":
            assert chosen == Plan()
        elif speculation.mode:
            assert (chosen.mode, chosen.prices, chosen.wait_for_draft) == (
                speculation.mode,
                (),
                True,
            )
            assert (
                chosen.budget >= 1
                if speculation.budget is None
                else chosen.budget == speculation.budget
            )
        else:
            assert (
                len(chosen.prices)
                == chosen.budget
                <= (255 if speculation.budget is None else speculation.budget)
            )
            assert list(chosen.prices) == sorted(chosen.prices)


def test_a_useless_drafter_is_dropped_and_later_tried_again():
    seen, modes = Acceptance(fade=0.97), []
    for _ in range(300):
        modes.append(
            plan(Costs(CPU.steps, draft=0.002), acceptance=seen.estimate(EXPECTED_ACCEPTANCE)).mode
        )
        seen.observe(Round(modes[-1], 0, 0, [], [-1], accepted=0, missed=modes[-1] != "off"))
    assert modes[0] != "off"
    assert 0 < sum(mode != "off" for mode in modes[100:]) < 100


def test_waiting_requests_get_no_rows():
    request_stats = {name: RequestStats(SpeculationOptions(), 0.6) for name in "abc"}
    assert plan_load(Load(CPU, request_stats, 1, 0.6)).by_request == {"a": plan(CPU)}


def test_a_drafter_that_is_always_late_is_dropped():
    seen = Acceptance(fade=0.97)
    for _ in range(60):
        seen.observe(Round("off", 0, 0, [], [-1], accepted=0, missed=True))
    assert plan(Costs(CPU.steps, draft=0.003), acceptance=seen.estimate()) == Plan()


def test_a_new_router_admits_ignorance_and_a_silent_replica_is_forgotten(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(router, "time", clock)
    now = 0
    central, replica = Router(), Replica("drafter", "d", "node", 1, 0)
    now = 4
    asyncio.run(central.report(replica))
    assert asyncio.run(central.replicas()) is None
    now = 6
    assert asyncio.run(central.replicas()) == [replica]
    now = 10
    assert asyncio.run(central.replicas()) == []


def test_one_replica_gets_all_three_modes():
    request_stats = [
        RequestStats(SpeculationOptions(), acceptance) for acceptance in (0.97, 0.6, 0.05)
    ]
    modes = ([each.mode for each in choose_plans(GPU, request_stats * n)[:3]] for n in range(1, 14))
    assert ["chain", "tree", "off"] in modes


def test_a_long_context_makes_rows_dearer():
    costs = replace(CPU, per_key=1e-6)
    short, long = (
        choose_plans(costs, [RequestStats(SpeculationOptions(), 0.6, n)])[0] for n in (100, 7000)
    )
    assert short.budget > long.budget
    assert not long.prices or short.prices[0] < long.prices[0]


def test_overlap_is_chosen_when_drafting_costs_more_than_reading_the_weights_twice():
    request_stats, remote = (
        [RequestStats(SpeculationOptions("tree", 15), 0.8)] * 32,
        replace(GPU, parallel=True),
    )
    assert allocate(replace(remote, draft=0.0005), request_stats).overlap
    assert not allocate(remote, request_stats[:4]).overlap


def test_a_request_follows_its_prefix_unless_that_target_is_overloaded():
    def chosen(requests):
        return choose_target(
            {
                "idle": Candidate(1, 8, set()),
                "part": Candidate(2, 8, {b"1"}),
                "most": Candidate(requests, 8, {b"1", b"2"}),
            },
            [b"1", b"2", b"3"],
        )

    assert [chosen(3), chosen(4)] == ["most", "part"]


def test_the_router_spreads_a_burst_and_avoids_whom_it_is_told_to():
    async def route():
        central = Router()
        for name in "abc":
            replica = Replica("target", name, "node", 1, 0, ready=name != "c")
            await central.plan(replica, Load(CPU, {}, 8, 0.6))
        return [await central.route([], avoid) for avoid in ("", "", "", "", "a", "a", "ab")]

    assert asyncio.run(route()) == [*"ababbb", None]


def rate_of(costs, request_stats, counts):
    """The plain reference: one round, added up a node at a time."""
    trees = [
        node_values(each.acceptance, True, n) for each, n in zip(request_stats, counts, strict=True)
    ]
    drafting = sum(map(bool, counts))
    keys = sum((1 + n) * each.context for each, n in zip(request_stats, counts, strict=True))
    work = Work(len(counts) + sum(counts), keys, drafting, min(drafting, 1))
    return (len(counts) + sum(map(sum, trees))) / costs.round(work)


@given(
    strategies.lists(strategies.integers(5, 85), min_size=1, max_size=3),
    strategies.floats(0, 0.004),
    strategies.floats(0, 0.004),
)
def test_the_allocation_is_near_the_best_of_all(percents, draft, draft_pass):
    costs = replace(CPU, draft=draft, draft_pass=draft_pass, per_key=1e-7)
    request_stats = [RequestStats(SpeculationOptions(), each / 100, 500) for each in percents]
    chosen = allocate(costs, request_stats)
    assert chosen.rate == pytest.approx(rate_of(costs, request_stats, chosen.counts))
    every = itertools.product(range(6), repeat=len(percents))
    assert chosen.rate >= 0.97 * max(rate_of(costs, request_stats, counts) for counts in every)


@pytest.mark.parametrize("requests", [36, 48, 64, 100])
def test_a_newcomer_to_a_large_batch_gets_nearly_the_plan_that_a_search_would(requests):
    stats = [RequestStats(SpeculationOptions("chain", 1), 0.8)]
    stats += [RequestStats(SpeculationOptions(), 0.31 + n % 12 / 20) for n in range(requests)]
    plans = plan_load(Load(GPU, {str(n): each for n, each in enumerate(stats)}, 64, 0.8))
    searched = choose_plans(GPU, [*stats[:63], RequestStats(SpeculationOptions(), 0.8)])[-1]
    assert plans.newcomer.expected == pytest.approx(searched.expected, abs=1)
    assert plans.newcomer.expected > 1
    assert list(plans.by_request.values()) == choose_plans(GPU, stats[:64])


def test_drafting_is_found_beyond_a_dip():
    """The first node of each request does not repay its draft, and the later ones do."""
    request_stats = [RequestStats(SpeculationOptions(), 0.95)] * 4
    assert min(allocate(replace(GPU, draft=0.012), request_stats).counts) > 8


def test_a_shared_drafter_drafts_for_the_best_requests_or_less_deeply():
    request_stats = [RequestStats(SpeculationOptions(), 0.6 + n / 100) for n in range(32)]
    block = replace(GPU, draft=1e-4, draft_pass=5e-4, parallel=True)
    alone, shared = (allocate(replace(block, sharers=n), request_stats).counts for n in (1, 16))
    assert 0 < sum(map(bool, shared)) < sum(map(bool, alone))
    assert shared == sorted(shared)
    stepwise = replace(block, stepwise=True)
    alone, shared = (allocate(replace(stepwise, sharers=n), request_stats).counts for n in (1, 16))
    assert 0 < sum(shared) < sum(alone)


@pytest.mark.parametrize(("targets", "drafters"), [(1, 4), (8, 2), (7, 3), (16, 6), (3, 3)])
def test_targets_share_the_drafters_evenly_and_have_few_each(targets, drafters):
    homes = [home_drafters(each, targets, range(drafters)) for each in range(targets)]
    loads = [sum(its.count(drafter) for its in homes) for drafter in range(drafters)]
    assert max(loads) - min(loads) <= 1
    assert max(len(set(its)) for its in homes) <= -(-drafters // targets) + 1


def test_the_router_prices_and_hands_out_the_drafters_that_it_hears_from(monkeypatch):
    monkeypatch.setattr(router, "_CENSUS_SECONDS", -1)
    stats = {str(n): RequestStats(SpeculationOptions(), 0.8) for n in range(16)}
    load = Load(replace(GPU, draft=2e-4, parallel=True), stats, 64, 0.8)

    async def last_plans(targets):
        central = Router()
        for name in "ab":
            await central.report(Replica("drafter", name, "node", 1, 0))
        await central.report(Replica("drafter", "c", "node", 1, 0, fit=router.Fit(features="new")))
        for n in range(targets):
            plans = await central.plan(Replica("target", f"{n:03}", "node", 1, 16), load)
        return plans

    few, many = asyncio.run(last_plans(2)), asyncio.run(last_plans(100))
    assert few == replace(plan_load(load), drafters=["b"] * 8, pause=0.004)
    assert many == replace(plan_load(load, sharers=50), drafters=["b"] * 8, pause=0.2)
    assert few.by_request != many.by_request
