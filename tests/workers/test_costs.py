import pytest

from paceline_workers.target.costs import lower_hull, measure_step_costs
from tests.support import target_engine


def test_the_hull_removes_noise_and_keeps_a_clean_curve():
    clean = {1: 8.0, 2: 8.0, 4: 10.0, 8: 16.0, 16: 28.0}
    assert lower_hull(clean) == pytest.approx(clean)
    assert lower_hull(clean | {1: 9.5, 8: 23.0}) == pytest.approx(clean)


def test_the_curve_doubles_its_rows_from_one():
    costs = measure_step_costs(target_engine().verifier)
    assert list(costs)[:5] == [1, 2, 4, 8, 16]
    assert all(seconds > 0 for seconds in costs.values())
