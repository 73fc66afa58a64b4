"""Each cached position's features, kept so that any drafter can be brought up to date."""

from collections import abc, deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.formats import Q8_0, to_q8
from paceline_kernels.graphs import ROW_BUCKETS
from paceline_kernels.layout import PAGE_SIZE, slots_of
from paceline_kernels.reference import Backend
from paceline_kernels.transfers import Download, upload, words
from paceline_workers.checkpoints.drafters import DrafterCheckpoint
from paceline_workers.models.builder import Builder
from paceline_workers.models.projection import Projection
from paceline_workers.target.sequence import Sequence

_MAX_UNSTORED_STEPS = 8  # Each holds pinned memory.


class Span(NamedTuple):
    sequence: Sequence
    positions: range


class Encoder:
    """Makes the link thin: features pass through the drafter's projection before they are kept."""

    def __init__(self, drafter: DrafterCheckpoint, backend: Backend, quantized: bool) -> None:
        build = Builder(backend, drafter.weights, drafter.config.stack, positions=0)
        self._project, self.quantized = Projection(build), quantized
        self.columns = self._project.outputs
        if quantized:
            self.columns = Q8_0.row_bytes(self.columns)
        if backend.device.type == "cuda":  # So that no request waits for a kernel to compile.
            for rows in (*ROW_BUCKETS, 2 * ROW_BUCKETS[-1]):
                self(torch.zeros(rows, self._project.inputs))

    def __call__(self, features: Tensor) -> Tensor:
        projected = self._project(features)
        return to_q8(projected).data if self.quantized else projected


class FeatureStore:
    """Lies in host memory, slot for slot beside the KV cache, so it is freed with the pages.

    The last step's rows also stay on the device, and are all that a drafter in step needs. From a
    GPU they reach the store in the background, while the next step runs.
    """

    def __init__(self, pages: int, width: int, backend: Backend, encoder: Encoder | None) -> None:
        """`width` is that of the taps."""
        # Not float16, which a residual stream can overflow.
        dtype = torch.float32 if backend.dtype == torch.float32 else torch.bfloat16
        if encoder:
            width, dtype = encoder.columns, torch.uint8 if encoder.quantized else dtype
        self.row_bytes, self._encoder = width * dtype.itemsize, encoder
        self._rows = self._latest = torch.empty(pages * PAGE_SIZE, width, dtype=dtype)
        self._device = backend.device
        self._places: dict[Sequence, tuple[range, int]] = {}
        """The positions that each sequence has in `_latest`, and the row of the first."""
        self._unstored: list[int] = []
        self._download: Download | None = None
        self._writer = ThreadPoolExecutor(1, "features") if backend.asynchronous else None
        self._writes: deque[Future[None]] = deque()
        self._stream = torch.cuda.Stream() if backend.device.type == "cuda" else None

    def write(self, features: Tensor, kept: abc.Mapping[Sequence, abc.Sequence[int]]) -> None:
        """`kept` has the rows that have just become each sequence's last cached positions."""
        self.flush()
        rows: list[int] = []
        self._places, self._download = {}, None
        for sequence, path in kept.items():
            positions = range(sequence.cached - len(path), sequence.cached)
            self._places[sequence] = positions, len(rows)
            self._unstored += slots_of(sequence.pages, positions)
            rows += path
        if borrowed := rows[-1] < len(rows):
            picked = features[: len(rows)]
        else:
            picked = features.index_select(0, upload(words(rows), self._device))
        if self._encoder:
            picked, borrowed = self._encoder(picked), False
        self._latest = picked.to(self._rows.dtype, copy=borrowed)

    def flush(self) -> None:
        """Start the last step's rows on their way into the store."""
        if not (slots := self._unstored):
            return
        self._unstored, download = [], self._download or Download(self._latest, self._stream)
        if not self._writer:
            self._store(slots, download)
            return
        self._writes.append(self._writer.submit(self._store, slots, download))
        if len(self._writes) > _MAX_UNSTORED_STEPS:
            self._writes.popleft().result()

    def on_device(self, sequence: Sequence, position: int) -> bool:
        """Whether the sequence's features are there from this position on."""
        return sequence in self._places and position in self._places[sequence][0]

    def read(self, spans: abc.Iterable[Span], on_host: bool = True) -> Tensor | None:
        """The spans' rows in order, or None if there are none. Nobody may write to them."""
        pieces: list[slice | Span] = []
        for span in spans:
            if not (wanted := span.positions):
                continue
            held, row = self._places.get(span.sequence, (range(0), 0))
            if wanted.start < held.start or wanted.stop > held.stop:
                pieces.append(span)
                continue
            start = row + wanted.start - held.start
            stop = start + len(wanted)
            if pieces and isinstance(last := pieces[-1], slice) and last.stop == start:
                pieces[-1] = slice(last.start, stop)
            else:
                pieces.append(slice(start, stop))
        parts = [self._read(piece, on_host) for piece in pieces]
        return torch.cat(parts) if parts[1:] else next(iter(parts), None)

    def _read(self, piece: slice | Span, on_host: bool) -> Tensor:
        if isinstance(piece, slice):
            if not on_host:
                return self._latest[piece]
            self._download = self._download or Download(self._latest)
            return self._download.result()[piece]
        self.flush()
        while self._writes:
            self._writes.popleft().result()
        rows = self._rows.index_select(0, words(slots_of(piece.sequence.pages, piece.positions)))
        return rows if on_host else upload(rows, self._device)

    @torch.inference_mode()
    def _store(self, slots: list[int], download: Download) -> None:
        self._rows.index_copy_(0, words(slots).long(), download.result())
