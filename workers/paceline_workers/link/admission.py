"""Who may use a drafter's port: a connection is a stranger until its first frame shows a ticket."""

import secrets
import socket
import time

from pydantic import TypeAdapter

from paceline_workers.link.tls import ray_tls
from paceline_workers.link.wire import MAX_FRAME_BYTES, Connection, Frame, decode

_TICKET = TypeAdapter(str)
_STRANGER_BYTES, _STRANGER_SECONDS = 256, 5.0


class Admission:
    """`ticket` and `is_connected` may be called from any thread."""

    def __init__(self) -> None:
        self._secret, self._tls = secrets.token_hex(16), ray_tls(server=True)
        self._deadlines: dict[Connection, float] = {}
        self._holders: dict[Connection, str] = {}

    def ticket(self, holder: str) -> str:
        return f"{self._secret}:{holder}"

    def is_connected(self, holder: str) -> bool:
        return holder in list(self._holders.values())

    def meet(self, sock: socket.socket) -> Connection:
        """A stranger gets few bytes and little time."""
        if self._tls:  # The handshake happens as it is read, so a slow one holds up nobody.
            sock = self._tls.wrap_socket(sock, server_side=True, do_handshake_on_connect=False)
        connection = Connection(sock, _STRANGER_BYTES)
        self._deadlines[connection] = time.monotonic() + _STRANGER_SECONDS
        return connection

    def is_stranger(self, connection: Connection) -> bool:
        return connection in self._deadlines

    def admit(self, connection: Connection, frame: Frame) -> None:
        """Raises unless the frame holds one of our tickets."""
        secret, _, holder = decode(_TICKET, frame).partition(":")
        if not secrets.compare_digest(secret.encode(), self._secret.encode()):
            raise PermissionError("wrong ticket")
        del self._deadlines[connection]
        self._holders[connection] = holder
        connection.max_frame_bytes = MAX_FRAME_BYTES
        connection.send(True)

    def overdue(self) -> list[Connection]:
        return [each for each, deadline in self._deadlines.items() if time.monotonic() > deadline]

    def forget(self, connection: Connection) -> None:
        self._deadlines.pop(connection, None)
        self._holders.pop(connection, None)
