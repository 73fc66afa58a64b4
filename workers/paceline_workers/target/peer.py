"""What a target knows of one drafter: what it has been sent, and what it has answered."""

import time
from dataclasses import dataclass

from paceline_kernels.layout import chain
from paceline_workers.draft_costs import DraftBatch
from paceline_workers.link.futures import FutureTokens
from paceline_workers.link.messages import (
    NO_DRAFT,
    Ask,
    Draft,
    DraftReply,
    DraftRequest,
    Finished,
    Link,
    Update,
)
from paceline_workers.target.features import FeatureStore, Span
from paceline_workers.target.sequence import Sequence
from paceline_workers.target.tally import Tally

DEAD_AFTER_SECONDS = 5.0
# The features in one message, so that a long prompt goes in pieces and stalls nobody's drafts.
PIECE_BYTES, PIECE_ROWS = 32 * 2**20, 512
# A whole model may need seconds for that many, so its pieces start small and follow its speed.
FIRST_PIECE_ROWS, PIECE_SECONDS = 64, 0.5


@dataclass
class _Progress:
    tokens: int = 0
    features: int = 0
    asked: tuple[int, Ask] | None = None
    """What the unanswered message asks for, and after how many tokens."""
    draft: tuple[int, Draft] = (0, NO_DRAFT)


class Peer:
    """At most one message is unanswered, so a slow drafter builds no backlog."""

    def __init__(
        self,
        link: Link,
        features: FeatureStore,
        vocab_size: int,
        tally: Tally,
        futures: FutureTokens | None,
    ) -> None:
        self.link, self._features, self._vocab_size = link, features, vocab_size
        self._futures = futures if link.local else None
        self.sequences: dict[Sequence, _Progress] = {}
        self.released: list[str] = []
        self._finished: list[Finished] = []
        self.late = False
        """Whether the unanswered message has already kept a request in `auto` waiting."""
        self.last_batch = DraftBatch()
        self.stepwise = True
        """What it last said of itself. Until then, it may be the kind that needs most care."""
        self._round, self._tally = 0, tally
        self._piece_rows, self._piece_was_full = FIRST_PIECE_ROWS, False
        self._sent_at: float | None = None

    def attach(self, sequence: Sequence) -> None:
        self.sequences[sequence] = _Progress()

    def release(self, sequence: Sequence, ended: bool = False) -> None:
        progress = self.sequences.pop(sequence, None)
        if progress and (progress.tokens or (ended and sequence.generated)):
            self.released.append(sequence.id)
            if ended:
                reply = sequence.tokens[len(sequence.request.prompt) :]
                self._finished.append(Finished(reply, sequence.request.cache_scope))

    def draft(self, sequence: Sequence) -> Draft | None:
        """The answer for where the sequence now stands, cut to its present budget."""
        length, draft = self.sequences[sequence].draft
        if length != len(sequence.tokens):
            return None
        budget = sequence.budget
        return Draft(draft.tokens[:budget], draft.parents[: budget + 1])

    def has_asked(self, sequence: Sequence) -> bool:
        """Whether its draft is here, or on its way."""
        progress, length = self.sequences[sequence], len(sequence.tokens)
        return progress.draft[0] == length or bool(progress.asked and progress.asked[0] == length)

    def send(self, asking: list[Sequence], feeding: list[Sequence]) -> None:
        """One message, if there is anything to say. Those nearest to being up to date go first."""
        row_bytes, updates, spans = self._features.row_bytes, [], []
        room = self._piece_rows if self.stepwise else PIECE_ROWS if row_bytes else 2**30
        room = max(1, min(room, PIECE_BYTES // row_bytes)) if row_bytes else room
        lags = {s: max(0, s.cached - self.sequences[s].features) for s in (*asking, *feeding)}
        if sum(lags.values()) > room:  # Otherwise the batch's order keeps their rows together.
            asking = sorted(asking, key=lags.__getitem__)
        for index, sequence in enumerate(asking + [each for each in feeding if lags[each]]):
            start, lag = self.sequences[sequence].features, lags[sequence]
            # What need not leave the device costs a message nothing.
            free = self.link.local and self._features.on_device(sequence, start)
            if free or room:
                rows = lag if free else min(room, lag)
                updates.append(update := self._update(sequence, rows, index < len(asking)))
                spans.append(Span(sequence, range(start, start + update.rows)))
                room -= 0 if free else update.rows
        if updates or self.released:
            self._round, self._sent_at = self._round + 1, time.monotonic()
            self._piece_was_full = not room
            features = self._features.read(spans if row_bytes else (), on_host=not self.link.local)
            parts = self.released, updates, features, self._futures, self._finished
            self.link.send(DraftRequest(self._round, *parts))
            self.released, self._finished = [], []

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

    def _update(self, sequence: Sequence, rows: int, asking: bool) -> Update:
        sent, plan, request = self.sequences[sequence], sequence.plan, sequence.request
        caches = self._features.row_bytes or self.stepwise
        # After a prefix hit, first learn how much of it the drafter has too.
        reuse = sequence.reused if caches and not sent.tokens else 0
        end, ask = sent.features + (0 if reuse else rows), None
        if asking and end == sequence.cached:
            budget = sequence.budget
            limits = plan.mode == "tree", budget, sequence.max_depth, plan.prices[:budget]
            noise = request.sampling.temperature, request.sampling.seed % 2**64
            ask = Ask(*limits, *noise, plan.expected, plan.rate)
            sent.asked = len(sequence.tokens), ask
        tokens = sequence.tokens[sent.tokens :]
        update = Update(sequence.id, tokens, end - sent.features, ask, reuse)
        if not sent.tokens:
            update = update._replace(
                cache_salt=request.cache_scope,
                prediction=list(request.prediction),
                prompt_length=len(request.prompt),
            )
        sent.tokens, sent.features = len(sequence.tokens), end
        return update

    def _take(self, reply: DraftReply) -> None:
        self._sent_at, self.late = None, False
        self.stepwise = reply.stepwise
        if reply.drafts:
            self.last_batch = DraftBatch(reply.seconds, reply.shared)
        if self._piece_was_full and reply.seconds > 0:
            rows = self._piece_rows * min(2, PIECE_SECONDS / reply.seconds)
            self._piece_rows = min(max(int(rows), 16), PIECE_ROWS)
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
            if sequence.id in reply.resend:
                self.released.append(sequence.id)
                self.sequences[sequence] = _Progress(draft=progress.draft)

    def _is_sound(self, draft: Draft, ask: Ask) -> bool:
        tokens, parents = draft
        if len(tokens) > ask.budget or len(parents) != len(tokens) + 1 or parents[0] != -1:
            return False
        future = self._futures and tokens and tokens[0] in self._futures.ids
        if tokens and not (future or 0 <= min(tokens) <= max(tokens) < self._vocab_size):
            return False
        if parents == list(chain(len(parents))):
            return len(tokens) <= ask.max_depth
        depths = [0]
        for parent in parents[1:]:
            if not 0 <= parent < len(depths):
                return False
            depths.append(depths[parent] + 1)
        return max(depths) <= ask.max_depth
