"""Links that decide how many drafts are accepted, which random weights cannot."""

import multiprocessing
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from multiprocessing.connection import Connection
from typing import Any

from paceline_workers.link.client import SocketLink
from paceline_workers.link.messages import Draft, DraftReply, DraftRequest, Link
from paceline_workers.link.server import DraftServer
from paceline_workers.requests import Sampling
from tools.gpu_check.synthetic import Pair

NOISE_ALONE = Sampling(temperature=1e6)
"""At this temperature the noise decides every token, so the real drafter guesses them all."""


class SpoilingLink:
    """Passes a real drafter's perfect drafts on, with the one after the first `accepted` spoilt."""

    def __init__(self, link: Link, accepted: int) -> None:
        self._link, self._accepted = link, accepted
        self.alive, self.local = True, link.local

    def send(self, request: DraftRequest) -> None:
        self._link.send(request)

    def receive(self, timeout: float) -> DraftReply | None:
        reply = self._link.receive(timeout)
        for tokens, _ in reply.drafts.values() if reply else ():
            if len(tokens) > self._accepted:
                tokens[self._accepted] ^= 1
        return reply

    def close(self) -> None:
        self.alive = False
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


@contextmanager
def drafter_process(pair: Pair, positions: int, pages: int) -> Iterator[Link]:
    """A drafter on the same card, across a loopback socket."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(pair, positions, pages, theirs), daemon=True)
    process.start()
    theirs.close()
    try:
        yield SocketLink(ours.recv(), timeout=10)
    finally:
        process.kill()
        process.join()


def _serve(pair: Pair, positions: int, pages: int, pipe: "Connection[Any, Any]") -> None:
    pipe.send(DraftServer(pair.drafter(positions, pages), "127.0.0.1").lease("gpu-check"))
    pipe.recv()
