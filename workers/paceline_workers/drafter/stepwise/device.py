"""Stepwise passes on a GPU: a graph runs the rows, and a second ranks what follows some of them."""

from array import array
from collections.abc import Callable, Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from paceline_kernels.graphs import Graphs, power_of_two
from paceline_kernels.layout import Layout, Segment, Shape, StaticLayout, pages_for
from paceline_kernels.noise import NOISE_WORDS, pack_noise
from paceline_kernels.transfers import Download, load, words
from paceline_workers.checkpoints.drafters.config import STEPWISE_ROWS
from paceline_workers.drafter.guesses import Guesses
from paceline_workers.drafter.proposer import MIN_GUESSES
from paceline_workers.drafter.stepwise.passes import Passes, Result, Scored
from paceline_workers.models.stepwise import StepwiseModel


class DevicePasses(Passes):
    """Everything is padded to a power of two. The host waits once, and only if rows are scored."""

    def __init__(self, model: StepwiseModel, max_rows: int, graphs: bool) -> None:
        super().__init__(model, max_rows)
        device, self._table_width = model.backend.device, pages_for(model.positions + STEPWISE_ROWS)
        self._graphs = Graphs[Sequence[Tensor]](device) if graphs else None
        layout = Layout.capacity(max_rows, max_rows, max_rows * self._table_width)
        self._inputs = torch.zeros(max_rows + layout, dtype=torch.int32, device=device)
        self._states = model.backend.activations(torch.zeros(max_rows, model.state_width))
        """Going into a forward pass, and then coming out of it."""

    @torch.inference_mode()
    def warm_up(self) -> None:
        """Compile every kernel now, since a drafter that is silent for seconds counts as dead."""
        if self.model.backend.device.type != "cuda":
            return
        sizes = [2**n for n in reversed(range(self.max_rows.bit_length()))]
        for rows in sizes:
            self._rank([], rows)
            for count in (count for count in sizes if 1 < rows >= count):
                self._step([], [], Shape(rows, count, rows))

    def _forward(self, tokens: list[int], states: Tensor, segments: Sequence[Segment]) -> Tensor:
        rows = power_of_two(max(2, len(tokens)))  # A shape of single rows would settle them.
        self._step(tokens, segments, Shape(rows, power_of_two(len(segments)), rows), states)
        return self._states

    def _score(self, states: Tensor, scored: Sequence[Scored]) -> Result:
        ranked, picked = (x[: len(scored)] for x in self._rank(scored, power_of_two(len(scored))))
        download, picked = Download(ranked), picked.clone()
        tokens, chances = download.result().unbind(1)
        return Result(list(map(Guesses, tokens.int().tolist(), chances.tolist())), picked)

    def _step(
        self,
        tokens: list[int],
        segments: Sequence[Segment],
        shape: Shape,
        states: Tensor | None = None,
    ) -> None:
        def inputs(tokens: list[int], segments: Sequence[Segment]) -> "array[int]":
            layout = Layout(segments, self.model.backend.device, shape.rows, shape.segments)
            return array("i", tokens + [0] * (shape.rows - len(tokens))) + layout.words

        step = self._graph(shape, partial(self._forward_loaded, shape), lambda: inputs([], []))
        load(self._inputs, words(inputs(tokens, segments)))
        if states is not None and self.model.feature_width:
            load(self._states, states)
        step()

    def _rank(self, scored: Sequence[Scored], count: int) -> Sequence[Tensor]:
        def inputs(scored: Sequence[Scored]) -> "array[int]":
            padded = [*scored, *[Scored(0, 0, 0.0)] * (count - len(scored))]
            noise = b"".join(pack_noise([each.key], each.temperature) for each in padded)
            return array("i", [each.row for each in padded]) + array("i", noise)

        rank = self._graph(count, partial(self._rank_loaded, count), lambda: inputs([]))
        load(self._inputs, words(inputs(scored)))
        return rank()

    def _graph(
        self,
        key: Hashable,
        stage: Callable[[], Sequence[Tensor]],
        padding: Callable[[], "array[int]"],
    ) -> Callable[[], Sequence[Tensor]]:
        if self._graphs is None:
            return stage
        if key not in self._graphs:
            load(self._inputs, words(padding()))
            self._graphs.add(key, stage)
        return self._graphs[key][0]

    def _forward_loaded(self, shape: Shape) -> Sequence[Tensor]:
        tokens, packed = self._inputs[: shape.rows], self._inputs[shape.rows :]
        states, layout = self._states[: shape.rows], StaticLayout(packed, shape, self._table_width)
        states.copy_(self.model.forward(tokens, states, layout))
        return ()

    def _rank_loaded(self, count: int) -> Sequence[Tensor]:
        picked = self._states.index_select(0, self._inputs[:count])
        noise = self._inputs[count : count * (1 + NOISE_WORDS)].view(count, NOISE_WORDS)
        tokens, chances = self._ranking.top(self.model.logits(picked), noise, MIN_GUESSES)
        return torch.stack([tokens.double(), chances], dim=1), picked  # One copy, so one wait.
