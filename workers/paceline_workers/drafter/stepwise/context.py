"""A stepwise drafter's cache: a row for each position, up to the root of the next tree.

The root is the row that holds the anchor. The last few rows before it wait, and go through the
model in the same pass as the root.
"""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile

import torch
from torch import Tensor

from paceline_kernels.layout import PAGE_SIZE, Segment, chain
from paceline_workers.checkpoints.drafters.config import STEPWISE_ROWS
from paceline_workers.drafter.contexts import PagedContexts, joined
from paceline_workers.drafter.proposer import Context
from paceline_workers.drafter.stepwise.passes import Passes, Rows

MAX_WAITING = 16


@dataclass
class Written:
    """What one context's slots hold."""

    rows: int
    """How many leading ones are final."""
    state_slot: int = 0
    drafted: Sequence[int] = ()
    """The tokens of the chain in the next slots: the root, and a path of the last tree."""
    states: list[Tensor] = field(default_factory=list)
    """Projected features of the rows that are not final, in one piece if there are any."""


class StepwiseContexts(PagedContexts):
    vocab_size: int | None

    def __init__(self, passes: Passes, state_slots: int) -> None:
        """A model with `state_slots` cannot take rows back, nor start from another's pages."""
        self._passes, self._model = passes, passes.model
        super().__init__(self._model.pages, self._model.positions)
        self.vocab_size, self.feature_width = self._model.vocab_size, self._model.feature_width
        self.shift = int(self.feature_width > 0)
        """Row `p` holds the token at `p + shift`."""
        self.recurrent, self._free_state_slots = state_slots > 0, list(range(state_slots))
        self.written: dict[Context, Written] = {}

    def root(self, context: Context) -> int:
        return context.length - self.shift

    def extend(self, additions: Sequence[tuple[Context, int]], pieces: Sequence[Tensor]) -> None:
        counts, backend = [rows for _, rows in additions], self._model.backend
        states: Sequence[Tensor] = ()
        if pieces and self.shift:
            features = joined(pieces, backend.device)
            states = self._model.project(backend.activations(features)).split(counts)
        for index, (context, rows) in enumerate(additions):
            if written := self._grow(context, rows):
                if states and rows:
                    written.states = [torch.cat([*written.states, states[index]])]
                self._keep_accepted(context, written)
        behind = [context for context, _ in additions if context in self.written]
        while behind := [each for each in behind if self._is_behind(each)]:
            self._passes.run([self._catch_up(context) for context in behind])

    def settle(self, context: Context, end: int) -> None:
        """Its rows up to `end` are final, or will be before any other pass."""
        written = self.written[context]
        self._publish(context, written.rows, end)
        written.states = [piece[end - written.rows :] for piece in written.states]
        written.rows = end

    def tokens(self, context: Context, start: int, end: int) -> list[int]:
        return context.tokens[start + self.shift : end + self.shift]

    def reuse(self, context: Context, limit: int) -> int:
        """The root must be a row of its own."""
        return super().reuse(context, min(limit, len(context.tokens) - 1 - self.shift))

    def release(self, context: Context) -> None:
        if (written := self.written.pop(context, None)) and self.recurrent:
            self._free_state_slots.append(written.state_slot)
        super().release(context)

    def has_room(self, contexts: Sequence[Context]) -> bool:
        slots_short = self.recurrent and len(contexts) > len(self._free_state_slots)
        return not slots_short and super().has_room(contexts)

    def _grow(self, context: Context, rows: int) -> Written | None:
        end, known = context.length + rows, context in self.written
        context.whole &= end < len(context.tokens)
        context.whole &= known or not self.recurrent or bool(self._free_state_slots)
        if not self._reserve(context, end + 1 - self.shift, end + STEPWISE_ROWS):
            return None
        if not known:
            slot = self._free_state_slots.pop() if self.recurrent else 0
            self.written[context] = Written(context.length, slot)
        context.length = end
        return self.written[context]

    def _keep_accepted(self, context: Context, written: Written) -> None:
        """Rows that were made from tokens alone are right if their tokens were."""
        if not (self.shift or self.recurrent):
            tokens = self.tokens(context, written.rows, self.root(context))
            self.settle(context, written.rows + common_length([tokens, written.drafted]))
        written.drafted = ()

    def _is_behind(self, context: Context) -> bool:
        waiting = self.root(context) - self.written[context].rows
        return waiting > (0 if self.recurrent else MAX_WAITING)

    def _catch_up(self, context: Context) -> Rows:
        written = self.written[context]
        start, end = written.rows, min(self.root(context), written.rows + self._passes.max_rows)
        segment = Segment(context.pages, start, chain(end - start), written.state_slot, True)
        states = [piece[: end - start] for piece in written.states]
        self.settle(context, end)
        return Rows(segment, self.tokens(context, start, end), states)

    def _keys(self, context: Context, pages: int) -> Sequence[bytes]:
        keys = super()._keys(context, 0 if self.recurrent else pages)
        if not self.shift:
            return keys
        following = context.tokens[PAGE_SIZE::PAGE_SIZE]  # A page's last row holds the next token.
        return [key + array("I", [t]).tobytes() for key, t in zip(keys, following, strict=False)]


def common_length(sequences: Sequence[Sequence[int]]) -> int:
    """Of the prefix that they share."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
