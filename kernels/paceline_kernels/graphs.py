"""Steps of a few fixed shapes, each captured once as a CUDA graph and then replayed."""

import gc
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

Outputs = Sequence[Tensor]
Replay = Callable[[], Outputs]

ROW_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def bucket(size: int, sizes: Sequence[int] = ROW_BUCKETS) -> int | None:
    return next((each for each in sizes if each >= size), None)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def to_host(tensors: Outputs) -> list[Tensor]:
    """The one place where a step waits for the device."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
    if tensors[0].is_cuda:
        torch.cuda.current_stream().synchronize()
    return copies


class Graphs:
    """Every step reads the same flat input buffers. Its outputs last until the next step runs.

    Without CUDA a step is simply called again, on the same buffers.
    """

    def __init__(self, buffers: Sequence[Tensor]) -> None:
        self.buffers = buffers
        self._replays: dict[Hashable, Replay] = {}
        if buffers[0].is_cuda:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._replays

    @torch.inference_mode()
    def add(self, key: Hashable, step: Replay, padding: Sequence[Tensor]) -> None:
        """Capturing runs the step, so it gets inputs that are all padding and change nothing."""
        self._load(padding)
        self._replays[key] = self._capture(step)

    @torch.inference_mode()
    def run(self, key: Hashable, inputs: Sequence[Tensor]) -> Outputs:
        self._load(inputs)
        return self._replays[key]()

    def _load(self, inputs: Sequence[Tensor]) -> None:
        for buffer, values in zip(self.buffers, inputs, strict=False):
            buffer[: values.numel()].copy_(values.flatten(), non_blocking=True)

    def _capture(self, step: Replay) -> Replay:
        if not self.buffers[0].is_cuda:
            return step
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            step()  # Compiles kernels and makes workspaces, which a capture cannot.
        gc.disable()  # A collection that frees another graph would void this capture.
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                outputs = step()
        finally:
            gc.enable()

        def replay() -> Outputs:
            graph.replay()
            return outputs

        return replay
