"""A drafter's end of the link: one thread that owns the engine and every target's socket."""

import logging
import secrets
import selectors
import socket
import threading
import time

from pydantic import TypeAdapter

from paceline_workers.drafter.engine import DrafterEngine
from paceline_workers.link.messages import DraftRequest
from paceline_workers.link.wire import MAX_FRAME_BYTES, Connection, Lease, decode

logger = logging.getLogger(__name__)

_TICKET, _REQUEST = TypeAdapter(str), TypeAdapter(DraftRequest)
# What a connection is allowed before it has shown the ticket.
_STRANGER_BYTES, _STRANGER_SECONDS = 256, 5.0


class DraftServer:
    def __init__(self, engine: DrafterEngine, host: str) -> None:
        self.engine = engine
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self._listener.setblocking(False)
        self._address = host, self._listener.getsockname()[1]
        self._secret = secrets.token_hex(16)
        self._holders: dict[Connection, str] = {}
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._strangers: dict[Connection, float] = {}
        self._stopping = False
        self.thread = threading.Thread(target=self._serve, name="drafter", daemon=True)
        self.thread.start()

    def lease(self, holder: str) -> Lease:
        return Lease(*self._address, ticket=f"{self._secret}:{holder}")

    def is_connected(self, holder: str) -> bool:
        return holder in list(self._holders.values())

    def close(self) -> None:
        self._stopping = True
        self.thread.join()

    def _serve(self) -> None:
        while not self._stopping:
            for key, _ in self._selector.select(timeout=0.25):
                if key.data:
                    self._attend(key.data)
                else:
                    self._accept()
            for connection, deadline in list(self._strangers.items()):
                if time.monotonic() > deadline:
                    self._drop(connection)
        for key in list(self._selector.get_map().values()):
            if key.data:
                self._drop(key.data)
        self._selector.close()
        self._listener.close()

    def _accept(self) -> None:
        try:
            connection = Connection(self._listener.accept()[0], _STRANGER_BYTES)
        except OSError:
            return
        self._strangers[connection] = time.monotonic() + _STRANGER_SECONDS
        self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    def _attend(self, connection: Connection) -> None:
        """Whatever goes wrong ends this connection alone; its target will open another."""
        try:
            connection.pump()
            while (frame := connection.next_frame()) is not None:
                connection.send(self._answer(connection, frame))
            writing = selectors.EVENT_WRITE if connection.unsent else 0
            self._selector.modify(connection.socket, selectors.EVENT_READ | writing, connection)
        except Exception as error:
            if not isinstance(error, OSError) and connection not in self._strangers:
                logger.exception("Closing a link after a message that could not be answered")
            self._drop(connection)

    def _answer(self, connection: Connection, frame: bytes) -> object:
        if connection not in self._strangers:
            return self.engine.answer(connection, decode(_REQUEST, frame))
        secret, _, holder = decode(_TICKET, frame).partition(":")
        if not secrets.compare_digest(secret.encode(), self._secret.encode()):
            raise PermissionError("wrong ticket")
        del self._strangers[connection]
        self._holders[connection] = holder
        connection.max_frame_bytes = MAX_FRAME_BYTES
        return True

    def _drop(self, connection: Connection) -> None:
        self._strangers.pop(connection, None)
        self._holders.pop(connection, None)
        self._selector.unregister(connection.socket)
        connection.socket.close()
        self.engine.forget(connection)
