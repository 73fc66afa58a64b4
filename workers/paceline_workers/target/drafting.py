"""The target's side of drafting: keep drafters up to date, and wait only as long as is wise."""

import logging
import math
import time

from paceline_workers.link.messages import NO_DRAFT, Draft, Link
from paceline_workers.target.features import FeatureStore
from paceline_workers.target.peer import Peer
from paceline_workers.target.scheduler import Batch
from paceline_workers.target.sequence import Sequence
from paceline_workers.target.tally import Tally

logger = logging.getLogger(__name__)


class Drafting:
    def __init__(self, features: FeatureStore, vocab_size: int) -> None:
        self.overlap = False
        """Whether half of the drafting requests sit each step out, to be drafted for meanwhile."""
        self.tally = Tally()
        self._features, self._vocab_size = features, vocab_size
        self._peers: dict[Link, Peer] = {}

    @property
    def drafter_seconds(self) -> float:
        return max((peer.seconds for peer in self._peers.values()), default=0.0)

    def attach(self, sequence: Sequence, link: Link) -> None:
        """Draft for a sequence over this link from now on. A new drafter starts from nothing."""
        peer = self._peers.setdefault(
            link, Peer(link, self._features, self._vocab_size, self.tally)
        )
        if sequence not in peer.sequences:
            self.release(sequence)
            peer.attach(sequence)

    def release(self, sequence: Sequence) -> None:
        for peer in self._peers.values():
            peer.release(sequence)

    def flush(self) -> bool:
        """Between steps, tell drafters what to forget. Returns whether any has yet to be told."""
        for peer in self._live_peers():
            if peer.released and peer.wait(deadline=0):
                peer.send([], [])
        return any(peer.released for peer in self._peers.values())

    def collect(self, batch: Batch, timeout: float) -> dict[Sequence, Draft]:
        """The drafts that come in time. Requests that should wait for theirs leave the batch."""
        deadline, peers = time.monotonic() + timeout, self._live_peers()
        served = {
            s: p for s in batch.rounds if s.plan.mode != "off" for p in peers if s in p.sequences
        }
        wanting = {s: peer for s, peer in served.items() if s.plan.budget and s.max_depth}
        now = list(wanting)
        if self.overlap and len(now) > 1:
            now = [s for s in now if wanting[s].has_asked(s)] or now[::2]
        later = [s for s in wanting if s not in now]

        # Every drafter is asked before any is waited for.
        lacking = [s for s in now if wanting[s].draft(s) is None]
        while lacking:
            by_peer = {peer: [s for s in lacking if wanting[s] is peer] for peer in peers}
            for peer, sequences in by_peer.items():
                unasked = [s for s in sequences if not peer.has_asked(s)]
                if unasked and self._wait(peer, sequences, deadline):
                    peer.send(unasked, [])
            lacking = [
                sequence
                for peer, sequences in by_peer.items()
                if sequences and self._wait(peer, sequences, deadline)
                for sequence in sequences
                if peer.draft(sequence) is None
            ]
            # These are still catching up. They may hold up nobody else, nor outwait their patience.
            alone = len(lacking) + len(later) == len(batch.rounds) and not batch.chunks
            if not alone or (
                time.monotonic() > deadline and not all(s.plan.patient for s in lacking)
            ):
                break

        behind = [sequence for sequence in lacking if sequence.plan.patient]
        self.tally.late_drafts += len(lacking) - len(behind)
        batch.rounds = [s for s in batch.rounds if s not in later and s not in behind]
        for peer in peers:  # What it is sent now, it works on while the target verifies.
            if peer.wait(deadline=0):
                asking = [
                    s for s in (*later, *behind) if wanting[s] is peer and not peer.has_asked(s)
                ]
                peer.send(
                    asking,
                    [s for s in batch.chunks if s.plan.mode != "off" and s in peer.sequences],
                )
        drafts = {s: wanting[s].draft(s) if s in wanting else NO_DRAFT for s in served}
        return {sequence: draft for sequence, draft in drafts.items() if draft}

    def _wait(self, peer: Peer, sequences: list[Sequence], deadline: float) -> bool:
        """A drafter that is already late gets no more of an impatient request's time."""
        patient = any(sequence.plan.patient for sequence in sequences)
        peer.late = not peer.wait(math.inf if patient else 0 if peer.late else deadline)
        return not peer.late

    def _live_peers(self) -> list[Peer]:
        for link in [link for link in self._peers if not link.alive]:
            if self._peers.pop(link).sequences:
                logger.warning(
                    "A drafter is gone; its requests decode plainly until another is found"
                )
        return list(self._peers.values())
