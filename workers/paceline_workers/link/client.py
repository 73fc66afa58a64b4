"""A target's end of the link. The engine's thread reads the socket itself, to save a wake-up."""

import logging
import selectors
import socket
import time

from pydantic import TypeAdapter

from paceline_workers.link.lease import Lease
from paceline_workers.link.messages import DraftReply, DraftRequest
from paceline_workers.link.tls import ray_tls
from paceline_workers.link.wire import Connection, Frame, decode

logger = logging.getLogger(__name__)

_REPLY = TypeAdapter(DraftReply)


class SocketLink:
    local = False

    def __init__(self, lease: Lease, timeout: float) -> None:
        """Connect and show the ticket. Raises OSError unless the drafter accepts it in time."""
        tls, sock = ray_tls(server=False), socket.create_connection(lease[:2], timeout)
        self._connection = Connection(
            tls.wrap_socket(sock, server_hostname=lease.host) if tls else sock
        )
        self._selector = selectors.PollSelector()
        self._selector.register(self._connection.socket, selectors.EVENT_READ)
        self.alive = True
        self._send(lease.ticket)
        if self._next_frame(time.monotonic() + timeout) is None:
            self.close()
            raise ConnectionError(
                f"the drafter at {lease.host}:{lease.port} did not take the ticket"
            )

    def send(self, request: DraftRequest) -> None:
        self._send(request)

    def receive(self, timeout: float) -> DraftReply | None:
        deadline = time.monotonic() + timeout
        while (frame := self._next_frame(deadline)) is not None:
            try:
                return decode(_REPLY, frame)
            except ValueError:
                logger.warning("Dropped a malformed answer from a drafter")
        return None

    def close(self) -> None:
        self.alive = False
        self._connection.socket.close()

    def _send(self, message: object) -> None:
        try:
            self._connection.send(message)
        except OSError:
            self.close()

    def _next_frame(self, deadline: float) -> Frame | None:
        connection = self._connection
        try:
            while self.alive:
                if (frame := connection.next_frame()) is not None:
                    return frame
                writing = selectors.EVENT_WRITE if connection.unsent else 0
                self._selector.modify(connection.socket, selectors.EVENT_READ | writing)
                if not self._selector.select(max(0.0, deadline - time.monotonic())):
                    break
                connection.pump()
        except OSError:
            self.close()
        return None
