"""Length-prefixed msgpack over TCP. Nothing received is trusted, and nothing is unpickled.

A frame is two lengths, a message, and the bytes of the one tensor that the message may hold. Unless
they are few, those go from the sender's tensor to the receiver's with no copy on either side.
"""

import socket
import ssl
import struct
from collections import deque
from contextlib import suppress
from typing import Annotated, Any, NamedTuple, TypeVar

import msgpack
import torch
from pydantic import PlainValidator, TypeAdapter, ValidationError, ValidationInfo
from torch import Tensor

MAX_FRAME_BYTES = 64 * 2**20
_READ_BYTES = 2**16
_MAX_NAMED_ERRORS = 10
_LENGTHS = struct.Struct(">II")
_TENSOR_TYPES = (torch.float32, torch.bfloat16, torch.uint8)
_WOULD_BLOCK = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

T = TypeVar("T")


class Frame(NamedTuple):
    message: bytes
    payload: Tensor | None


def _rows(described: object, info: ValidationInfo) -> Tensor:
    if not isinstance(described, msgpack.ExtType) or described.code >= len(_TENSOR_TYPES):
        raise ValueError("not a tensor of a known type")
    dtype, width = _TENSOR_TYPES[described.code], int.from_bytes(described.data)
    payload: Tensor | None = info.context
    if payload is None or not width or len(payload) % (width * dtype.itemsize):
        raise ValueError("a tensor is not whole rows")
    return payload.view(dtype).view(-1, width)


Rows = Annotated[Tensor, PlainValidator(_rows)]
"""Only such a field is given a frame's bytes. A list would go through them a row at a time."""


def decode(kind: TypeAdapter[T], frame: Frame) -> T:
    """Raises ValueError for anything but a message of this kind."""
    try:
        return kind.validate_python(msgpack.unpackb(frame.message), context=frame.payload)
    except ValidationError as error:
        if error.error_count() > _MAX_NAMED_ERRORS:
            raise ValueError(f"a message has {error.error_count()} wrong values") from None
        raise


def encode(message: object) -> list[memoryview]:
    """A frame, in pieces."""
    payloads: list[memoryview] = []

    def describe(rows: Tensor) -> Any:
        payloads.append(rows.view(torch.uint8).flatten().numpy().data)
        return msgpack.ExtType(_TENSOR_TYPES.index(rows.dtype), rows.shape[1].to_bytes(4))

    packed = msgpack.packb(message, default=describe)
    return [memoryview(_LENGTHS.pack(len(packed), sum(map(len, payloads))) + packed), *payloads]


class Connection:
    """Frames over a socket that never blocks. Its owner waits for readiness and calls `pump`."""

    def __init__(self, sock: socket.socket, max_frame_bytes: int = MAX_FRAME_BYTES) -> None:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        self.socket = sock
        self.max_frame_bytes = max_frame_bytes
        self.unsent: deque[memoryview] = deque()
        self._unread = bytearray()
        self._arriving: Frame | None = None
        self._unfilled = memoryview(b"")
        """What has yet to come of that frame's payload."""

    def send(self, message: object) -> None:
        pieces = encode(message)
        small = sum(map(len, pieces)) < _READ_BYTES  # A copy then costs less than a second write.
        self.unsent += [memoryview(b"".join(pieces))] if small else pieces
        self._write()

    def pump(self) -> None:
        """Move what bytes can be moved. Raises OSError once the other end has gone."""
        self._write()
        with suppress(*_WOULD_BLOCK):
            if not self._unfilled:
                count = len(data := self.socket.recv(_READ_BYTES))
                self._unread += data
            # TLS gives one record of 16 KiB at a time.
            while self._unfilled and (count := self.socket.recv_into(self._unfilled)):
                self._unfilled = self._unfilled[count:]
            if not count:
                raise ConnectionError("the other end closed the link")

    def next_frame(self) -> Frame | None:
        frame = self._arriving or self._start_frame()
        self._arriving = frame if self._unfilled else None
        return None if self._unfilled else frame

    def _start_frame(self) -> Frame | None:
        if len(self._unread) < _LENGTHS.size:
            return None
        length, size = _LENGTHS.unpack_from(self._unread)
        if length + size > self.max_frame_bytes:
            raise ConnectionError(f"a frame of {length + size} bytes is over the limit")
        end, payload = _LENGTHS.size + length, None
        if len(self._unread) < end:
            return None
        if size:  # Pinned in a process that uses a GPU, which can then read it from here.
            payload = torch.empty(size, dtype=torch.uint8, pin_memory=torch.cuda.is_initialized())
            early, memory = self._unread[end : end + size], payload.numpy().data
            memory[: len(early)], self._unfilled = early, memory[len(early) :]
        message = bytes(self._unread[_LENGTHS.size : end])
        del self._unread[: end + size]
        return Frame(message, payload)

    def _write(self) -> None:
        with suppress(*_WOULD_BLOCK):
            while self.unsent:
                self.unsent[0] = self.unsent[0][self.socket.send(self.unsent[0]) :]
                if not self.unsent[0]:
                    self.unsent.popleft()
