"""DDTree: the `budget` likeliest paths, found best first. A chain is the same without siblings."""

from collections.abc import Callable
from heapq import heappop, heappush

from paceline_workers.drafter.guesses import Guesses, Path
from paceline_workers.link.messages import Ask, Draft

Source = Callable[[Path, float, float], Guesses]
"""Given a node's path and reach, and the price that a child's reach must meet."""


def grow_tree(source: Source, ask: Ask) -> Draft:
    """A node's reach is the product of the chances on its path, each given its own ancestors."""
    paths: list[Path] = [()]
    reaches, parents = [1.0], [-1]
    # Nodes that may be taken next: minus the reach, the ranks on the path, the parent, its guesses.
    frontier: list[tuple[float, tuple[int, ...], int, Guesses]] = []

    def offer(parent: int, above: tuple[int, ...], rank: int, guesses: Guesses) -> None:
        if rank < len(guesses.chances) and (chance := guesses.chances[rank]) > 0:
            heappush(frontier, (-reaches[parent] * chance, (*above, rank), parent, guesses))

    ranks: tuple[int, ...] = ()
    for price in ask.prices or [0.0] * ask.budget:
        if len(ranks) < ask.max_depth and reaches[-1] >= price:
            offer(len(paths) - 1, ranks, 0, source(paths[-1], reaches[-1], price))
        if not frontier or -frontier[0][0] < price:
            break
        cost, ranks, parent, guesses = heappop(frontier)
        paths.append((*paths[parent], guesses.tokens[ranks[-1]]))
        reaches.append(-cost)
        parents.append(parent)
        if ask.branching:
            offer(parent, ranks[:-1], ranks[-1] + 1, guesses)
    return Draft([path[-1] for path in paths[1:]], parents)
