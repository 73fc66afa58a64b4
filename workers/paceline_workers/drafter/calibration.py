"""From a drafter's own probabilities to chances of acceptance, learnt as it runs.

The tokens that a request gains next show whether each guess along their path was right. A small
logistic model predicts that from the best guess's probability and the confidence head's.
"""

import math
from operator import mul

from paceline_workers.drafter.guesses import Guesses

Evidence = tuple[float, float, float]

_RATE = 0.01


def _log_odds(chance: float) -> float:
    chance = min(max(chance, 1e-3), 1 - 1e-3)
    return math.log(chance / (1 - chance))


def evidence(guesses: Guesses, confidence: float | None) -> Evidence:
    return _log_odds(guesses.chances[0]), 0.0 if confidence is None else _log_odds(confidence), 1.0


class Calibration:
    def __init__(self) -> None:
        self._weights = [1.0, 0.0, 0.0]  # At first the drafter is believed.

    def chance(self, seen: Evidence) -> float:
        score = sum(map(mul, self._weights, seen))
        return 1 / (1 + math.exp(-min(max(score, -10), 10)))

    def learn(self, seen: Evidence, right: bool) -> None:
        step = _RATE * (right - self.chance(seen))
        self._weights = [w + step * value for w, value in zip(self._weights, seen, strict=True)]

    def apply(self, guesses: Guesses, seen: Evidence) -> Guesses:
        """The others never rise, nor pass the best, nor claim more than it leaves."""
        best, raw = self.chance(seen), min(max(guesses.chances[0], 1e-30), 1 - 1e-6)
        scale = min(1.0, best / raw, (1 - best) / (1 - raw))
        return Guesses(guesses.tokens, [best, *[scale * each for each in guesses.chances[1:]]])
