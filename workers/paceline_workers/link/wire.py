"""Length-prefixed msgpack over TCP. Nothing received is trusted, and nothing is unpickled."""

import socket
import struct
from typing import NamedTuple, TypeVar

import msgpack
from pydantic import TypeAdapter

MAX_FRAME_BYTES = 64 * 2**20
_LENGTH = struct.Struct(">I")

T = TypeVar("T")


class Lease(NamedTuple):
    """Where a drafter listens, and the ticket that opens a connection to it."""

    host: str
    port: int
    ticket: str


def decode(kind: TypeAdapter[T], frame: bytes) -> T:
    """Raises ValueError for anything but a message of this kind."""
    return kind.validate_python(msgpack.unpackb(frame))


class Connection:
    """Frames over a socket that never blocks. Its owner waits for readiness and calls `pump`."""

    def __init__(self, sock: socket.socket, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self.max_frame_bytes = max_frame_bytes
        self.unsent = bytearray()
        self._unread = bytearray()

    def send(self, message: object) -> None:
        frame = msgpack.packb(message)
        self.unsent += _LENGTH.pack(len(frame)) + frame
        self._write()

    def pump(self) -> None:
        """Move what bytes can be moved. Raises OSError once the other end has gone."""
        self._write()
        try:
            data = self.socket.recv(2**20)
        except BlockingIOError:
            return
        if not data:
            raise ConnectionError("the other end closed the link")
        self._unread += data

    def next_frame(self) -> bytes | None:
        if len(self._unread) < _LENGTH.size:
            return None
        (length,) = _LENGTH.unpack_from(self._unread)
        if length > self.max_frame_bytes:
            raise ConnectionError(f"a frame of {length} bytes is over the limit")
        end = _LENGTH.size + length
        if len(self._unread) < end:
            return None
        frame = bytes(self._unread[_LENGTH.size : end])
        del self._unread[:end]
        return frame

    def _write(self) -> None:
        try:
            if self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
