"""Block drafting on a GPU: everything up to the best few scores runs there, with one wait.

A head scores each node by its own path, and asking for them one at a time would wait once a node.
So the device keeps a beam of the likeliest paths at each depth. A tree of the `budget` likeliest
paths lies inside a beam that wide, and the host only has to look its nodes up.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from paceline_kernels.graphs import ROW_BUCKETS, Graphs, Outputs, bucket, power_of_two, to_host
from paceline_kernels.layout import Layout, Segment, StaticLayout, chain, pages_for
from paceline_kernels.noise import noise_key, pack_noise
from paceline_workers.drafter.block import BlockDrafter, Context, Guesser, Wanted
from paceline_workers.drafter.tree import Guess, Path
from paceline_workers.link.messages import Ask
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.heads import Head, Node

_WIDTHS = (8, 16, 32, 256)
_MAX_BEAM = 32
_MAX_ROWS = ROW_BUCKETS[-1]
_HOST = torch.device("cpu")


class _Shape(NamedTuple):
    requests: int
    width: int
    """Guesses kept after each path."""


class DeviceDrafter(BlockDrafter):
    def __init__(self, model: DFlashModel, graphs: bool) -> None:
        super().__init__(model)
        self._table_width = pages_for(model.positions)
        rows, backend = 2 * _MAX_ROWS, model.backend
        layout = Layout.capacity(rows, rows, model.pages + rows)
        whole = [
            torch.zeros(n, dtype=torch.int32, device=backend.device)
            for n in (layout, rows, 3 * rows)
        ]
        features = backend.activations(torch.zeros(_MAX_ROWS * self.feature_width))
        self._blocks = Graphs(whole) if graphs else None
        self._contexts = Graphs([whole[0], features]) if graphs else None

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile every kernel now, since a drafter that is silent for seconds counts as dead."""
        if self.model.backend.device.type != "cuda":
            return
        most = min(_MAX_ROWS + 1, self.model.positions - self.model.config.block_size)
        for rows in (most, *(rows for rows in ROW_BUCKETS if rows < most)):
            context = Context()
            self.extend([(context, torch.zeros(rows, self.feature_width))])
            for count in (1, 2, 4, 8, 16) if context.whole and rows == 1 else ():
                for width in _WIDTHS[: 3 if count == 1 else 1]:
                    self.run([(context, 0, Ask(True, width, 1, (), 1.0, 0))] * count)
            self.release(context)

    def store(self, features: Tensor, segments: Sequence[Segment]) -> None:
        graphs, rows = self._contexts, bucket(len(features))
        if not (graphs and rows):
            super().store(features, segments)
            return
        # Storing reads no segment, so one graph serves any number of them.
        if rows not in graphs:
            graphs.add(
                rows, partial(self._store_static, graphs, rows), [Layout([], _HOST, rows).packed]
            )
        graphs.run(rows, [Layout(segments, _HOST, rows).packed[: 5 * rows], features])

    def run(self, requests: Sequence[Wanted]) -> Sequence[Guesser]:
        width = bucket(max(ask.budget for _, _, ask in requests), _WIDTHS) or _WIDTHS[-1]
        rows_each = max(
            self.model.config.block_size, min(width, _MAX_BEAM) if self.model.head else 1
        )
        size = 1 << (_MAX_ROWS // rows_each).bit_length() - 1
        groups = [requests[first : first + size] for first in range(0, len(requests), size)]
        # Joined on the device, since a graph's next replay overwrites its outputs.
        parts = [[x[: len(group)].clone() for x in self._search(group, width)] for group in groups]
        fields = [torch.cat(each) if groups[1:] else each[0] for each in zip(*parts, strict=True)]
        return [_Beam(*each) for each in zip(*(x.numpy() for x in to_host(fields)), strict=True)]

    def _search(self, requests: Sequence[Wanted], width: int) -> Outputs:
        graphs, device = self._blocks, self.model.backend.device
        if not graphs:
            layout, anchors, noise = self._inputs(requests, len(requests), device)
            return self._step(layout, anchors.to(device), noise.to(device), width)
        shape = _Shape(power_of_two(len(requests)), width)
        if shape not in graphs:
            layout, *rest = self._inputs([], shape.requests, _HOST)
            graphs.add(shape, partial(self._step_static, graphs, shape), [layout.packed, *rest])
        layout, *rest = self._inputs(requests, shape.requests, _HOST)
        return graphs.run(shape, [layout.packed, *rest])

    def _inputs(
        self, requests: Sequence[Wanted], count: int, device: torch.device
    ) -> tuple[Layout, Tensor, Tensor]:
        config, empty = self.model.config, count - len(requests)
        segments = [Segment(c.pages, c.length, chain(config.block_size)) for c, _, _ in requests]
        anchors = [anchor for _, anchor, _ in requests] + [0] * empty
        noise = [
            (
                noise_key(ask.seed, context.length + 1 + depth) if ask.temperature else 0,
                ask.temperature,
            )
            for context, _, ask in requests
            for depth in range(config.num_drafts)
        ]
        return (
            Layout(segments, device, count * config.block_size, count),
            torch.tensor(anchors, dtype=torch.int32),
            pack_noise(noise + [(0, 0.0)] * empty * config.num_drafts),
        )

    def _store_static(self, graphs: Graphs, rows: int) -> Outputs:
        packed, features = graphs.buffers
        layout = StaticLayout(packed, rows, 0, self._table_width)
        self.model.extend_context(features.view(-1, self.feature_width)[:rows], layout)
        return ()

    def _step_static(self, graphs: Graphs, shape: _Shape) -> Outputs:
        (packed, anchors, noise), config, count = graphs.buffers, self.model.config, shape.requests
        layout = StaticLayout(packed, count * config.block_size, count, self._table_width)
        layout.longest = config.block_size
        return self._step(
            layout, anchors[:count], noise.view(-1, 3)[: count * config.num_drafts], shape.width
        )

    def _step(self, layout: Layout, anchors: Tensor, noise: Tensor, width: int) -> Outputs:
        """The fields of `_Beam`, each with a leading dimension of requests."""
        model, count = self.model, len(anchors)
        hidden = model.forward(anchors, layout)[:, model.config.first_row :].contiguous()
        logits = model.base_logits(hidden.flatten(0, 1))
        if model.head is None:
            return [x.view(count, -1, 1, x.shape[1]) for x in self._rank(logits, noise, width)]
        by_depth = (x.unflatten(0, (count, -1)) for x in (logits, noise))
        return self._search_beam(model.head, anchors, hidden, *by_depth, width=width)

    def _search_beam(self, head: Head, anchors: Tensor, *by_depth: Tensor, width: int) -> Outputs:
        count, beam = len(anchors), min(width, _MAX_BEAM)
        # At the root the beam is copies of the anchor, of which only the first can be reached.
        previous = anchors.repeat_interleave(beam)
        state = head.start.expand(count * beam, -1).contiguous()
        reach = torch.full((count, beam, 1), -math.inf, device=anchors.device)
        reach[:, 0].fill_(0)
        levels = []
        for depth in range(by_depth[0].shape[1]):
            hidden, logits, noise = (x[:, depth].repeat_interleave(beam, dim=0) for x in by_depth)
            node = Node(depth, previous, hidden, logits)
            logits, state = head.correct(node, state)
            tokens, chances = (x.view(count, beam, -1) for x in self._rank(logits, noise, width))
            reach, kept = (reach + chances).flatten(1).topk(beam)
            confidences = [head.confidence(node).view(count, beam)] if head.confident else []
            levels.append((tokens, chances, kept, *confidences))
            parents = (kept // tokens.shape[2])[..., None]
            state = state.view(count, beam, -1).take_along_dim(parents, dim=1).flatten(0, 1)
            previous, reach = tokens.flatten(1).gather(1, kept).flatten(), reach[..., None]
        return [torch.stack(field, dim=1) for field in zip(*levels, strict=True)]

    def _rank(self, logits: Tensor, noise: Tensor, width: int) -> tuple[Tensor, Tensor]:
        ids = self.model.token_ids
        noisy = self.model.backend.add_noise_to_rows(logits, noise, ids)
        chances, columns = noisy.log_softmax(1).topk(min(width, noisy.shape[1]))
        return columns.int() if ids is None else ids[columns], chances


class _Beam(NamedTuple):
    """One request's guesses. Without a head there is one place at each depth, for every path."""

    tokens: np.ndarray[Any, Any]
    """[depth, place in the beam, rank]"""
    log_chances: np.ndarray[Any, Any]
    kept: np.ndarray[Any, Any] | None = None
    """[depth, place in the next beam]: which (place, rank) it continues, as a flat index."""
    confidences: np.ndarray[Any, Any] | None = None

    def __call__(self, path: Path, min_chance: float) -> list[Guess]:
        depth = len(path)
        if depth >= len(self.tokens) or (place := self._place(path)) is None:
            return []
        if (self.confidence(path) or 1) < min_chance:
            return []
        guesses = map(
            Guess, self.tokens[depth, place].tolist(), self.log_chances[depth, place].tolist()
        )
        return [guess for guess in guesses if guess.log_chance > -math.inf]

    def confidence(self, path: Path) -> float | None:
        if self.confidences is None or len(path) >= len(self.tokens):
            return None
        return (
            None
            if (place := self._place(path)) is None
            else float(self.confidences[len(path), place])
        )

    def _place(self, path: Path) -> int | None:
        place = 0
        if self.kept is None:
            return place
        for depth, token in enumerate(path):
            ranked = self.tokens[depth, place].tolist()
            try:
                place = self.kept[depth].tolist().index(place * len(ranked) + ranked.index(token))
            except ValueError:  # Lookup has left the beam.
                return None
        return place
