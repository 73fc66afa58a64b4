"""How long a replica's work takes. Each argument may be an array, to cost many plans at once."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from paceline_workers.draft_costs import MIN_DRAFT_TIMEOUT_SECONDS

Array = NDArray[np.float64]

# Two halves are never quite even, and may share their cores.
_OVERLAP_MARGIN = 1.05
_OF_THE_TIMEOUT = 0.8  # Drafts vary, so a plan leaves them some slack.
_FAR_ROWS = 2**20


class Work(NamedTuple):
    """What a round of some requests holds."""

    rows: Array
    keys: Array
    """Summed over the rows, the positions that they attend to."""
    drafts: Array
    """Summed over the drafter's passes, the requests in each."""
    passes: Array


@dataclass(frozen=True)
class Costs:
    steps: Mapping[int, float]
    """Seconds for a step of so many rows, at two or more sizes starting with 1."""
    draft: float
    """Seconds that each request adds to a pass of the drafter."""
    per_key: float = 0.0
    """Seconds that a row adds for each position of its request's context."""
    parallel: bool = False
    """Whether the drafter can work while the target does."""
    stepwise: bool = False
    """Whether each depth of a draft takes a pass."""
    draft_pass: float = 0.0
    """Seconds that a pass of the drafter takes whatever it holds."""
    sharers: float = 1.0
    """How many targets with this load a drafter serves."""
    patient: bool = False
    """Whether the target waits for a remote drafter however long it takes."""

    def round(self, work: Work) -> Array:
        """Seconds to draft and then verify.

        Other targets are taken to draft as this one does, and a draft gets the share of the
        drafter's time that they leave: round = verifying + own / (1 - others / round).
        """
        verifying = self.step(work.rows) + work.keys * self.per_key
        own = work.passes * self._pass + work.drafts * self.draft
        others = (self.sharers - 1) * self.draft * work.drafts
        half = (verifying + own + others) / 2
        seconds = half + np.sqrt(np.maximum(half * half - verifying * others, 0))
        return self._unless_late(seconds, seconds - verifying, verifying)

    def overlapped(self, work: Work) -> Array:
        """Seconds for two halves, each drafted for while the other is verified."""
        verifying = 2 * self.step(work.rows / 2) + work.keys * self.per_key
        drafting = 2 * work.passes * self._pass + work.drafts * self.draft * self.sharers
        seconds = _OVERLAP_MARGIN * np.maximum(verifying, drafting)
        return self._unless_late(seconds, drafting / 2, verifying / 2)  # The first half waits.

    def step(self, rows: Array) -> Array:
        """Piecewise linear, and continuing the last piece."""
        return np.interp(rows, *self._curve)

    def _unless_late(self, seconds: Array, wait: Array, step: Array) -> Array:
        """Infinite where the target would wait for the drafts, and then go on without them."""
        if self.patient or not self.parallel:
            return seconds
        timeout = np.maximum(MIN_DRAFT_TIMEOUT_SECONDS, step)
        return np.where(wait < _OF_THE_TIMEOUT * timeout, seconds, np.inf)

    @property
    def _pass(self) -> float:
        """A message to a shared drafter first waits for the batch that is running."""
        return self.draft_pass * (2 - 1 / self.sharers)

    @cached_property
    def _curve(self) -> tuple[Array, Array]:
        sizes = sorted(self.steps)
        seconds = np.maximum.accumulate([self.steps[size] for size in sizes])
        slope = (seconds[-1] - seconds[-2]) / (sizes[-1] - sizes[-2])
        far = seconds[-1] + slope * _FAR_ROWS
        return np.array([*sizes, sizes[-1] + _FAR_ROWS], float), np.append(seconds, far)
