"""The target's side of drafting: keep drafters up to date, and wait only as long as is wise."""

import logging
import math
import time
from collections import abc
from itertools import product

from paceline_workers.draft_costs import DraftBatch
from paceline_workers.link.futures import FutureTokens
from paceline_workers.link.messages import NO_DRAFT, Draft, Link
from paceline_workers.target.features import FeatureStore
from paceline_workers.target.peer import Peer
from paceline_workers.target.scheduler import Batch
from paceline_workers.target.sequence import Sequence
from paceline_workers.target.tally import Tally

logger = logging.getLogger(__name__)


class Drafting:
    def __init__(
        self, features: FeatureStore, vocab_size: int, futures: FutureTokens | None
    ) -> None:
        self.overlap = False
        """Whether half of the drafting requests sit each step out, to be drafted for meanwhile."""
        self.tally = Tally()
        self._features, self._vocab_size, self._futures = features, vocab_size, futures
        self._peers: dict[Link, Peer] = {}
        self._sat_out: set[Sequence] = set()

    @property
    def last_batch(self) -> DraftBatch:
        """Of the slowest drafter in use."""
        batches = (peer.last_batch for peer in self._peers.values() if peer.sequences)
        return max(batches, key=lambda batch: batch.seconds, default=DraftBatch())

    @property
    def stepwise(self) -> bool:
        """Whether a deeper draft takes longer."""
        return any(peer.stepwise for peer in self._peers.values())

    def attach(self, sequence: Sequence, link: Link) -> None:
        """Draft for a sequence over this link from now on. A new drafter starts from nothing."""
        peer = self._peers.setdefault(
            link, Peer(link, self._features, self._vocab_size, self.tally, self._futures)
        )
        if sequence not in peer.sequences:
            self.release(sequence)
            peer.attach(sequence)

    def release(self, sequence: Sequence, ended: bool = False) -> None:
        for peer in self._peers.values():
            peer.release(sequence, ended)

    def flush(self) -> bool:
        """Between steps, tell drafters what to forget. Returns whether any has yet to be told."""
        for peer in self._live_peers():
            if peer.released and peer.wait(deadline=0):
                peer.send([], [])
        return any(peer.released for peer in self._peers.values())

    def collect(self, batch: Batch, timeout: float) -> dict[Sequence, Draft | None]:
        """The rounds to verify now, each with its draft if one came. The others sit a step out."""
        peers, drafting = self._live_peers(), [s for s in batch.rounds if s.plan.mode != "off"]
        for sequence, peer in product(batch.preempted, peers):
            if sequence in peer.sequences:  # A colocated drafter is as short of pages.
                peer.release(sequence)
                peer.attach(sequence)
        served = {s: peer for s in drafting for peer in peers if s in peer.sequences}
        wanting = {s: peer for s, peer in served.items() if s.budget and s.max_depth}
        now, later = _take_turns(wanting, self._sat_out) if self.overlap else (wanting, [])
        self._sat_out = set(later)
        others = len(batch.rounds) + len(batch.chunks) - len(later) - len(now)
        drafts = self._fetch(now, time.monotonic() + timeout, alone=not others)

        lacking = [s for s, peer in now.items() if s not in drafts and peer.link.alive]
        deferred = later + [s for s in lacking if s.plan.wait_for_draft]
        self.tally.late_drafts += len(lacking) + len(later) - len(deferred)
        for peer in peers:  # What it is sent now, it works on while the target verifies.
            if (deferred or batch.chunks or peer.released) and peer.wait(deadline=0):
                peer.send(
                    [s for s in deferred if wanting[s] is peer and not peer.has_asked(s)],
                    [s for s in batch.chunks if s.plan.mode != "off" and s in peer.sequences],
                )
        drafts |= {s: NO_DRAFT for s in served if s not in wanting}
        return {s: drafts.get(s) for s in batch.rounds if s not in deferred}

    def _fetch(
        self, wanting: abc.Mapping[Sequence, Peer], deadline: float, alone: bool
    ) -> dict[Sequence, Draft]:
        """The drafts that come in time. Every drafter is asked before any is waited for."""
        drafts: dict[Sequence, Draft] = {}
        by_peer: dict[Peer, list[Sequence]] = {}
        for sequence, peer in wanting.items():
            if draft := peer.draft(sequence):
                drafts[sequence] = draft
            else:
                by_peer.setdefault(peer, []).append(sequence)
        while by_peer:
            for peer, sequences in by_peer.items():
                unasked = [s for s in sequences if not peer.has_asked(s)]
                if unasked and self._wait(peer, sequences, deadline):
                    peer.send(unasked, [])
            by_peer = {
                peer: its for peer, its in by_peer.items() if self._wait(peer, its, deadline)
            }
            asked = [sequence for sequences in by_peer.values() for sequence in sequences]
            drafts |= {s: draft for s in asked if (draft := wanting[s].draft(s))}
            # The rest are catching up. They may hold up nobody else, nor wait past the deadline.
            wait_for_draft = all(sequence.plan.wait_for_draft for sequence in asked)
            if drafts or not alone or len(asked) < len(wanting):
                break
            if time.monotonic() > deadline and not wait_for_draft:
                break
        return drafts

    def _wait(self, peer: Peer, sequences: list[Sequence], deadline: float) -> bool:
        """A drafter that is already late gets no more of the time of a request in `auto`."""
        wait_for_draft = any(sequence.plan.wait_for_draft for sequence in sequences)
        peer.late = not peer.wait(math.inf if wait_for_draft else 0 if peer.late else deadline)
        return not peer.late

    def _live_peers(self) -> list[Peer]:
        for link in [link for link in self._peers if not link.alive]:
            if self._peers.pop(link).sequences:
                logger.warning(
                    "A drafter is gone; its requests decode plainly until another is found"
                )
        return list(self._peers.values())


def _take_turns(
    wanting: dict[Sequence, Peer], sat_out: abc.Set[Sequence]
) -> tuple[dict[Sequence, Peer], list[Sequence]]:
    """Those that sat out, or whose drafts are on their way, go now; or else every other one.

    A half that has dwindled takes from the other, at the cost of waiting once for their drafts.
    """
    now = [s for s, peer in wanting.items() if s in sat_out or peer.has_asked(s)]
    if (short := len(wanting) // 2 - len(now)) > len(wanting) // 8 and now:
        now += [s for s in wanting if s not in now][:short]
    now = now or list(wanting)[::2]
    return {s: wanting[s] for s in now}, [s for s in wanting if s not in now]
