"""The policy on made-up machines, and the router's memory."""

import asyncio
from dataclasses import replace
from types import SimpleNamespace

from hypothesis import given, strategies

from paceline.router import router
from paceline.router.acceptance import EXPECTED_ACCEPTANCE, Acceptance
from paceline.router.affinity import Candidate, choose_target
from paceline.router.policy import (
    Costs,
    RequestStats,
    SpeculationOptions,
    choose_plans,
    overlap_pays,
)
from paceline.router.router import Load, Replica, Router, plan_load
from paceline_workers.requests import Plan, Round

CPU = Costs({1: 0.0086, 2: 0.0088, 4: 0.0102, 8: 0.0156, 16: 0.0267, 32: 0.052}, draft=0.001)
GPU = Costs({1: 0.010, 64: 0.0105, 128: 0.012, 256: 0.022}, draft=0.00002)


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
    assert overlap_pays(replace(remote, draft=0.0005), request_stats)
    assert not overlap_pays(remote, request_stats[:4])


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
