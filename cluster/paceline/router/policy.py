"""The policy: a pure function from costs and acceptance to plans.

A drafted node is worth its chance of being accepted, in tokens. It costs the time that one more
row adds to the step, in which the whole batch could have made tokens at its present rate. That
product is the row's price, and a request drafts while its nodes are worth theirs.
"""

import heapq
import math
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise
from typing import NamedTuple

from paceline_workers.requests import Mode, Plan

MAX_CHOSEN_BUDGET = 32
# When a guess is wrong, how often the next guess in line is right.
_RUNNER_UP = 0.35
# Rounds differ. The drafter can tell easy ones, where a miss is this much rarer than on average...
_EASY_ROUND = 0.25
# ...from doubtful ones, where a second guess is this much likelier to be right.
_DOUBTFUL_ROUND = 1.5
# Two halves are never quite even, and may share their cores.
_OVERLAP_MARGIN = 1.05


@dataclass(frozen=True)
class SpeculationOptions:
    """What a client asked for. The router decides whatever is None."""

    mode: Mode | None = None
    budget: int | None = None
    """Exact with a mode; without one, an upper limit."""

    @property
    def fixed(self) -> bool:
        return self.mode == "off" or (self.mode is not None and self.budget is not None)

    def constrain(self, plan: Plan) -> Plan:
        """The nearest plan that honours these options."""
        if self.mode == "off":
            return Plan()
        if self.mode is not None:
            budget = max(plan.budget, 1) if self.budget is None else self.budget
            return Plan(self.mode, budget, wait_for_draft=True)
        budget = plan.budget if self.budget is None else min(plan.budget, self.budget)
        return replace(plan, budget=budget, prices=plan.prices[:budget]) if budget else Plan()


@dataclass(frozen=True)
class RequestStats:
    speculation: SpeculationOptions
    acceptance: float
    """The chance that the best draft after an accepted token is accepted too."""
    context: int = 0


class Work(NamedTuple):
    """What a round of every request holds."""

    rows: int
    keys: int
    """Summed over the rows, the positions that they attend to."""
    drafting: int = 0
    """Requests with drafts."""
    depths: int = 0
    """Summed over their trees."""

    def with_draft(self, context: int, first: bool, deeper: bool) -> "Work":
        return Work(self.rows + 1, self.keys + context, self.drafting + first, self.depths + deeper)


@dataclass(frozen=True)
class Costs:
    steps: Mapping[int, float]
    """Seconds for a step of so many rows, at two or more sizes starting with 1."""
    draft: float
    """Seconds that drafting for one request adds to a step."""
    per_key: float = 0.0
    """Seconds that a row adds for each position of its request's context."""
    parallel: bool = False
    """Whether the drafter can work while the target does."""
    stepwise: bool = False
    """Whether each depth of a draft takes `draft` again."""

    def round(self, work: Work) -> float:
        """Seconds for every request to have a turn, with overlap if that is quicker."""
        whole = self.step(work.rows) + work.keys * self.per_key + self._drafting(work)
        return min(whole, self.overlapped(work))

    def overlapped(self, work: Work) -> float:
        """Two steps of half the batch, each of which reads all the weights."""
        if not self.parallel or work.drafting < 2:
            return math.inf
        verifying = 2 * self.step(-(-work.rows // 2)) + work.keys * self.per_key
        return _OVERLAP_MARGIN * max(verifying, self._drafting(work))

    def _drafting(self, work: Work) -> float:
        return self.draft * (work.depths if self.stepwise else work.drafting)

    @cached_property
    def _curve(self) -> tuple[list[int], list[float]]:
        sizes = sorted(self.steps)
        return sizes, list(accumulate((self.steps[size] for size in sizes), max))

    def step(self, rows: int) -> float:
        """Piecewise linear, and continuing the last piece."""
        sizes, seconds = self._curve
        high = min(bisect_right(sizes, rows), len(sizes) - 1)
        slope = (seconds[high] - seconds[high - 1]) / (sizes[high] - sizes[high - 1])
        return seconds[high - 1] + slope * (rows - sizes[high - 1])


def node_values(acceptance: float, branching: bool, count: int) -> list[float]:
    """The expected chances of the best `count` nodes of a chain or a tree, best first."""
    values: list[float] = []
    frontier = [(-acceptance, (1 - acceptance) / max(acceptance, 1e-9) * _RUNNER_UP)]
    first_sibling = frontier[0][1]
    while len(values) < count:
        value, to_sibling = heapq.heappop(frontier)
        values.append(-value)
        heapq.heappush(frontier, (value * acceptance, first_sibling))
        if branching:
            heapq.heappush(frontier, (value * min(to_sibling, 0.5), 0.5))
    return values


def choose_plans(costs: Costs, request_stats: Sequence[RequestStats]) -> list[Plan]:
    """Plans for the requests that share a replica, to give it the most tokens per second."""
    counts, (rows, *_), rate = _share_rows(costs, request_stats)
    plans = []
    for stats, count in zip(request_stats, counts, strict=True):
        priced = stats.speculation.mode is None and count
        plan = (
            _priced_plan(costs, stats, count, rows - count, rate) if priced else Plan(budget=count)
        )
        plans.append(stats.speculation.constrain(plan))
    return plans


def overlap_pays(costs: Costs, request_stats: Sequence[RequestStats]) -> bool:
    work = _share_rows(costs, request_stats)[1]
    return costs.overlapped(work) == costs.round(work)


def _share_rows(
    costs: Costs, request_stats: Sequence[RequestStats]
) -> tuple[list[int], Work, float]:
    """The drafts for each request in an average round, their work, and the tokens per second."""
    counts, offers, tokens = [], [], float(len(request_stats))
    work = Work(len(request_stats), sum(stats.context for stats in request_stats))
    for index, stats in enumerate(request_stats):
        speculation = stats.speculation
        limit = (
            0
            if speculation.mode == "off"
            else MAX_CHOSEN_BUDGET
            if speculation.budget is None
            else speculation.budget
        )
        owed = limit if speculation.fixed else int(speculation.mode is not None)
        counts.append(owed)
        deepest = stats.acceptance  # The value of the node that would deepen the tree.
        for rank, value in enumerate(node_values(deepest, speculation.mode != "chain", limit)):
            if deeper := value == deepest:
                deepest *= stats.acceptance
            if rank < owed:
                work, tokens = work.with_draft(stats.context, not rank, deeper), tokens + value
            elif rank < MAX_CHOSEN_BUDGET:
                offers.append((value, index, deeper))

    best = (counts.copy(), work, tokens / costs.round(work))
    for value, index, deeper in sorted(offers, reverse=True):
        work = work.with_draft(request_stats[index].context, not counts[index], deeper)
        counts[index] += 1
        tokens += value
        rate = tokens / costs.round(work)
        if rate > best[2]:
            best = (counts.copy(), work, rate)
        elif rate < 0.7 * best[2]:
            break
    return best


def _priced_plan(
    costs: Costs, stats: RequestStats, count: int, other_rows: int, rate: float
) -> Plan:
    """Leave room for an easy round, and let the prices stop the drafter in the others."""
    attending = costs.per_key * stats.context
    steps = [costs.step(other_rows + n) + n * attending for n in range(MAX_CHOSEN_BUDGET + 1)]
    prices = list(accumulate(((after - before) * rate for before, after in pairwise(steps)), max))
    miss = 1 - stats.acceptance
    easy = node_values(1 - _EASY_ROUND * miss, branching=False, count=MAX_CHOSEN_BUDGET)
    budget = max(count, sum(value > price for value, price in zip(easy, prices, strict=True)))
    branches_pay = budget > 1 and _DOUBTFUL_ROUND * _RUNNER_UP * miss > prices[1]
    mode: Mode = "tree" if branches_pay else "chain"
    return Plan(mode, budget, tuple(prices[:budget]), expected=count, rate=rate)
