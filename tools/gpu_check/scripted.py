"""Links that decide how many drafts are accepted, which random weights cannot."""

from collections.abc import Mapping

from paceline_workers.link.messages import Ask, Draft, DraftReply, DraftRequest, Link
from paceline_workers.requests import Sampling

NOISE_ALONE = Sampling(temperature=1e6)
"""At this temperature the noise decides every token, so the real drafter guesses them all."""


class SpoilingLink:
    """Passes a real drafter's perfect drafts on, with the one after the first `accepted` spoilt.

    A drafter that is sure of itself makes no branches, so wrong ones fill a tree to its budget.
    """

    def __init__(self, link: Link, accepted: int) -> None:
        self._link, self._accepted = link, accepted
        self.local = link.local
        self._asks: dict[str, Ask | None] = {}

    @property
    def alive(self) -> bool:
        return self._link.alive

    def send(self, request: DraftRequest) -> None:
        self._asks = {update.request_id: update.ask for update in request.updates}
        self._link.send(request)

    def receive(self, timeout: float) -> DraftReply | None:
        reply = self._link.receive(timeout)
        for request_id, (tokens, parents) in reply.drafts.items() if reply else ():
            if len(tokens) > self._accepted:
                tokens[self._accepted] ^= 1
            if (ask := self._asks[request_id]) and ask.branching:
                siblings = slice(ask.budget - len(tokens))
                parents += parents[1:][siblings]
                tokens += [token ^ 2 for token in tokens[siblings]]
        return reply

    def close(self) -> None:
        self._link.close()


class ReplayingLink:
    """Drafts each request's known text, in a tree behind a wrong first sibling."""

    def __init__(self, texts: Mapping[str, list[int]]) -> None:
        self._rest = dict(texts)
        self._reply: DraftReply | None = None
        self.alive = self.local = True

    def send(self, request: DraftRequest) -> None:
        self._reply = DraftReply(request.round, {})
        for request_id, tokens, _, ask, *_ in request.updates:
            rest = self._rest[request_id] = self._rest[request_id][len(tokens) :]
            if ask:
                wrong = [rest[0] ^ 1] if ask.branching else []
                right = rest[: min(ask.budget - len(wrong), ask.max_depth)]
                parents = [-1, *[0] * len(wrong), 0, *range(len(wrong) + 1, len(wrong + right))]
                self._reply.drafts[request_id] = Draft(wrong + right, parents)

    def receive(self, timeout: float) -> DraftReply | None:
        return self._reply

    def close(self) -> None:
        self.alive = False
