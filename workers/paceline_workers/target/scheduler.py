"""Continuous batching: which sequences run in a step, and who gives way when room runs out."""

from collections import Counter, abc
from dataclasses import dataclass, field
from typing import NamedTuple

from paceline_workers.paging import PagePool
from paceline_workers.target.budgets import ORDINARY_BUDGET, share_drafts
from paceline_workers.target.prefix_cache import PrefixCache
from paceline_workers.target.sequence import Sequence


@dataclass
class Batch:
    rounds: list[Sequence] = field(default_factory=list)
    """Sequences that verify a tree, with pages for the largest that their budget allows."""
    chunks: dict[Sequence, int] = field(default_factory=dict)
    """Sequences that work on their backlog, and how many tokens of it."""
    preempted: list[Sequence] = field(default_factory=list)


class _Rank(NamedTuple):
    """The lowest is admitted first and preempted last. Between equals, the older wins."""

    priority: int
    siblings: int
    """How many of its group are ahead of it."""


class Scheduler:
    """Every running sequence with no backlog has a round in every step.

    Groups share the slots and the pages evenly. A preempted sequence is later computed again.
    """

    def __init__(
        self,
        pool: PagePool,
        prefixes: PrefixCache,
        max_running: int,
        chunk_rows: int,
        rows_each: int,
        max_drafts: int,
    ) -> None:
        """A step takes `chunk_rows` of backlog, at most `rows_each` of it from one sequence."""
        self.pool, self.max_running, self._prefixes = pool, max_running, prefixes
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._shortest_first = False
        self._free_state_slots = list(reversed(range(max_running)))
        self._chunk_rows, self._rows_each, self._max_drafts = chunk_rows, rows_each, max_drafts

    def schedule(self) -> Batch:
        """Large trees get only the pages that are left over, and only for one step."""
        batch = Batch()
        for sequence in self.running:
            if sequence.budget > ORDINARY_BUDGET:
                self.pool.trim(sequence.pages, _least_slots(sequence))
        for sequence in list(self.running):
            self._make_room(sequence, batch)
        if self.waiting:
            self._admit(batch)
        batch.rounds = [sequence for sequence in self.running if not sequence.backlog]
        share_drafts(self.running, self._max_drafts)
        for sequence in batch.rounds:
            if not self.pool.grow(sequence.pages, len(sequence.tokens) + sequence.budget):
                sequence.budget = ORDINARY_BUDGET
        batch.chunks = self._chunks()
        return batch

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
            # Its group has had its turn. Not in place, since another thread reads the list.
            self.waiting = sorted(self.waiting, key=lambda each: each.group == sequence.group)
        else:
            self.waiting.remove(sequence)
        if not self.running and self.pool.used:
            raise RuntimeError(f"{self.pool.used} cache pages have no owner")

    def _make_room(self, sequence: Sequence, batch: Batch) -> None:
        """A sequence has no pages once it is preempted."""
        while sequence.pages and not self.pool.grow(sequence.pages, _least_slots(sequence)):
            self._preempt(max(reversed(self.running), key=_ranks(self.running).__getitem__), batch)

    def _admit(self, batch: Batch) -> None:
        """To make room, it preempts only those whose group still has another running."""
        ranks = _ranks([*self.running, *self.waiting])
        extra = sorted((s for s in self.running if ranks[s].siblings), key=ranks.__getitem__)
        left = Counter(sequence.group for sequence in self.waiting)

        def displace(sequence: Sequence) -> bool:
            if outranks := bool(extra and ranks[sequence] < ranks[extra[-1]]):
                self._preempt(extra.pop(), batch)
            return outranks

        for sequence in sorted(self.waiting, key=ranks.__getitem__):
            # A group that cannot all run at once anyway leaves the last slot for a newcomer.
            yields = ranks[sequence].siblings and left[sequence.group] > 1
            if yields and len(self._free_state_slots) == 1 and not displace(sequence):
                continue
            while not self._start(sequence):
                if not displace(sequence):
                    return
            left[sequence.group] -= 1

    def _chunks(self) -> dict[Sequence, int]:
        """Every other step the smallest group's shortest goes first, so a chat starts at once."""
        self._shortest_first = not self._shortest_first
        if not (order := [sequence for sequence in self.running if sequence.backlog]):
            return {}
        if self._shortest_first:
            sizes = Counter(sequence.group for sequence in self.running)
            order.sort(key=lambda each: (sizes[each.group], each.backlog))
        else:
            order.sort(key=_ranks(order).__getitem__)
        chunks, rows_left = {}, self._chunk_rows
        for sequence in order:
            to_marks = (mark - sequence.cached for mark in sequence.marks[:1])
            if rows := min(sequence.backlog, rows_left, self._rows_each, *to_marks):
                chunks[sequence] = rows
                rows_left -= rows
        return chunks

    def _start(self, sequence: Sequence) -> bool:
        if not self._free_state_slots:
            return False
        sequence.state_slot = self._free_state_slots[-1]
        if started := self._prefixes.start(sequence, _least_slots(sequence)):
            self._free_state_slots.pop()
            self.waiting.remove(sequence)
            self.running.append(sequence)
        return started

    def _preempt(self, sequence: Sequence, batch: Batch) -> None:
        self._release(sequence)
        sequence.cached = 0
        self.waiting.insert(0, sequence)
        self.preemptions += 1
        batch.preempted.append(sequence)

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_state_slots.append(sequence.state_slot)


def _ranks(sequences: abc.Iterable[Sequence]) -> dict[Sequence, _Rank]:
    ranks: dict[Sequence, _Rank] = {}
    counts: dict[str, int] = {}
    for sequence in sequences:
        ahead = counts.get(sequence.group, 0)
        ranks[sequence], counts[sequence.group] = _Rank(sequence.request.priority, ahead), ahead + 1
    return ranks


def _least_slots(sequence: Sequence) -> int:
    return len(sequence.tokens) + min(sequence.plan.budget, ORDINARY_BUDGET)
