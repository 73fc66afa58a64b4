"""A block drafter's cache: each request's features, as keys and values in pages."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from paceline_kernels.layout import Segment, chain
from paceline_workers.drafter.contexts import PagedContexts, joined
from paceline_workers.drafter.proposer import Context
from paceline_workers.models.dflash import DFlashModel


class ContextCache(PagedContexts):
    def __init__(
        self, model: DFlashModel, store: Callable[[Tensor, Sequence[Segment]], None]
    ) -> None:
        super().__init__(model.pages, model.positions)
        self.vocab_size = model.config.vocab_size
        self.feature_width = model.project.inputs
        self._model, self._store = model, store

    def extend(self, additions: Sequence[tuple[Context, int]], pieces: Sequence[Tensor]) -> None:
        """In one pass, and with room for a block after each context."""
        segments, stored, first, model = [], [], 0, self._model
        for context, rows in additions:
            start, needed = context.length, context.length + rows + model.config.block_size
            if self._reserve(context, needed, needed) and rows:
                segments.append(Segment(context.pages, start, chain(rows)))
                stored.append((context, slice(first, first + rows)))
                context.length += rows
            first += rows
        if not stored:
            return
        features = joined(pieces, model.backend.device)
        if sum(len(segment.parents) for segment in segments) < first:
            features = torch.cat([features[rows] for _, rows in stored])
        self._store(features, segments)
        for (context, _), segment in zip(stored, segments, strict=True):
            self._publish(context, segment.cached, context.length)
