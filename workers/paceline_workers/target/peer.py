"""What a target knows of one drafter: what it has been sent, and what it has answered."""

import time
from dataclasses import dataclass

from paceline_workers.link.features import to_bytes
from paceline_workers.link.messages import (
    NO_DRAFT,
    Ask,
    Draft,
    DraftReply,
    DraftRequest,
    Link,
    Update,
)
from paceline_workers.target.features import FeatureStore
from paceline_workers.target.sequence import Sequence
from paceline_workers.target.tally import Tally

DEAD_AFTER_SECONDS = 5.0
# The features in one message, so that a long prompt goes in pieces and stalls nobody's drafts.
PIECE_BYTES, PIECE_ROWS = 32 * 2**20, 512


@dataclass
class _Progress:
    tokens: int = 0
    features: int = 0
    asked: tuple[int, Ask] | None = None
    """What the unanswered message asks for, and after how many tokens."""
    draft: tuple[int, Draft] | None = None


class Peer:
    """At most one message is unanswered, so a slow drafter builds no backlog."""

    def __init__(self, link: Link, features: FeatureStore, vocab_size: int, tally: Tally) -> None:
        self.link, self._features, self._vocab_size = link, features, vocab_size
        self.sequences: dict[Sequence, _Progress] = {}
        self.released: list[str] = []
        self.late = False
        """Whether the unanswered message has already kept an impatient request waiting."""
        self.seconds = 0.0
        """What the drafter took over its last answer."""
        self._round, self._tally = 0, tally
        self._sent_at: float | None = None

    def attach(self, sequence: Sequence) -> None:
        self.sequences[sequence] = _Progress()

    def release(self, sequence: Sequence) -> None:
        progress = self.sequences.pop(sequence, None)
        if progress and progress.tokens:
            self.released.append(sequence.id)

    def draft(self, sequence: Sequence) -> Draft | None:
        """The answer for where the sequence now stands, cut to its present budget."""
        length, (tokens, parents) = self.sequences[sequence].draft or (0, ([], []))
        budget = sequence.plan.budget
        return (
            Draft(tokens[:budget], parents[: budget + 1])
            if length == len(sequence.tokens)
            else None
        )

    def has_asked(self, sequence: Sequence) -> bool:
        """Whether its draft is here, or on its way."""
        progress = self.sequences[sequence]
        return any(
            each and each[0] == len(sequence.tokens) for each in (progress.asked, progress.draft)
        )

    def lag(self, sequence: Sequence) -> int:
        return max(0, sequence.cached - self.sequences[sequence].features)

    def send(self, asking: list[Sequence], feeding: list[Sequence]) -> None:
        """One message, if there is anything to say. Those nearest to being up to date go first."""
        room = (
            max(1, min(PIECE_ROWS, PIECE_BYTES // self._features.row_bytes))
            if self._features.row_bytes
            else 2**30
        )
        updates = []
        for sequence in sorted(asking, key=self.lag) + [each for each in feeding if self.lag(each)]:
            if room:
                before = self.lag(sequence)
                updates.append(self._update(sequence, room, sequence in asking))
                room -= before - self.lag(sequence)
        if updates or self.released:
            self._round, self._sent_at = self._round + 1, time.monotonic()
            self.link.send(DraftRequest(self._round, self.released, updates, self._features.type))
            self.released = []

    def wait(self, deadline: float) -> bool:
        """Whether nothing is unanswered by the deadline."""
        while self._sent_at is not None:
            dead_at, began = self._sent_at + DEAD_AFTER_SECONDS, time.monotonic()
            reply = self.link.receive(max(0.0, min(deadline, dead_at) - began))
            if reply is None:
                if time.monotonic() >= dead_at:
                    self.link.close()
                return False
            if reply.round == self._round:
                if began < self._sent_at + reply.seconds:
                    self._tally.trips += 1
                    self._tally.trip_seconds += max(
                        0, time.monotonic() - self._sent_at - reply.seconds
                    )
                self._take(reply)
        return True

    def _update(self, sequence: Sequence, room: int, asking: bool) -> Update:
        sent, plan, sampling = self.sequences[sequence], sequence.plan, sequence.request.sampling
        # After a prefix hit, first learn how much of it the drafter has too.
        reuse = sequence.reused if self._features.row_bytes and not sent.tokens else 0
        end = sent.features + (0 if reuse else min(room, self.lag(sequence)))
        ask = None
        if asking and end == sequence.cached:
            branching, seed = plan.mode == "tree", sampling.seed % 2**64
            ask = Ask(
                branching, plan.budget, sequence.max_depth, plan.prices, sampling.temperature, seed
            )
            sent.asked = len(sequence.tokens), ask
        tokens = sequence.tokens[sent.tokens :]
        features = to_bytes(self._features.read(sequence, sent.features, end))
        update, request = Update(sequence.id, tokens, features, ask, reuse), sequence.request
        if not sent.tokens:
            update = update._replace(
                cache_salt=request.cache_salt,
                prediction=list(request.prediction),
                prompt_length=len(request.prompt),
            )
        sent.tokens, sent.features = len(sequence.tokens), end
        return update

    def _take(self, reply: DraftReply) -> None:
        self._sent_at, self.late, self.seconds = None, False, reply.seconds
        for sequence, progress in self.sequences.items():
            if progress.tokens and not progress.features:
                progress.features = min(max(reply.reused.get(sequence.id, 0), 0), sequence.reused)
            draft, asked = reply.drafts.get(sequence.id), progress.asked
            if asked:
                sound = draft and self._is_sound(draft, asked[1])
                progress.draft, progress.asked = (
                    (asked[0], draft if draft and sound else NO_DRAFT),
                    None,
                )

    def _is_sound(self, draft: Draft, ask: Ask) -> bool:
        if len(draft.tokens) > ask.budget or len(draft.parents) != len(draft.tokens) + 1:
            return False
        depths = [0]
        for token, parent in zip(draft.tokens, draft.parents[1:], strict=True):
            if not (0 <= token < self._vocab_size and 0 <= parent < len(depths)):
                return False
            depths.append(depths[parent] + 1)
        return draft.parents[0] == -1 and max(depths) <= ask.max_depth
