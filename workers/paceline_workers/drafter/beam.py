"""Searching for guesses a level at a time across a batch, with no wait between the levels.

Asking a model for a tree's nodes one by one would cost a pass, or a wait, for each. So the search
keeps a beam of the likeliest paths at each depth. A tree of the `budget` likeliest paths lies
inside a beam that wide, and the host only has to look its nodes up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline_workers.drafter.guesses import NO_GUESSES, Guesses, Path
from paceline_workers.drafter.ranking import Ranking


class Level(NamedTuple):
    """For each node of one depth."""

    logits: Tensor
    confidences: Tensor | None = None


class Levels(Protocol):
    """A draft model at work on one batch."""

    def expand(self, depth: int, tokens: Tensor, parents: Tensor) -> Level:
        """What follows the nodes that hold these tokens.

        `parents` are places in the last level. At depth 0 they name the requests, and the tokens
        are their anchors.
        """


def best_chains(levels: Levels, ranking: Ranking, anchors: Tensor, noise: Tensor) -> Tensor:
    """[requests, depth]: the best token after each best token. No chances are worked out."""
    chosen, parents = [anchors], torch.arange(len(anchors), device=anchors.device)
    for depth in range(noise.shape[1]):
        logits = levels.expand(depth, chosen[-1], parents).logits
        chosen.append(ranking.best(logits, noise[:, depth]))
    return torch.stack(chosen[1:], dim=1)


def search(
    levels: Levels, ranking: Ranking, anchors: Tensor, noise: Tensor, width: int, beam: int
) -> Sequence[Tensor]:
    """The arguments of `Beam`, for every request. `noise` is [requests, depth, words]."""
    count, device = len(anchors), anchors.device
    # At the root the beam is copies of the anchor, of which only the first can be reached.
    requests = parents = torch.arange(count * beam, device=device) // beam
    previous, reach = (
        anchors[requests],
        torch.zeros(count, beam, dtype=torch.float64, device=device),
    )
    reach[:, 0].fill_(1)
    found = []
    for depth in range(noise.shape[1]):
        logits, confidences = levels.expand(depth, previous, parents)
        guesses = ranking.top(logits, noise[requests, depth], width)
        tokens, chances = (x.view(count, beam, -1) for x in guesses)
        reach, kept = (reach[..., None] * chances).flatten(1).topk(beam)
        said = [] if confidences is None else [confidences.view(count, beam)]
        found.append((tokens, chances, kept, *said))
        parents = requests * beam + kept.flatten() // tokens.shape[2]
        previous = tokens.flatten(1).gather(1, kept).flatten()
    return [torch.stack(field, dim=1) for field in zip(*found, strict=True)]


class Beam:
    """One request's guesses. Without a head there is one place at each depth, for every path."""

    def __init__(
        self,
        width: int,
        tokens: NDArray[Any],
        chances: NDArray[Any],
        kept: NDArray[Any] | None = None,
        confidences: NDArray[Any] | None = None,
    ) -> None:
        """Tokens and chances are [depth, place in the beam, rank], and the others [depth, place].

        `kept` says which place and rank each place of the next depth continues, as a flat index.
        """
        self._width, self._tokens, self._chances = width, tokens, chances
        self._kept, self._confidences = None if kept is None else kept.tolist(), confidences
        self._read: dict[tuple[int, int], Guesses] = {}
        self._places: dict[Path, int | None] = {(): 0}

    def guesses(self, path: Path) -> Guesses:
        if (place := self._place(path)) is None:
            return NO_GUESSES
        if (at := (len(path), place)) not in self._read:
            tokens, chances = (x[at][: self._width].tolist() for x in (self._tokens, self._chances))
            self._read[at] = Guesses(tokens, chances)
        return self._read[at]

    def confidence(self, path: Path) -> float | None:
        if self._confidences is None or (place := self._place(path)) is None:
            return None
        return float(self._confidences[len(path), place])

    def _place(self, path: Path) -> int | None:
        """None past the block's end, and where lookup has left the beam."""
        if len(path) >= len(self._tokens):
            return None
        if self._kept is None:
            return 0
        if path not in self._places:
            above, ranked = self._place(path[:-1]), self.guesses(path[:-1]).tokens
            self._places[path], kept = None, self._kept[len(path) - 1]
            if above is not None and path[-1] in ranked:
                flat = above * self._tokens.shape[2] + ranked.index(path[-1])
                self._places[path] = kept.index(flat) if flat in kept else None
        return self._places[path]
