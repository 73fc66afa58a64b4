"""Measuring what a step costs on this machine."""

import time

import torch

from paceline_kernels.layout import Segment, chain, pages_for
from paceline_workers.requests import Sampling
from paceline_workers.target.verifier import Job, Verifier

_CONTEXT = 128
_MAX_ROWS = 256
_PASSES = 4
_PATIENCE_SECONDS = 5.0  # A large model on a CPU gets fewer passes.


@torch.inference_mode()
def measure_step_costs(verifier: Verifier) -> dict[int, float]:
    """Seconds for a step of 1, 2, 4... rows, until rows cost in proportion. Overwrites the cache.

    Each figure is the least of a few interleaved tries, since other processes start at this time.
    """
    model = verifier.model
    pages = range(min(model.pages, pages_for(_CONTEXT + _MAX_ROWS)))
    context = min(_CONTEXT, model.positions - 2)

    def seconds(segment: Segment) -> float:
        # Different tokens, since they reach different experts.
        tokens = [row * 97 % model.config.vocab_size for row in range(len(segment.parents))]
        began = time.perf_counter()
        verifier.verify([Job(tokens, segment, Sampling())])
        return time.perf_counter() - began

    def fan(rows: int) -> float:
        return seconds(Segment(pages, context, [-1] + [0] * (rows - 1), settled=rows == 1))

    seconds(Segment(pages, 0, chain(context + 1), settled=True))
    costs = {1: fan(1)}
    while (rows := 2 * max(costs)) <= _MAX_ROWS and (rows <= 16 or costs[rows // 2] < 3 * costs[1]):
        costs[rows] = fan(rows)
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for _ in range(_PASSES):
        # The first few rows decide most plans and are quick to time, so they get more tries.
        for rows in [*costs, *list(costs)[:4]]:
            costs[rows] = min(costs[rows], fan(rows))
        if time.monotonic() > deadline:
            break
    return lower_hull(costs)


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
