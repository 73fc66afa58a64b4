"""Drafting with a block model: its context cache, and guesses from one block's rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Protocol

import torch
from torch import Tensor

from paceline_kernels.layout import PAGE_SIZE, Layout, Segment, chain
from paceline_kernels.noise import noise_key
from paceline_workers.drafter.tree import Guess, Path
from paceline_workers.link.messages import Ask
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.heads import Head, Node
from paceline_workers.paging import PagePool
from paceline_workers.prefixes import PrefixKeys

# Guesses kept for each node even at a small budget, since lookup may promote a lower one.
_MIN_GUESSES = 8


class Guesser(Protocol):
    """A source of guesses for one request's tree."""

    def __call__(self, path: Path, min_chance: float, /) -> Sequence[Guess]: ...

    def confidence(self, path: Path) -> float | None:
        """What a confidence head says of the best guess after a path."""


@dataclass(eq=False)
class Context:
    """The target's features of one request, as keys and values."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    whole: bool = True
    """False once a position did not fit. Such a context is never read again."""
    keys: PrefixKeys = field(default_factory=PrefixKeys)


Wanted = tuple[Context, int, Ask]
"""A request that asks for a draft, with its anchor."""


class BlockDrafter:
    def __init__(self, model: DFlashModel) -> None:
        self.model = model
        self.pool = PagePool(model.pages)
        self.token_ids = None if model.token_ids is None else model.token_ids.tolist()
        self.feature_width = len(model.config.taps) * model.config.stack.hidden_size

    def extend(self, additions: Sequence[tuple[Context, Tensor]]) -> None:
        """Append features to several contexts in one pass, leaving room for a block after each."""
        segments, pieces = [], []
        for context, features in additions:
            rows = len(features)
            needed = context.length + rows + self.model.config.block_size
            context.whole &= needed <= self.model.positions
            if not (context.whole and self.pool.grow(context.pages, needed)):
                self.release(context)
            elif rows:
                segments.append(Segment(context.pages, context.length, chain(rows)))
                pieces.append(features)
                context.length += rows
        if segments:
            self.store(torch.cat(pieces), segments)
        for context, features in additions:
            whole = min(context.length // PAGE_SIZE, len(context.keys), len(context.pages))
            first = max(0, context.length - len(features)) // PAGE_SIZE
            self.pool.publish(context.pages, context.keys, range(first, whole))

    def reuse(self, context: Context, limit: int) -> int:
        """Start a new context from cached pages. Returns its length."""
        if context.whole and not context.pages:
            keys = context.keys[: max(limit, 0) // PAGE_SIZE]
            self.pool.share(context.pages, keys[: self.pool.known(keys)])
            context.length = len(context.pages) * PAGE_SIZE
        return context.length

    def store(self, features: Tensor, segments: Sequence[Segment]) -> None:
        self.model.extend_context(features, Layout(segments, self.model.backend.device))

    def warm_up(self) -> None:
        """Do now what would otherwise delay the first drafts."""

    def release(self, context: Context) -> None:
        self.pool.release(context.pages)
        context.whole = False

    def run(self, requests: Sequence[Wanted]) -> Sequence[Guesser]:
        """One pass over a block for each context and its anchor."""
        config = self.model.config
        segments = [Segment(c.pages, c.length, chain(config.block_size)) for c, _, _ in requests]
        layout = Layout(segments, self.model.backend.device)
        anchors = layout.packed.new_tensor([anchor for _, anchor, _ in requests])
        hidden = self.model.forward(anchors, layout)
        depth = min(
            config.num_drafts, max(min(ask.budget, ask.max_depth) for _, _, ask in requests)
        )
        hidden = hidden[:, config.first_row : config.first_row + depth].contiguous()
        logits = self.model.base_logits(hidden.flatten(0, 1)).unflatten(0, (-1, depth))
        return [
            Block(self, hidden[index], logits[index], anchor, context.length, ask)
            for index, (context, anchor, ask) in enumerate(requests)
        ]


class Block:
    """One request's drafting rows, as a source of guesses for its tree."""

    def __init__(
        self,
        drafter: BlockDrafter,
        hidden: Tensor,
        logits: Tensor,
        anchor: int,
        start: int,
        ask: Ask,
    ) -> None:
        self._drafter, self._hidden, self._logits = drafter, hidden, logits
        self._anchor, self._start, self._ask = anchor, start, ask
        self._by_depth: dict[int, list[Guess]] = {}
        self._confidences: dict[Path, float] = {}
        self._states: dict[Path, Tensor] = {}

    def __call__(self, path: Path, min_chance: float) -> list[Guess]:
        depth, head = len(path), self._drafter.model.head
        if depth >= self._logits.shape[0]:
            return []
        if head is None:
            if depth not in self._by_depth:
                self._by_depth[depth] = self._rank(self._logits[depth], depth)
            return self._by_depth[depth]
        if min_chance and (self.confidence(path) or 1) < min_chance:
            return []
        return self._rank(self.corrected(head, path)[0], depth)

    def confidence(self, path: Path) -> float | None:
        head = self._drafter.model.head
        if not (head and head.confident and len(path) < self._logits.shape[0]):
            return None
        if path not in self._confidences:
            self._confidences[path] = head.confidence(self.node(path)).item()
        return self._confidences[path]

    def node(self, path: Path) -> Node:
        """The place of the draft that follows a path."""
        rows = slice(len(path), len(path) + 1)
        previous = torch.full((1,), (self._anchor, *path)[-1], device=self._hidden.device)
        return Node(len(path), previous, self._hidden[rows], self._logits[rows])

    def corrected(self, head: Head, path: Path) -> Tensor:
        """The logits after a path, from that path's own state."""
        if path and path[:-1] not in self._states:  # Lookup went on where the head had given up.
            self.corrected(head, path[:-1])
        inherited = self._states[path[:-1]] if path else head.start
        logits, self._states[path] = head.correct(self.node(path), inherited)
        return logits

    def _rank(self, logits: Tensor, depth: int) -> list[Guess]:
        """With the target's own noise added, guesses follow the sample and not just the mode."""
        model, ask, token_ids = self._drafter.model, self._ask, self._drafter.token_ids
        if ask.temperature:
            key = noise_key(ask.seed, self._start + 1 + depth)
            logits = model.backend.add_noise(logits, key, ask.temperature, model.token_ids)
        columns, log_chances = model.backend.top_log_probs(logits, max(ask.budget, _MIN_GUESSES))
        tokens = columns if token_ids is None else [token_ids[column] for column in columns]
        return [guess for guess in map(Guess, tokens, log_chances) if guess.log_chance > -math.inf]
