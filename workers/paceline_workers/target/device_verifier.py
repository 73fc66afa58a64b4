"""A step that runs on a GPU from start to end, with one wait for its result."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.graphs import ROW_BUCKETS, Graphs, Outputs, bucket, power_of_two, to_host
from paceline_kernels.layout import MAX_TREE_ROWS, Layout, Segment, StaticLayout, chain, pages_for
from paceline_kernels.noise import noise_key, pack_noise
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Sampling
from paceline_workers.target.sampling import cut_offs, floors
from paceline_workers.target.verifier import Job, Outcome, Verifier, outcome_of, scored_rows

SCORED_AT_ONCE = 256
"""Rows whose logits exist at the same time."""
_HOST, _GREEDY = torch.device("cpu"), Sampling()


class _Shape(NamedTuple):
    """What one graph is for."""

    rows: int
    segments: int
    cut: bool
    """Whether any row has a top-k or top-p, which takes a sort."""


class DeviceVerifier(Verifier):
    """Chooses after every scored row, then walks and commits there too.

    A small batch is padded to a bucket and replays a graph. A larger one, or one whose logits must
    be adjusted, launches the same kernels one by one.
    """

    def __init__(self, model: TargetModel, graphs: bool) -> None:
        super().__init__(model)
        self._table_width = pages_for(model.positions + MAX_TREE_ROWS)
        rows, device = ROW_BUCKETS[-1], model.backend.device
        layout = Layout.capacity(rows, rows, min(model.seats, rows) * self._table_width)
        sizes = [rows, 3 * rows, 2 * rows, layout, layout if model.memory.ring_pages else 0]
        buffers = [torch.zeros(size, dtype=torch.int32, device=device) for size in sizes]
        self._graphs = Graphs(buffers) if graphs else None

    def verify(self, jobs: Sequence[Job]) -> tuple[list[Outcome], Tensor]:
        rows = bucket(sum(len(job.tokens) for job in jobs))
        samplings = [job.sampling for job in jobs if job.sampling]
        cut = any(each.temperature and (each.top_k or each.top_p < 1) for each in samplings)
        if self._graphs and rows and not any(map(_is_adjusted, jobs)):
            shape = _Shape(rows, power_of_two(len(jobs)), cut)
            self._capture(self._graphs, shape)
            outputs = self._graphs.run(shape, self._padded_inputs(jobs, shape))
        else:
            outputs = self._launch(jobs, cut)
        *results, residual = outputs
        chosen, leaves, features = to_host(tuple(results))
        outcomes, tokens = [], chosen.tolist()
        for job, leaf in zip(jobs, leaves.tolist(), strict=False):
            outcomes.append(outcome_of(job, leaf, tokens.__getitem__))
            tokens = tokens[len(job.tokens) :]
        return self._measured(jobs, outcomes, residual), features

    @torch.inference_mode()
    def warm_up(self) -> None:
        model = self.model
        if model.backend.device.type != "cuda":
            return
        rows = min(ROW_BUCKETS[-1] + 1, model.positions, model.memory.max_rows)
        prompt = Segment(range(pages_for(rows)), 0, chain(rows), settled=True)
        self._launch([Job([0] * rows, prompt, _GREEDY)], cut=True)
        # The largest first, so that the others fit in the memory that it leaves.
        for rows in reversed(ROW_BUCKETS):
            for segments in {power_of_two(count + 1) for count in range(min(rows, model.seats))}:
                if self._graphs:
                    self._capture(self._graphs, _Shape(rows, segments, cut=False))

    def _capture(self, graphs: Graphs, shape: _Shape) -> None:
        if shape not in graphs:
            step = partial(self._static_step, graphs.buffers, shape)
            graphs.add(shape, step, self._padded_inputs([], shape))

    def _padded_inputs(self, jobs: Sequence[Job], shape: _Shape) -> list[Tensor]:
        layout = Layout([job.segment for job in jobs], _HOST, shape.rows, shape.segments)
        tokens = [token for job in jobs for token in job.tokens]
        choices = [(_GREEDY, 0)] * shape.rows
        for row, choice in zip(scored_rows(jobs, layout), _choices(jobs, layout), strict=True):
            choices[row] = choice
        noise, cuts = _pack(choices)
        padded = torch.tensor(tokens + [0] * (shape.rows - len(tokens)), dtype=torch.int32)
        inputs = [padded, noise, cuts.view(torch.int32), layout.packed]
        if ring := self.model.memory.ring_pages:
            inputs.append(layout.in_rings(ring).packed)
        return inputs

    def _static_step(self, buffers: Sequence[Tensor], shape: _Shape) -> Outputs:
        (tokens, noise, cuts, packed, ringed), rows = buffers, shape.rows
        layout = StaticLayout(packed, rows, shape.segments, self._table_width, ringed)
        residual, features = self.model.forward(tokens[:rows], layout)
        noise, cuts = noise.view(-1, 3)[:rows], cuts.view(torch.float32).view(-1, 2)[:rows]
        chosen = self._choose_rows(self.model.logits(residual), noise, cuts if shape.cut else None)
        return chosen, self._keep(layout, tokens, chosen), features, residual

    def _launch(self, jobs: Sequence[Job], cut: bool) -> Outputs:
        model, device = self.model, self.model.backend.device

        def send(values: Sequence[float] | Tensor, dtype: torch.dtype | None = None) -> Tensor:
            return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=True)

        layout = Layout([job.segment for job in jobs], device)
        tokens = send([token for job in jobs for token in job.tokens], torch.int32)
        residual, features = model.forward(tokens, layout)
        chosen = torch.zeros_like(tokens)
        scored, choices = scored_rows(jobs, layout), _choices(jobs, layout)
        owners = [(job, row) for job in jobs for row in job.scored]
        for first in range(0, len(scored), SCORED_AT_ONCE):
            piece = slice(first, first + SCORED_AT_ONCE)
            rows, (noise, cuts) = send(scored[piece]), map(send, _pack(choices[piece]))
            logits = model.logits(residual[rows])
            for index, (job, row) in enumerate(owners[piece]):
                if _is_adjusted(job):
                    logits = logits.float()
                    logits[index] = job.adjusted(row, logits[index])
            chosen[rows] = self._choose_rows(logits, noise, cuts if cut else None)
        return chosen, self._keep(layout, tokens, chosen), features, residual

    def _choose_rows(self, logits: Tensor, noise: Tensor, cuts: Tensor | None) -> Tensor:
        lowest = None if cuts is None else floors(logits, noise.view(torch.float32)[:, 2], cuts)
        return self.model.backend.choose(logits, noise, lowest)

    def _keep(self, layout: Layout, tokens: Tensor, chosen: Tensor) -> Tensor:
        leaves = self.model.backend.walk(layout, tokens, chosen)
        if layout.unsettled_rows:
            self.model.keep(layout, leaves)
        return leaves


def _is_adjusted(job: Job) -> bool:
    return bool(job.sampling and (job.adjustments or job.sampling.adjusts))


def _choices(jobs: Sequence[Job], layout: Layout) -> list[tuple[Sampling, int]]:
    """For each scored row, how the next token is chosen, and that token's position."""
    samplings = [job.sampling for job in jobs if job.sampling for _ in job.scored]
    positions = (layout.row_positions[row] + 1 for row in scored_rows(jobs, layout))
    return list(zip(samplings, positions, strict=True))


def _pack(choices: Sequence[tuple[Sampling, int]]) -> tuple[Tensor, Tensor]:
    noise = pack_noise(
        (noise_key(each.seed, position) if each.temperature else 0, each.temperature)
        for each, position in choices
    )
    return noise, cut_offs([each for each, _ in choices])
