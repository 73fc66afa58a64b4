"""DDTree: the `budget` likeliest paths, found best first. A chain is the same without siblings."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from paceline_workers.link.messages import Ask, Draft

Path = tuple[int, ...]
"""The drafts between the anchor and a node."""


class Guess(NamedTuple):
    token: int
    log_chance: float


Source = Callable[[Path, float], Sequence[Guess]]
"""Guesses for the token after a path, likeliest first. Any below the given chance go unused."""


class _Frontier(NamedTuple):
    """A node that may be taken next. Sorts by score, then by ranks."""

    cost: float
    ranks: tuple[int, ...]
    parent: int
    siblings: Sequence[Guess]


def grow_tree(source: Source, ask: Ask) -> Draft:
    """A node's score is the sum of the log-chances on its path, each given its own ancestors."""
    paths: list[Path] = [()]
    costs, parents = [0.0], [-1]
    frontier: list[_Frontier] = []

    def offer(parent: int, ranks: tuple[int, ...], siblings: Sequence[Guess]) -> None:
        if ranks[-1] < len(siblings):
            cost = costs[parent] - siblings[ranks[-1]].log_chance
            heapq.heappush(frontier, _Frontier(cost, ranks, parent, siblings))

    ranks: tuple[int, ...] = ()
    for price in ask.prices or [0.0] * ask.budget:
        reach = math.exp(-costs[-1])
        if len(ranks) < ask.max_depth and reach >= price:
            offer(len(paths) - 1, (*ranks, 0), source(paths[-1], price and price / reach))
        if not frontier or math.exp(-frontier[0].cost) < price:
            break
        cost, ranks, parent, siblings = heapq.heappop(frontier)
        paths.append((*paths[parent], siblings[ranks[-1]].token))
        costs.append(cost)
        parents.append(parent)
        if ask.branching:
            offer(parent, (*ranks[:-1], ranks[-1] + 1), siblings)
    return Draft([path[-1] for path in paths[1:]], parents)
