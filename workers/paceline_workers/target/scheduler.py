"""Continuous batching: which sequences run in a step, and who gives way when pages run out."""

from collections import deque
from dataclasses import dataclass, field

from paceline_workers.paging import PagePool
from paceline_workers.target.prefix_cache import PrefixCache
from paceline_workers.target.sequence import Sequence


@dataclass
class Batch:
    rounds: list[Sequence] = field(default_factory=list)
    """Sequences that verify a tree, with pages for the largest that their plan allows."""
    chunks: dict[Sequence, int] = field(default_factory=dict)
    """Sequences that work on their backlog, and how many tokens of it."""
    preempted: list[Sequence] = field(default_factory=list)


class Scheduler:
    """First come, first served. The youngest sequence is preempted, and later computed again."""

    def __init__(
        self,
        pool: PagePool,
        prefixes: PrefixCache,
        max_running: int,
        chunk_rows: int,
        rows_each: int,
        max_drafts: int,
    ) -> None:
        """A step takes `chunk_rows` of backlog, at most `rows_each` of it from one sequence.

        Requests whose budgets do not fit in `max_drafts` wait their turn.
        """
        self.pool, self.max_running, self._prefixes = pool, max_running, prefixes
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.preemptions = 0
        self._shortest_first = False
        self._free_state_slots = list(reversed(range(max_running)))
        self._chunk_rows, self._rows_each, self._max_drafts = chunk_rows, rows_each, max_drafts

    def schedule(self) -> Batch:
        batch = Batch()
        drafts_left = self._max_drafts
        for sequence in list(self.running):
            ready = sequence.pages and not sequence.backlog  # No pages: preempted just now.
            if ready and sequence.plan.budget <= drafts_left and self._make_room(sequence, batch):
                batch.rounds.append(sequence)
                drafts_left -= sequence.plan.budget
        self._admit()
        rows_left = self._chunk_rows
        backlogged = [sequence for sequence in self.running if sequence.backlog]
        # Every other step the shortest goes first, so a long prompt keeps no other from starting.
        self._shortest_first = not self._shortest_first
        if self._shortest_first:
            backlogged.sort(key=lambda each: each.backlog)
        for sequence in backlogged:
            to_marks = (mark - sequence.cached for mark in sequence.marks[:1])
            if rows := min(sequence.backlog, rows_left, self._rows_each, *to_marks):
                batch.chunks[sequence] = rows
                rows_left -= rows
        return batch

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._release(sequence)
        else:
            self.waiting.remove(sequence)
        if not self.running and self.pool.used:
            raise RuntimeError(f"{self.pool.used} cache pages have no owner")

    def _make_room(self, sequence: Sequence, batch: Batch) -> bool:
        while not self._reserve(sequence):
            youngest = self.running[-1]
            self._release(youngest)
            youngest.cached = 0
            self.waiting.appendleft(youngest)
            self.preemptions += 1
            batch.preempted.append(youngest)
            if youngest is sequence:
                return False
        return True

    def _admit(self) -> None:
        while self.waiting and self._free_state_slots:
            sequence = self.waiting[0]
            sequence.state_slot = self._free_state_slots[-1]
            if not self._prefixes.start(sequence, len(sequence.tokens) + sequence.plan.budget):
                return
            self._free_state_slots.pop()
            self.running.append(self.waiting.popleft())

    def _release(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.pages)
        self._free_state_slots.append(sequence.state_slot)

    def _reserve(self, sequence: Sequence) -> bool:
        return self.pool.grow(sequence.pages, len(sequence.tokens) + sequence.plan.budget)
