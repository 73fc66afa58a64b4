"""Starting a sequence from what earlier ones have left in the cache.

Features lie beside their pages, so a hit brings them along. A state slot cannot be cut back to an
earlier position, so where a model has any, a hit ends at a *snapshot*: a copy of a state slot,
taken at a mark.
"""

from collections.abc import Callable

from paceline_kernels.layout import PAGE_SIZE
from paceline_workers.paging import PagePool
from paceline_workers.target.sequence import Sequence


class PrefixCache:
    def __init__(
        self,
        pool: PagePool,
        spare: range | None,
        copy_state_slot: Callable[[int, int], None],
    ) -> None:
        """`spare` state slots are for snapshots. It is None if the model keeps nothing in them."""
        self._pool, self._copy = pool, copy_state_slot
        self._stateful, self._free_slots = spare is not None, list(spare or ())
        self._snapshots: dict[bytes, int] = {}
        """The least recently used first."""

    def start(self, sequence: Sequence, slots: int) -> bool:
        """Give a sequence pages for `slots`, as many of them written as can be."""
        last = len(sequence.tokens) - 1  # Its row must be run, for the logits.
        keys = sequence.keys[: 0 if sequence.scores_prompt else last // PAGE_SIZE]
        hit = known = self._pool.known(keys)
        while self._stateful and hit and keys[hit - 1] not in self._snapshots:
            hit -= 1
        self._pool.share(sequence.pages, keys[:hit])
        if not self._pool.grow(sequence.pages, slots):
            self._pool.release(sequence.pages)
            return False
        sequence.cached = sequence.reused = hit * PAGE_SIZE
        if self._stateful and hit:
            self._snapshots[keys[hit - 1]] = state_slot = self._snapshots.pop(keys[hit - 1])
            self._copy(state_slot, sequence.state_slot)
        if self._free_slots or self._snapshots:
            # Where it parts from a known prefix, others are likely to as well.
            marks = (*(sequence.request.marks or [last]), known * PAGE_SIZE)
            pages = {min(mark, last) // PAGE_SIZE for mark in marks}
            sequence.marks = sorted(count * PAGE_SIZE for count in pages if count > hit)
        return True

    def note(self, sequence: Sequence, before: int) -> None:
        """After a step that took a sequence on from position `before`."""
        whole = sequence.cached // PAGE_SIZE
        if whole == before // PAGE_SIZE:
            return
        keys = sequence.keys
        self._pool.publish(sequence.pages, keys, range(before // PAGE_SIZE, whole))
        if sequence.marks[:1] == [sequence.cached]:
            del sequence.marks[0]
            if keys[whole - 1] not in self._snapshots:
                if not self._free_slots:
                    self._free_slots.append(self._snapshots.pop(next(iter(self._snapshots))))
                self._snapshots[keys[whole - 1]] = state_slot = self._free_slots.pop()
                self._copy(sequence.state_slot, state_slot)
