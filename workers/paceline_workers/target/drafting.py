"""The target's side of drafting: keep drafters up to date, and wait only as long as is wise."""

import logging
import time
from dataclasses import dataclass, field

from paceline_workers.link.features import to_bytes
from paceline_workers.link.messages import (
    NO_DRAFT,
    Ask,
    Draft,
    DraftRequest,
    FeatureType,
    Link,
    Update,
)
from paceline_workers.target.features import FeatureStore
from paceline_workers.target.sequence import Sequence

logger = logging.getLogger(__name__)

DEAD_AFTER_SECONDS = 5.0
# A message carries at most this much of the features, so that a long prompt goes in pieces.
PIECE_BYTES = 4 * 2**20


@dataclass
class _Progress:
    """How much of a sequence a drafter has been sent."""

    tokens: int = 0
    features: int = 0


@dataclass
class _Peer:
    """One drafter. At most one message is unanswered, so a slow drafter builds no backlog."""

    link: Link
    feature_type: FeatureType
    sequences: dict[Sequence, _Progress] = field(default_factory=dict)
    released: list[str] = field(default_factory=list)
    round: int = 0
    sent_at: float | None = None

    def send(self, updates: list[Update]) -> None:
        self.round += 1
        self.sent_at = time.monotonic()
        self.link.send(DraftRequest(self.round, self.released, updates, self.feature_type))
        self.released = []

    def flush(self) -> None:
        if self.released and self.wait(deadline=0) is not None:
            self.send([])

    def wait(self, deadline: float) -> dict[str, Draft] | None:
        """The drafts that answer the last message; None if it is still unanswered at `deadline`."""
        while self.sent_at is not None:
            dead_at = self.sent_at + DEAD_AFTER_SECONDS
            reply = self.link.receive(max(0.0, min(deadline, dead_at) - time.monotonic()))
            if reply is None:
                if time.monotonic() >= dead_at:
                    self.link.close()
                return None
            if reply.round == self.round:
                self.sent_at = None
                return reply.drafts
        return {}


class Drafting:
    def __init__(self, features: FeatureStore, vocab_size: int) -> None:
        self._features = features
        self._vocab_size = vocab_size
        self._peers: dict[Link, _Peer] = {}

    def attach(self, sequence: Sequence, link: Link) -> None:
        """Draft for a sequence over this link from now on. A new drafter starts from nothing."""
        peer = self._peers.setdefault(link, _Peer(link, self._features.type))
        if sequence not in peer.sequences:
            self.release(sequence)
            peer.sequences[sequence] = _Progress()

    def release(self, sequence: Sequence) -> None:
        for peer in self._peers.values():
            progress = peer.sequences.pop(sequence, None)
            if progress and progress.tokens:
                peer.released.append(sequence.id)

    def flush(self) -> bool:
        """Between steps, tell drafters what to forget. Returns whether any has yet to be told."""
        for peer in self._live_peers():
            peer.flush()
        return any(peer.released for peer in self._peers.values())

    def collect(self, sequences: list[Sequence], timeout: float) -> dict[Sequence, Draft]:
        """Drafts for those whose plan wants one, and whose drafter answers soundly and in time."""
        deadline = time.monotonic() + timeout
        drafts: dict[Sequence, Draft] = {}
        for peer in self._live_peers():
            wanting = [s for s in sequences if s.plan.mode != "off" and s in peer.sequences]
            drafts |= {s: NO_DRAFT for s in wanting if not (s.plan.budget and s.max_depth)}
            drafts |= self._ask(peer, [s for s in wanting if s not in drafts], deadline)
            peer.flush()  # In case nothing was asked, so that the releases had no message to ride.
        return drafts

    def _ask(self, peer: _Peer, wanting: list[Sequence], deadline: float) -> dict[Sequence, Draft]:
        drafts: dict[Sequence, Draft] = {}
        while wanting:
            patient = any(sequence.plan.patient for sequence in wanting)
            # A drafter that is already late gets no more of an impatient request's time.
            if peer.wait(float("inf") if patient else 0) is None:
                break
            updates = self._updates(peer, wanting)
            peer.send(list(updates.values()))
            answers = peer.wait(float("inf") if patient else deadline) or {}
            for sequence, update in updates.items():
                if update.ask:
                    wanting.remove(sequence)
                    draft = answers.get(sequence.id)
                    if draft and self._is_sound(draft, update.ask):
                        drafts[sequence] = draft
            if not patient and time.monotonic() > deadline:
                break
        return drafts

    def _updates(self, peer: _Peer, sequences: list[Sequence]) -> dict[Sequence, Update]:
        """One message's worth, those nearest to being up to date first."""
        room = max(1, PIECE_BYTES // max(1, self._features.row_bytes))
        updates = {}
        for sequence in sorted(sequences, key=lambda s: s.cached - peer.sequences[s].features):
            sent = peer.sequences[sequence]
            end = min(sequence.cached, sent.features + room)
            plan, sampling = sequence.plan, sequence.request.sampling
            ask = Ask(
                branching=plan.mode == "tree",
                budget=plan.budget,
                max_depth=sequence.max_depth,
                prices=plan.prices,
                temperature=sampling.temperature,
                seed=sampling.seed % 2**64,
            )
            updates[sequence] = Update(
                sequence.id,
                sequence.tokens[sent.tokens :],
                to_bytes(self._features.read(sequence, sent.features, end)),
                ask if end == sequence.cached else None,
            )
            room -= end - sent.features
            sent.tokens, sent.features = len(sequence.tokens), end
            if not room:
                break
        return updates

    def _is_sound(self, draft: Draft, ask: Ask) -> bool:
        if len(draft.tokens) > ask.budget or len(draft.parents) != len(draft.tokens) + 1:
            return False
        depths = [0]
        for token, parent in zip(draft.tokens, draft.parents[1:], strict=True):
            if not (0 <= token < self._vocab_size and 0 <= parent < len(depths)):
                return False
            depths.append(depths[parent] + 1)
        return draft.parents[0] == -1 and max(depths) <= ask.max_depth

    def _live_peers(self) -> list[_Peer]:
        for link in [link for link in self._peers if not link.alive]:
            if self._peers.pop(link).sequences:
                logger.warning(
                    "A drafter is gone; its requests decode plainly until another is found"
                )
        return list(self._peers.values())
