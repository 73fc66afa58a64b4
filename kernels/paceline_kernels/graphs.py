"""Steps of a few fixed shapes, each captured once as CUDA graphs and then replayed."""

import gc
from collections.abc import Callable, Hashable, Sequence
from typing import Generic, TypeVar

import torch

T = TypeVar("T")

ROW_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)


def bucket(size: int, sizes: Sequence[int] = ROW_BUCKETS) -> int | None:
    return next((each for each in sizes if each >= size), None)


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


class Graphs(dict[Hashable, list[Callable[[], T]]], Generic[T]):
    """For each shape, a function for each stage of its step, to be called in order.

    Stages read buffers that their owner fills. All share one pool of memory, so their results
    last until another step runs. Without CUDA a stage is simply called again.
    """

    def __init__(self, device: torch.device) -> None:
        self._on_cuda = device.type == "cuda"
        if self._on_cuda:
            self._pool, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()

    @torch.inference_mode()
    def add(self, shape: Hashable, *stages: Callable[[], T]) -> None:
        """This runs the stages, so the buffers must hold padding alone."""
        if self._on_cuda:
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                for stage in stages:  # Compiles kernels and makes workspaces, as no capture can.
                    stage()
        self[shape] = list(map(self._capture, stages))

    def _capture(self, stage: Callable[[], T]) -> Callable[[], T]:
        if not self._on_cuda:
            return stage
        graph = torch.cuda.CUDAGraph()
        gc.disable()  # A collection that frees another graph would void this capture.
        try:
            with torch.cuda.graph(graph, self._pool, self._stream, "thread_local"):
                result = stage()
        finally:
            gc.enable()

        def replay() -> T:
            graph.replay()
            return result

        return replay
