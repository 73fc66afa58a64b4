"""Drafting ahead: while a tree is verified, the drafter grows those after its likeliest verdicts.

A verdict is a path of the tree and then one token outside it. The work is kept as guesses by path,
so the next tree is still chosen under its own prices, and is the one that would have been drafted.
"""

from collections.abc import Callable, Iterator, Mapping
from heapq import nlargest

from paceline_workers.drafter.guesses import Guesses, Path
from paceline_workers.drafter.proposer import Guesser, Proposer, Sought
from paceline_workers.link.messages import Draft


def paths_of(draft: Draft) -> list[Path]:
    paths: list[Path] = [()]
    for token, parent in zip(draft.tokens, draft.parents[1:], strict=True):
        paths.append((*paths[parent], token))
    return paths


def likeliest_verdicts(tree: Mapping[Path, Guesses], count: int) -> dict[Path, float]:
    """With their chances, best first. `tree` has what follows each node, parents first."""
    reaches: dict[Path, float] = {(): 1.0}
    for path, guesses in tree.items():
        for token, chance in zip(*guesses, strict=True):
            reaches[*path, token] = reaches.get(path, 0) * chance
    outside = (path for path in reaches if path not in tree)
    return {path: reaches[path] for path in nlargest(count, outside, reaches.__getitem__)}


def draft_ahead(
    proposer: Proposer,
    guesser: Guesser,
    draft: Draft,
    count: int,
    guesses: Callable[[Path], Guesses],
    sought_after: Callable[[Path], Sought],
) -> Iterator[bool]:
    """Yields after each pass."""
    nodes = paths_of(draft)
    while proposer.deepen({guesser: dict.fromkeys(nodes, 1.0)}):
        yield True
    verdicts = likeliest_verdicts({path: guesses(path) for path in nodes}, count)
    while proposer.deepen({guesser: _together(verdicts, sought_after)}):
        yield True


def _together(verdicts: Mapping[Path, float], sought_after: Callable[[Path], Sought]) -> Sought:
    return {
        path: chance * gain
        for verdict, chance in verdicts.items()
        for path, gain in sought_after(verdict).items()
    }
