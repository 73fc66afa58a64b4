"""A step that runs on a GPU from start to end, with one wait for its result."""

from array import array
from collections.abc import Sequence
from functools import partial
from itertools import product

import torch
from torch import Tensor

from paceline_kernels.graphs import ROW_BUCKETS, Graphs, bucket, power_of_two
from paceline_kernels.layout import (
    MAX_TREE_ROWS,
    Layout,
    Segment,
    Shape,
    StaticLayout,
    chain,
    pages_for,
)
from paceline_kernels.noise import noise_key
from paceline_kernels.rules import ENTRY, RECORD_WORDS, RuleWriter, mask_words
from paceline_kernels.transfers import Download, load, upload, words
from paceline_workers.link.futures import FutureTokens
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Sampling
from paceline_workers.target.sampling import rule_of
from paceline_workers.target.verifier import (
    Job,
    Meanwhile,
    Outcome,
    Step,
    Verifier,
    outcome_of,
    scored_rows,
)

_MAX_ROWS = ROW_BUCKETS[-1]
_MAX_ENTRIES = 2**19
_SHORT = 16  # Segments up to this long, as chains are, get graphs with smaller attention tiles.


class DeviceVerifier(Verifier):
    """Chooses after every scored row, then walks and commits there too.

    A batch is padded to a shape and replays two graphs. The second one's inputs, such as masks,
    are made while the first runs. A batch too large for that launches the same kernels one by one.
    """

    futures: FutureTokens

    def __init__(self, model: TargetModel, graphs: bool, max_rows: int = _MAX_ROWS) -> None:
        """`max_rows` bounds a graph, and the rows whose logits exist at the same time."""
        super().__init__(model)
        self._max_rows = max_rows
        device, vocab_size = model.backend.device, model.config.vocab_size
        self.futures = FutureTokens(vocab_size, device)
        self._table_width = pages_for(model.positions + MAX_TREE_ROWS)
        self._graphs = Graphs[None](device) if graphs else None
        self._steps: dict[Shape, Step] = {}
        pages = min(model.state_slots, _MAX_ROWS) * self._table_width
        layout = Layout.capacity(_MAX_ROWS, _MAX_ROWS, pages)
        rules = (
            _MAX_ROWS * (RECORD_WORDS + mask_words(vocab_size)) + _MAX_ENTRIES * ENTRY.itemsize // 4
        )
        self._inputs, self._ringed, self._rules, self._adapters = (
            torch.zeros(size, dtype=torch.int32, device=device)
            for size in (_MAX_ROWS + layout, layout, rules, _MAX_ROWS)
        )
        self._every_row = torch.arange(_MAX_ROWS, dtype=torch.int32, device=device)
        hidden, dtype = model.config.stack.hidden_size, model.backend.activation_dtype
        self._residual, self._features = (
            torch.empty(_MAX_ROWS, count * hidden, dtype=dtype, device=device)
            for count in (1, len(model.taps))
        )

    @property
    def shapes(self) -> list[Shape]:
        """Every one that a batch can have, the largest first."""
        counts = range(1, min(self.model.state_slots, self._max_rows) + 1)
        shapes = {
            _shape(rows, count, longest, adapted)
            for adapted in {False, len(self.model.adapters.numbers) > 1}
            for count, longest in product(counts, (_SHORT + 1, *ROW_BUCKETS))
            for rows in (longest + count - 1, longest * count, *ROW_BUCKETS)
            if longest + count - 1 <= rows <= min(longest * count, self._max_rows)
        }
        return sorted(filter(None, shapes), reverse=True)

    @torch.inference_mode()
    def warm_up(self) -> None:
        model = self.model
        if model.backend.device.type != "cuda":
            return
        rows = min(_MAX_ROWS + 1, model.positions, model.memory.max_rows)
        prompt = Segment(range(pages_for(rows)), 0, chain(rows), settled=True)
        self._launch([Job([0] * rows, prompt, Sampling())])
        # Smaller graphs then fit in the memory that larger ones leave.
        for shape in self.shapes if self._graphs is not None else ():
            self._replay([], shape)

    def _run(self, jobs: Sequence[Job], meanwhile: Meanwhile) -> tuple[Step, list[Outcome]]:
        lengths = [len(job.tokens) for job in jobs]
        rows, adapted = sum(lengths), any(job.segment.adapter for job in jobs)
        shape = _shape(rows, len(jobs), max(lengths), adapted) if rows <= self._max_rows else None
        fits = self._graphs is not None and sum(len(job.entries) for job in jobs) <= _MAX_ENTRIES
        step = self._replay(jobs, shape) if shape and fits else self._launch(jobs)
        if not any(job.sampling for job in jobs):  # So a prompt's next chunk is prepared at once.
            meanwhile()
            return step, [Outcome(range(length), []) for length in lengths]
        download = Download(step.verdict)
        meanwhile()
        verdict, start, outcomes = download.result().tolist(), step.layout.count, []
        for job, leaf, length in zip(jobs, verdict, lengths, strict=False):
            outcomes.append(outcome_of(job, leaf, verdict[start : start + length].__getitem__))
            start += length
        return step, outcomes

    def _launch(self, jobs: Sequence[Job]) -> Step:
        step, device = self._forward(jobs), self.model.backend.device
        rules, rows = upload(_rules(jobs, step.layout), device), scored_rows(jobs, step.layout)
        scored = upload(words(rows), device) if rows else self._every_row[:0]
        step.settle(partial(self._chooser, rules, scored))
        return step

    def _replay(self, jobs: Sequence[Job], shape: Shape) -> Step:
        assert self._graphs is not None
        if shape not in self._graphs:
            load(self._rules, _rules([], self._load([], shape)))
            step = self._steps[shape] = Step(self.model, partial(self._loaded, shape))
            chooser = partial(self._chooser, self._rules, self._every_row[: shape.rows])
            stages = partial(self._forward_to_buffers, step), partial(step.settle, chooser)
            self._graphs.add(shape, *stages)
        (forward, settle), layout = self._graphs[shape], self._load(jobs, shape)
        forward()
        load(self._rules, _rules(jobs, layout))
        settle()
        return self._steps[shape]

    def _load(self, jobs: Sequence[Job], shape: Shape) -> Layout:
        segments = [job.segment for job in jobs]
        layout = Layout(segments, self.model.backend.device, shape.rows, shape.segments)
        tokens = [token for job in jobs for token in job.tokens]
        padded = array("i", tokens + [0] * (shape.rows - len(tokens)))
        load(self._inputs, words(padded + layout.words))
        if ring := self.model.memory.ring_pages:
            load(self._ringed, words(layout.in_rings(ring).words))
        if shape.adapted:
            load(self._adapters, words(layout.row_adapters))
        return layout

    def _loaded(self, shape: Shape) -> tuple[Tensor, Layout]:
        tokens, packed = self._inputs[: shape.rows], self._inputs[shape.rows :]
        layout = StaticLayout(packed, shape, self._table_width, self._ringed, self._adapters)
        return self.futures.fill(tokens), layout

    def _forward_to_buffers(self, step: Step) -> None:
        """Otherwise every graph would keep its own outputs, half a gigabyte in all."""
        step.forward()
        step.residual = self._residual[: step.layout.rows].copy_(step.residual)
        step.features = self._features[: step.layout.rows].copy_(step.features)

    def _chooser(self, rules: Tensor, scored: Tensor, step: Step) -> Tensor:
        """Each segment's last kept row, and then the token chosen after every row."""
        model, tokens, layout = self.model, step.tokens, step.layout
        chosen = torch.zeros_like(tokens)
        for rows in scored.split(self._max_rows) if len(scored) else ():
            logits = model.logits(step.residual.index_select(0, rows))
            chosen[rows] = model.backend.choose(logits, rules, rows, tokens, layout.by_row.parents)
        return torch.cat([model.backend.walk(layout, tokens, chosen), chosen])


def _shape(rows: int, count: int, longest: int, adapted: bool = False) -> Shape | None:
    if not (padded := bucket(rows)):
        return None
    if longest == 1:
        return Shape(padded, padded, 1, adapted)
    longest = min(padded, _SHORT) if longest <= _SHORT else padded
    return Shape(padded, power_of_two(count), longest, adapted)


def _rules(jobs: Sequence[Job], layout: Layout) -> Tensor:
    writer = RuleWriter(layout.rows)
    for job, start in zip(jobs, layout.row_starts, strict=False):
        if not (sampling := job.sampling):
            continue
        if sampling.temperature or sampling.penalises or len(job.entries) or job.masks:
            rows, seed = job.scored, sampling.seed
            positions = layout.row_positions[start + rows.start : start + rows.stop]
            keys = [noise_key(seed, at + 1) if sampling.temperature else 0 for at in positions]
            masks = [job.masks[row] for row in rows] if job.masks else ()
            writer.write(start + rows.start, rule_of(sampling), keys, job.entries, masks)
    return writer.packed()
