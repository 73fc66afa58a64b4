import pytest

from paceline_kernels.layout import Segment
from paceline_workers.target.costs import StepCosts, lower_hull, measure_step_costs
from tests.support import target_engine


def test_the_hull_removes_noise_and_keeps_a_clean_curve():
    clean = {1: 8.0, 2: 8.0, 4: 10.0, 8: 16.0, 16: 28.0}
    assert lower_hull(clean) == pytest.approx(clean)
    assert lower_hull(clean | {1: 9.5, 8: 23.0}) == pytest.approx(clean)


def test_the_curve_doubles_its_rows_from_one():
    costs = measure_step_costs(target_engine().verifier).steps
    assert list(costs)[:5] == [1, 2, 4, 8, 16]
    assert all(seconds > 0 for seconds in costs.values())


def test_the_curve_follows_the_machine_and_learns_what_context_costs():
    costs = StepCosts({1: 0.01, 2: 0.01, 4: 0.012}, per_key=4e-7)
    for _ in range(3000):
        for context in (10, 8000):
            costs.observe([Segment([], context, [-1])], 0.02 + context * 1e-6)
    assert (costs.steps[1], costs.per_key) == pytest.approx((0.02, 1e-6), rel=0.1)
