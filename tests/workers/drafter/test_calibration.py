import random

import pytest

from paceline_workers.drafter.calibration import Calibration, evidence
from paceline_workers.drafter.guesses import Guesses


def seen(chance, confidence=None):
    return evidence(Guesses([1], [chance]), confidence)


def test_an_overconfident_drafter_is_marked_down():
    calibration, chance = Calibration(), random.Random(0)
    assert calibration.chance(seen(0.9)) == pytest.approx(0.9)
    for _ in range(2000):
        calibration.learn(seen(0.9), chance.random() < 0.4)
    assert calibration.chance(seen(0.9)) == pytest.approx(0.4, abs=0.1)
    guesses = calibration.apply(Guesses([1, 2], [0.9, 0.08]), seen(0.9))
    assert guesses.chances[1] < guesses.chances[0] < 0.5


def test_a_confidence_head_that_knows_better_is_believed():
    calibration, chance = Calibration(), random.Random(0)
    for _ in range(3000):
        truth = chance.choice([0.1, 0.9])
        calibration.learn(seen(0.5, truth), chance.random() < truth)
    learnt = [calibration.chance(seen(0.5, truth)) for truth in (0.1, 0.9)]
    assert learnt == pytest.approx([0.1, 0.9], abs=0.07)
