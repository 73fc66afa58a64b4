"""What a step costs on this machine: measured at the start, and corrected by every step."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from paceline_kernels.layout import PAGE_SIZE, Segment, chain, pages_for
from paceline_workers.requests import Sampling
from paceline_workers.target.verifier import Job, Verifies

_CONTEXT = 128
_MAX_ROWS = 256
_PASSES = 4
_LONG_CONTEXT, _LONG_ROWS = 1024, 4
_RATE = 0.01
_TIME_LIMIT_SECONDS = 5.0  # A large model on a CPU gets fewer passes.


@dataclass
class StepCosts:
    steps: dict[int, float]
    """Seconds for so many rows, without their contexts."""
    per_key: float
    """Seconds for one row to attend to one more cached position."""

    def observe(self, segments: Sequence[Segment], seconds: float) -> None:
        """Each part moves by its share of the error, and all a little, since machines drift."""
        rows = sum(len(each.parents) for each in segments)
        attending = self.per_key * sum(len(each.parents) * each.cached for each in segments)
        sizes = list(self.steps)
        base = float(np.interp(rows, sizes, list(self.steps.values()))) * max(1, rows / sizes[-1])
        error = math.log(min(max(seconds / (base + attending), 0.7), 1.4))
        share = attending / (base + attending)
        nearness = (max(0.0, 1 - abs(math.log2(min(rows, sizes[-1]) / size))) for size in sizes)
        self.steps = {
            size: self.steps[size] * math.exp(error * _RATE * (1 + near * (1 - share)))
            for size, near in zip(sizes, nearness, strict=True)
        }
        self.per_key *= math.exp(error * _RATE * (1 + 6 * share))


@torch.inference_mode()
def measure_step_costs(verifier: Verifies) -> StepCosts:
    """Seconds for a step of 1, 2, 4... rows, until rows cost in proportion. Overwrites the cache.

    Each figure is the least of a few interleaved tries, since other processes start at this time.
    """
    model = verifier.model
    pages = range(min(model.pages, pages_for(_CONTEXT + _MAX_ROWS)))
    repeated = [*pages[: pages_for(_CONTEXT)]] * 9  # A long context, without computing one.
    context = min(_CONTEXT, model.positions - 2)

    def seconds(segment: Segment) -> float:
        # Different tokens, since they reach different experts.
        tokens = [row * 97 % model.config.vocab_size for row in range(len(segment.parents))]
        began = time.perf_counter()
        verifier.verify([Job(tokens, segment, Sampling())])
        return time.perf_counter() - began

    def fan(rows: int) -> float:
        return seconds(Segment(pages, context, [-1] + [0] * (rows - 1), settled=rows == 1))

    if model.backend.asynchronous and model.backend.device.type == "cpu":
        # Triton's interpreter would take hours over this. One step is timed, and the rest guessed.
        one = seconds(Segment(pages, 0, chain(1), settled=True))
        return StepCosts({2**n: one * (1 + 2**n / 32) for n in range(5)}, one * 1e-5)
    seconds(Segment(pages, 0, chain(context + 1), settled=True))
    costs = {1: fan(1)}
    while (rows := 2 * max(costs)) <= _MAX_ROWS and (rows <= 16 or costs[rows // 2] < 3 * costs[1]):
        costs[rows] = fan(rows)
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    for _ in range(_PASSES):
        # The first few rows decide most plans and are quick to time, so they get more tries.
        for rows in [*costs, *list(costs)[:4]]:
            costs[rows] = min(costs[rows], fan(rows))
        if time.monotonic() > deadline:
            break
    long = min(_LONG_CONTEXT, model.positions - 2, len(repeated) * PAGE_SIZE)
    far = Segment([*repeated[: pages_for(long)], pages[-1]], long, [-1] + [0] * (_LONG_ROWS - 1))
    extra = min(seconds(far) for _ in range(3)) - costs[_LONG_ROWS]
    per_key = max(extra, 0.01 * costs[1]) / (_LONG_ROWS * _LONG_CONTEXT)
    hull = lower_hull(costs)
    return StepCosts(
        {rows: max(cost - per_key * rows * context, cost / 2) for rows, cost in hull.items()},
        per_key,
    )


def lower_hull(costs: dict[int, float]) -> dict[int, float]:
    """The highest rising, convex curve under the measurements. Noise only ever adds time."""
    points = [(rows, min(cost for more, cost in costs.items() if more >= rows)) for rows in costs]
    return {
        rows: min(
            low + (high - low) * (rows - before) / max(after - before, 1)
            for before, low in points
            for after, high in points
            if before <= rows <= after
        )
        for rows in costs
    }
