"""The policy: a pure function from costs and acceptance to plans.

A drafted node is worth its chance of being accepted, in tokens. It costs the time that one more
row adds to the step, in which the whole batch could have made tokens at its present rate. That
product is the row's price, and a request drafts while its nodes are worth theirs. The drafter's
time is priced alike, at the rate of all the targets that it keeps waiting.
"""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from paceline.router.costs import Array, Costs, Work
from paceline_workers.requests import MAX_BUDGET, Mode, Plan

MAX_CHOSEN_BUDGET = 32
# When a guess is wrong, how often the next guess in line is right.
_RUNNER_UP = 0.35
# Rounds differ. The drafter can tell easy ones, where a miss is this much rarer than on average...
_EASY_ROUND = 0.25
# ...from doubtful ones, where a second guess is this much likelier to be right.
_DOUBTFUL_ROUND = 1.5
# The prices that are tried for a row. At the first, a request drafts one node.
_PRICES = np.array([*np.geomspace(1, 0.015, 39), 0])
_ACCEPTANCE_LEVELS = 200
_PLAIN = Plan()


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

    @property
    def trees(self) -> Array:
        """At each price: the nodes of its draft, their expected tokens, and its depth."""
        level = round(self.acceptance * _ACCEPTANCE_LEVELS)
        return _trees(self.speculation.mode, self.speculation.budget, level)


class Allocation(NamedTuple):
    """An average round."""

    counts: list[int]
    """Each request's drafts."""
    rows: int
    rate: float
    """Tokens a second."""
    price: float
    """The least chance of a node that is drafted."""
    overlap: bool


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


def allocate(costs: Costs, request_stats: Sequence[RequestStats]) -> Allocation:
    """The drafts that give a replica the most tokens a second.

    It tries every price of a row (the columns) with every number of drafting requests (the
    rows). Those that must draft go first, and then those that accept most.
    """
    trees = np.array([each.trees for each in request_stats])
    forced = np.array([each.speculation.mode is not None for each in request_stats])
    costs = replace(costs, patient=True) if forced.any() else costs
    order = np.lexsort((-trees[:, 1, 0], ~forced))
    contexts = np.array([request_stats[index].context for index in order], float)[:, None]
    nodes, gains, depths = trees[order].transpose(1, 0, 2)
    passes = depths if costs.stepwise else np.minimum(depths, 1)

    def summed(each: Array, by: np.ufunc = np.add) -> Array:
        total = np.zeros((len(each) + 1, each.shape[1]))
        by.accumulate(each, out=total[1:])
        return total

    size, all_keys = len(request_stats), contexts.sum()
    rows, keys = size + summed(nodes), all_keys + summed(nodes * contexts)
    work, tokens = Work(rows, keys, summed(passes), summed(passes, np.maximum)), summed(gains)
    rates = [(size + tokens) / costs.round(work)]
    if costs.parallel:  # Requests without drafts are in both halves.
        drafting = nodes[:, :1] > 0
        plain, plain_keys = size - summed(drafting), all_keys - summed(drafting * contexts)
        seconds = costs.overlapped(work._replace(rows=rows + plain, keys=keys + plain_keys))
        rates.append((size - plain > 1) * (size + plain + tokens) / seconds)
    least = forced.sum()
    allowed = np.array(rates)[:, least:]
    overlap, extra, price = best = np.unravel_index(allowed.argmax(), allowed.shape)
    counts = np.zeros(size, int)
    counts[order[: least + extra]] = nodes[: least + extra, price]
    rate, total = float(allowed[best]), size + int(counts.sum())
    return Allocation(counts.tolist(), total, rate, _PRICES[price], bool(overlap))


def choose_plans(
    costs: Costs, request_stats: Sequence[RequestStats], allocation: Allocation
) -> list[Plan]:
    """Each leaves room for an easy round, and lets the prices stop the drafter in the others."""
    counts, rows, rate, price, overlap = allocation
    own, ranks = np.array(counts)[:, None], np.arange(MAX_CHOSEN_BUDGET + 1)
    steps = costs.step((rows - own) / (1 + overlap) + ranks)
    attending = costs.per_key * np.array([each.context for each in request_stats])[:, None]
    prices = np.maximum.accumulate((np.diff(steps) + attending) * rate, axis=1)
    # Rows that are verified while the drafter is the slower part cost less than their time.
    prices = np.where(ranks[1:] <= own, np.minimum(prices, price), prices)
    misses = 1 - np.array([each.acceptance for each in request_stats])[:, None]
    easy = (1 - _EASY_ROUND * misses) ** ranks[1:]
    budgets = np.maximum(counts, (easy > prices).sum(axis=1)).tolist()
    branches_pay = (_DOUBTFUL_ROUND * _RUNNER_UP * misses[:, 0] > prices[:, 1]).tolist()

    def plan(index: int, speculation: SpeculationOptions) -> Plan:
        if speculation.mode:
            return speculation.constrain(Plan(budget=counts[index]))
        if not counts[index]:
            return _PLAIN
        budget = min(budgets[index], speculation.budget or MAX_CHOSEN_BUDGET)
        mode: Mode = "tree" if budget > 1 and branches_pay[index] else "chain"
        asked = tuple(prices[index, :budget].tolist())
        return Plan(mode, budget, asked, expected=counts[index], rate=rate * costs.sharers)

    return [plan(index, each.speculation) for index, each in enumerate(request_stats)]


@lru_cache(8192)
def _trees(mode: Mode | None, budget: int | None, level: int) -> Array:
    """Its key has no dataclass, which would be hashed and compared in Python."""
    acceptance, speculation = level / _ACCEPTANCE_LEVELS, SpeculationOptions(mode, budget)
    if mode == "off" or budget == 0:
        return np.zeros((3, len(_PRICES)))
    limit = budget if budget and speculation.fixed else min(budget or MAX_BUDGET, MAX_CHOSEN_BUDGET)
    values = np.array(node_values(acceptance, mode != "chain", limit))
    nodes = (values[:, None] >= _PRICES).sum(axis=0).clip(limit if speculation.fixed else 1)
    spine = np.cumprod(np.full(limit, acceptance))
    depths = (spine[:, None] >= values[nodes - 1]).sum(axis=0).clip(1, nodes)
    return np.array([nodes, values.cumsum()[nodes - 1], depths])
