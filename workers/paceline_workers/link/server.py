"""A drafter's end of the link: one thread that owns the engine and every target's socket."""

import logging
import selectors
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from pydantic import TypeAdapter

from paceline_workers.drafter.engine import Accepted, DrafterEngine
from paceline_workers.link.admission import Admission
from paceline_workers.link.lease import Lease
from paceline_workers.link.messages import DraftRequest
from paceline_workers.link.wire import Connection, decode

logger = logging.getLogger(__name__)

_REQUEST = TypeAdapter(DraftRequest)
HUNG_SECONDS = 60.0


class DraftServer:
    def __init__(self, engine: DrafterEngine, host: str) -> None:
        self.engine = engine
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        self._listener = socket.create_server((host, 0), family=family)
        self._listener.setblocking(False)
        self._address = host, self._listener.getsockname()[1]
        self._admission = Admission()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)
        self._stopping = False
        self._failure: Exception | None = None
        self._polled_at = time.monotonic()
        self._thread = threading.Thread(target=self._run, name="drafter", daemon=True)
        self._thread.start()

    def lease(self, holder: str) -> Lease:
        return Lease(*self._address, ticket=self._admission.ticket(holder))

    def is_connected(self, holder: str) -> bool:
        return self._admission.is_connected(holder)

    def check(self) -> None:
        """Raises if the engine has failed, or if one batch has taken far too long."""
        if self._failure:
            raise RuntimeError(f"the drafter has failed: {self._failure!r}")
        if time.monotonic() - self._polled_at > HUNG_SECONDS:
            raise RuntimeError(f"a batch of drafts has taken over {HUNG_SECONDS:.0f} s")

    def close(self) -> None:
        self._stopping = True
        self._thread.join()

    def _run(self) -> None:
        try:
            while not self._stopping:
                self._poll()
        except Exception as error:  # After a CUDA fault, only a new process can draft again.
            logger.exception("The drafter failed")
            self._failure = error
        self._listener.close()
        for key in list(self._selector.get_map().values()):
            if key.data:
                self._drop(key.data)
        self._selector.close()

    def _poll(self) -> None:
        self._polled_at = time.monotonic()
        waiting: dict[Connection, Accepted] = {}
        while not (ready := self._selector.select(timeout=0)) and self.engine.work_ahead():
            pass
        for key, _ in ready or self._selector.select(timeout=0.25):
            if not key.data:
                self._accept()
                continue
            with self._guarded(key.data):
                if message := self._read(key.data):
                    waiting[key.data] = message
        if waiting:
            self._answer(waiting)
        for connection in self._admission.overdue():
            self._drop(connection)

    def _accept(self) -> None:
        try:
            connection = self._admission.meet(self._listener.accept()[0])
        except OSError:
            return
        self._selector.register(connection.socket, selectors.EVENT_READ, connection)

    @contextmanager
    def _guarded(self, connection: Connection) -> Iterator[None]:
        """Whatever goes wrong ends this connection alone; its target will open another."""
        try:
            yield
        except Exception as error:
            if not isinstance(error, OSError) and not self._admission.is_stranger(connection):
                logger.warning("Closing a link whose message could not be answered: %r", error)
            self._drop(connection)

    def _read(self, connection: Connection) -> Accepted | None:
        connection.pump()
        frame = connection.next_frame()
        if frame is not None and self._admission.is_stranger(connection):
            self._admission.admit(connection, frame)
            frame = connection.next_frame()
        if frame is not None and connection.next_frame() is not None:
            raise ValueError("a second message came before the answer to the first")
        self._send(connection)
        return None if frame is None else self.engine.accept(connection, decode(_REQUEST, frame))

    def _answer(self, waiting: dict[Connection, Accepted]) -> None:
        """All that has arrived, from however many targets, is one batch.

        Each message has been found sound, so an error here is the drafter's own, and ends it.
        """
        replies = self.engine.answer(list(waiting.values()))
        for connection, reply in zip(waiting, replies, strict=True):
            with self._guarded(connection):
                self._send(connection, reply)

    def _send(self, connection: Connection, *messages: object) -> None:
        for message in messages:
            connection.send(message)
        writing = selectors.EVENT_WRITE if connection.unsent else 0
        self._selector.modify(connection.socket, selectors.EVENT_READ | writing, connection)

    def _drop(self, connection: Connection) -> None:
        self._admission.forget(connection)
        self._selector.unregister(connection.socket)
        connection.socket.close()
        self.engine.forget(connection)
