"""Searching a block for guesses on the device, with no wait between its depths.

A head scores each node by its own path, and asking for them one at a time would wait once a node.
So the device keeps a beam of the likeliest paths at each depth. A tree of the `budget` likeliest
paths lies inside a beam that wide, and the host only has to look its nodes up.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline_workers.drafter.ranking import rank
from paceline_workers.drafter.tree import NO_GUESSES, Guesses, Path
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.heads import Node


class Blocks(NamedTuple):
    """[requests], and then three of [requests, depth, ...]."""

    anchors: Tensor
    hidden: Tensor
    logits: Tensor
    noise: Tensor


def best_chains(model: DFlashModel, blocks: Blocks) -> Tensor:
    """[requests, depth]: the best token after each best token. No chances are worked out."""

    def best(logits: Tensor, noise: Tensor) -> Tensor:
        scores = model.backend.add_noise_to_rows(logits, noise, model.token_ids)
        return model.tokens_of(scores.argmax(1))

    previous, hidden, logits, noise = blocks
    if not (head := model.head):
        return best(logits.flatten(0, 1), noise.flatten(0, 1)).view(len(previous), -1)
    state, tokens = head.start.expand(len(previous), -1).contiguous(), []
    for depth in range(hidden.shape[1]):
        node = Node(depth, previous, hidden[:, depth].contiguous(), logits[:, depth].contiguous())
        corrected, state = head.correct(node, state)
        tokens.append(previous := best(corrected, noise[:, depth]))
    return torch.stack(tokens, dim=1)


def search(model: DFlashModel, blocks: Blocks, width: int, beam: int) -> Sequence[Tensor]:
    """The arguments of `Beam`, each with a leading dimension of requests."""
    (anchors, *by_depth), count = blocks, len(blocks.anchors)
    if not (head := model.head):
        ranked = rank(model, blocks.logits.flatten(0, 1), blocks.noise.flatten(0, 1), width)
        return [x.view(count, -1, 1, x.shape[1]) for x in ranked]
    # At the root the beam is copies of the anchor, of which only the first can be reached.
    previous = anchors.repeat_interleave(beam)
    state = head.start.expand(count * beam, -1).contiguous()
    reach = torch.zeros(count, beam, dtype=torch.float64, device=anchors.device)
    reach[:, 0].fill_(1)
    levels = []
    for depth in range(blocks.hidden.shape[1]):
        hidden, logits, noise = (x[:, depth].repeat_interleave(beam, dim=0) for x in by_depth)
        node = Node(depth, previous, hidden, logits)
        logits, state = head.correct(node, state)
        tokens, chances = (x.view(count, beam, -1) for x in rank(model, logits, noise, width))
        reach, kept = (reach[..., None] * chances).flatten(1).topk(beam)
        confidences = [head.confidence(node).view(count, beam)] if head.confident else []
        levels.append((tokens, chances, kept, *confidences))
        parents = (kept // tokens.shape[2])[..., None]
        state = state.view(count, beam, -1).take_along_dim(parents, dim=1).flatten(0, 1)
        previous = tokens.flatten(1).gather(1, kept).flatten()
    return [torch.stack(field, dim=1) for field in zip(*levels, strict=True)]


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
