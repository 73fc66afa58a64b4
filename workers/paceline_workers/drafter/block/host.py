"""Drafting with a block model, where the host scores each node as the tree reaches it."""

from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from paceline_kernels.layout import Layout, Segment
from paceline_workers.drafter.block.context import ContextCache
from paceline_workers.drafter.guesses import NO_GUESSES, Guesses, Path
from paceline_workers.drafter.proposer import Guesser, Sought, Wanted
from paceline_workers.drafter.ranking import Ranking
from paceline_workers.link.futures import FutureTokens
from paceline_workers.link.messages import Draft
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.heads import Head, Node


class BlockDrafter:
    stepwise = False

    def __init__(self, model: DFlashModel) -> None:
        self.model, self.contexts = model, ContextCache(model, self._store)
        self.ranking = Ranking(model.backend, model.token_ids)

    def warm_up(self) -> None:
        pass

    def propose(
        self, requests: Sequence[Wanted], futures: FutureTokens | None = None
    ) -> Sequence[Guesser | Draft]:
        """One pass over a block for each context and its anchor."""
        config = self.model.config
        segments = [request.block(config.block_size) for request in requests]
        layout = Layout(segments, self.model.backend.device)
        anchors = layout.packed.new_tensor([request.anchor for request in requests])
        hidden = self.model.forward(anchors, layout)
        depth = min(
            config.num_drafts, max(min(ask.budget, ask.max_depth) for _, _, ask in requests)
        )
        hidden = hidden[:, config.first_row : config.first_row + depth].contiguous()
        logits = self.model.base_logits(hidden.flatten(0, 1)).unflatten(0, (-1, depth))
        return [Block(self, *each) for each in zip(requests, hidden, logits, strict=True)]

    def deepen(self, trees: Mapping[Guesser, Sought]) -> Collection[Guesser]:
        return ()

    def _store(self, features: Tensor, segments: Sequence[Segment]) -> None:
        self.model.extend_context(features, Layout(segments, self.model.backend.device))


class Block:
    """One request's drafting rows, as a source of guesses for its tree."""

    def __init__(
        self, drafter: BlockDrafter, request: Wanted, hidden: Tensor, logits: Tensor
    ) -> None:
        self._model, self._ranking = drafter.model, drafter.ranking
        self._request, self._hidden, self._logits = request, hidden, logits
        self._by_depth: dict[int, Guesses] = {}
        self._states: dict[Path, Tensor] = {}

    def guesses(self, path: Path) -> Guesses:
        depth, head = len(path), self._model.head
        if depth >= self._logits.shape[0]:
            return NO_GUESSES
        if head:
            return self._rank(self.corrected(head, path)[0], depth)
        if depth not in self._by_depth:
            self._by_depth[depth] = self._rank(self._logits[depth], depth)
        return self._by_depth[depth]

    def confidence(self, path: Path) -> float | None:
        head = self._model.head
        if head and head.confident and len(path) < self._logits.shape[0]:
            return head.confidence(self.node(path)).item()
        return None

    def node(self, path: Path) -> Node:
        """The place of the draft that follows a path."""
        rows = slice(len(path), len(path) + 1)
        previous = torch.full((1,), (self._request.anchor, *path)[-1], device=self._hidden.device)
        return Node(len(path), previous, self._hidden[rows], self._logits[rows])

    def corrected(self, head: Head, path: Path) -> Tensor:
        """The logits after a path, from that path's own state."""
        if path and path[:-1] not in self._states:  # Lookup went on where the head had given up.
            self.corrected(head, path[:-1])
        inherited = self._states[path[:-1]] if path else head.start
        logits, self._states[path] = head.correct(self.node(path), inherited)
        return logits

    def _rank(self, logits: Tensor, depth: int) -> Guesses:
        request, temperature = self._request, self._request.ask.temperature
        return self._ranking.top_of_row(logits, request.key(depth), temperature, request.width)
