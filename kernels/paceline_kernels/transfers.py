"""Copies between the host and a device. They go through pinned memory, so neither side waits."""

from array import array
from collections.abc import Sequence

import torch
from torch import Tensor


def words(values: "Sequence[int] | array[int] | bytearray") -> Tensor:
    """As int32 on the host. An array or a bytearray is viewed, not copied."""
    data = values if isinstance(values, array | bytearray) else array("i", values)
    return torch.frombuffer(data, dtype=torch.int32)


def upload(values: Tensor, device: torch.device) -> Tensor:
    return _pinned(values, device).to(device, non_blocking=True)


def load(buffer: Tensor, values: Tensor) -> None:
    """Overwrite the start of a buffer."""
    buffer[: values.shape[0]].copy_(_pinned(values, buffer.device), non_blocking=True)


def _pinned(values: Tensor, device: torch.device) -> Tensor:
    return values.pin_memory() if values.is_cpu and device.type == "cuda" else values


class Download:
    """A tensor on its way to the host. On a `stream` of its own, it holds up no later kernel."""

    def __init__(self, tensor: Tensor, stream: torch.cuda.Stream | None = None) -> None:
        self._copy, self._done = tensor, None
        if not tensor.is_cuda:
            return
        if stream:
            stream.wait_stream(torch.cuda.current_stream())
            tensor.record_stream(stream)
        with torch.cuda.stream(stream):
            self._copy = tensor.to("cpu", non_blocking=True)
            # Whoever waits in the background should sleep rather than spin.
            self._done = torch.cuda.Event(blocking=stream is not None)
            self._done.record()

    def result(self) -> Tensor:
        """The one place where the host waits for a device."""
        if self._done:
            self._done.synchronize()
        return self._copy
