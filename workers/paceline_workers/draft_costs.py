"""What a pass of the drafter costs a target: a line, fitted to the recent rounds."""

from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

_RATE = 0.02
_IDLE_FADE = 0.997  # So that a slow spell cannot turn drafting off for good.
# Until passes differ by this share of their size, one is taken to cost as much as a few requests.
_PRIOR_SPREAD, _PRIOR_REQUESTS = 0.15, 4
MIN_DRAFT_TIMEOUT_SECONDS = 0.025


def draft_timeout(step_seconds: float) -> float:
    """How long a request in `auto` waits for its draft."""
    return max(MIN_DRAFT_TIMEOUT_SECONDS, step_seconds)


class DraftBatch(NamedTuple):
    seconds: float = 0.0
    shared: Sequence[int] = ()
    """If it held other targets' requests too, the requests in each of its passes."""


class DraftCosts:
    """It starts from nothing, so that a drafter is tried before it is judged."""

    def __init__(self) -> None:
        self._moments = np.zeros(5)

    def observe(self, passes: Sequence[int], waited: float, last: DraftBatch) -> None:
        """After each step, with the passes that each of its drafts took.

        The router needs the drafter's own time, which overlap or a timeout hides, and a queue
        adds to.
        """
        if not passes:
            self._moments *= _IDLE_FADE
            return
        if last.shared:
            size, seconds = fmean(last.shared), last.seconds / len(last.shared)
        else:
            size = sum(passes) / max(passes)
            seconds = max(waited, last.seconds) / max(passes)
        seen = np.array([1, size, size**2, seconds, size * seconds])
        self._moments += _RATE * (seen - self._moments)

    def line(self) -> tuple[float, float]:
        """Seconds for a pass, and for each request in it."""
        if (weight := float(self._moments[0])) < 1e-9:
            return 0.0, 0.0
        size, square, seconds, product = (self._moments[1:] / weight).tolist()
        prior, guess = (_PRIOR_SPREAD * size) ** 2, seconds / (size + min(size, _PRIOR_REQUESTS))
        slope = (product - size * seconds + prior * guess) / (square - size**2 + prior)
        slope = min(max(slope, 0.0), seconds / size)
        return weight * (seconds - slope * size), weight * slope
