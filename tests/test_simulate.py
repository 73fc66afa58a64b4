"""The simulation against what can be worked out by hand."""

import pytest

from paceline.router.policy import node_values
from tools import simulate


def test_acceptance_gives_the_published_tokens_a_round():
    assert 1 + sum(node_values(simulate.ACCEPTANCE, False, 15)) == pytest.approx(8.0, abs=0.05)


def test_one_request_takes_a_draft_and_a_step_for_each_round():
    seconds = simulate.drafting_seconds(1) + simulate.TARGET.seconds(16, 1)
    assert simulate.simulate(1, 1, 0)[0] == pytest.approx(8.0 / seconds, rel=0.02)
    speed, busy, gbits = simulate.simulate(1, 1, 1)
    assert 0.95 < speed * seconds / 8.0 < 1
    assert busy == pytest.approx(simulate.drafting_seconds(1) / seconds, rel=0.05)
    assert gbits == pytest.approx(speed * simulate.FEATURE_BYTES * 8e-9, rel=0.01)
