import math
import random

import pytest

from paceline_workers.drafter.calibration import Calibration, evidence
from paceline_workers.drafter.tree import Guess


def seen(chance, confidence=None):
    return evidence([Guess(1, math.log(chance))], confidence)


def test_an_overconfident_drafter_is_marked_down():
    calibration, chance = Calibration(), random.Random(0)
    assert calibration.chance(seen(0.9)) == pytest.approx(0.9)
    for _ in range(2000):
        calibration.learn(seen(0.9), chance.random() < 0.4)
    assert calibration.chance(seen(0.9)) == pytest.approx(0.4, abs=0.1)
    guesses = calibration.apply([Guess(1, math.log(0.9)), Guess(2, math.log(0.08))], seen(0.9))
    assert guesses[1].log_chance < guesses[0].log_chance < math.log(0.5)


def test_a_confidence_head_that_knows_better_is_believed():
    calibration, chance = Calibration(), random.Random(0)
    for _ in range(3000):
        truth = chance.choice([0.1, 0.9])
        calibration.learn(seen(0.5, truth), chance.random() < truth)
    learnt = [calibration.chance(seen(0.5, truth)) for truth in (0.1, 0.9)]
    assert learnt == pytest.approx([0.1, 0.9], abs=0.07)
