"""The line that a target fits to its drafter's times."""

import pytest

from paceline_workers.draft_costs import DraftBatch, DraftCosts


def test_it_tells_the_cost_of_a_pass_from_that_of_a_request():
    costs = DraftCosts()
    for size in [1, 4, 9, 2] * 100:
        costs.observe([3] * size, 3 * (0.002 + 0.0005 * size), DraftBatch())
    assert costs.line() == pytest.approx((0.002, 0.0005), rel=0.05)


def test_a_queue_at_a_shared_drafter_is_not_its_own_time():
    costs = DraftCosts()
    for size in [8, 40] * 200:
        costs.observe([1, 1], 0.025, DraftBatch(0.001 + 0.0001 * size, [size]))
    assert costs.line() == pytest.approx((0.001, 0.0001), rel=0.05)


def test_a_slow_spell_fades_while_nothing_drafts():
    costs = DraftCosts()
    assert costs.line() == (0, 0)
    for passes in [[1]] * 200 + [[]] * 1000:
        costs.observe(passes, 1.0, DraftBatch())
    assert 0 < sum(costs.line()) < 0.06
