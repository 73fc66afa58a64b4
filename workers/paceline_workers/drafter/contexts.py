"""What every kind of drafter's cache does with its pages."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.formats import from_q8
from paceline_kernels.layout import PAGE_SIZE, pages_for
from paceline_kernels.transfers import upload
from paceline_workers.drafter.proposer import Context
from paceline_workers.paging import PagePool

# Positions for drafts and for growth, so that a context is not rebuilt only to be dropped again.
_HEADROOM = 128


class PagedContexts:
    def __init__(self, pages: int, positions: int) -> None:
        self.pool, self._positions = PagePool(pages), positions

    def reuse(self, context: Context, limit: int) -> int:
        if context.whole and not context.pages:
            keys = self._keys(context, max(limit, 0) // PAGE_SIZE)
            self.pool.share(context.pages, keys[: self.pool.known(keys)])
            context.length = len(context.pages) * PAGE_SIZE
        return context.length

    def release(self, context: Context) -> None:
        self.pool.release(context.pages)
        context.whole = False

    def has_room(self, contexts: Sequence[Context]) -> bool:
        needed = [len(context.tokens) + _HEADROOM for context in contexts]
        spare = self.pool.free + self.pool.cached
        return max(needed) <= self._positions and sum(map(pages_for, needed)) <= spare

    def _reserve(self, context: Context, positions: int, slots: int) -> bool:
        """A context that does not fit is released."""
        fits = context.whole and positions <= self._positions
        if not (fits and self.pool.grow(context.pages, slots)):
            self.release(context)
        return context.whole

    def _publish(self, context: Context, start: int, end: int) -> None:
        """The slots from `start` to `end` have just been written for good."""
        if (first := start // PAGE_SIZE) < end // PAGE_SIZE:
            keys = self._keys(context, end // PAGE_SIZE)
            self.pool.publish(context.pages, keys, range(first, len(keys)))

    def _keys(self, context: Context, pages: int) -> Sequence[bytes]:
        """Of its first pages, as far as its tokens name them."""
        return context.keys.cover(context.tokens[context.keys.covered :])[:pages]


def joined(pieces: Sequence[Tensor], device: torch.device) -> Tensor:
    """The features of several messages as one tensor of floats. Bytes are rows of Q8_0."""
    rows = [upload(each, device) for each in pieces]
    rows = [each if each.is_floating_point() else from_q8(each) for each in rows]
    return torch.cat(rows) if rows[1:] else rows[0]
