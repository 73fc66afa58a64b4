"""The link to a drafter in the same process: the same messages, without the socket."""

import logging

from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.messages import DraftReply, DraftRequest

logger = logging.getLogger(__name__)


class LocalLink:
    local = True

    def __init__(self, engine: DrafterEngine) -> None:
        self.engine = engine
        self.alive = True
        self._reply: DraftReply | None = None

    def send(self, request: DraftRequest) -> None:
        try:
            (self._reply,) = self.engine.answer([self.engine.accept(self, request)])
        except Exception:
            # As over a socket: the target goes on without this drafter.
            logger.exception("The drafter failed")
            self.close()

    def receive(self, timeout: float) -> DraftReply | None:
        reply, self._reply = self._reply, None
        return reply

    def close(self) -> None:
        self.alive = False
        self.engine.forget(self)
