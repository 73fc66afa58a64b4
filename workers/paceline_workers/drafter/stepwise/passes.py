"""One pass of a stepwise model over rows of many requests, and the guesses after some of them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.layout import Layout, Segment
from paceline_kernels.transfers import words
from paceline_workers.drafter.guesses import Guesses
from paceline_workers.drafter.proposer import MIN_GUESSES
from paceline_workers.drafter.ranking import Ranking
from paceline_workers.models.stepwise import StepwiseModel


class Scored(NamedTuple):
    row: int
    key: int
    """Of the noise that the target will add after it."""
    temperature: float


class Rows(NamedTuple):
    """One request's part in a pass."""

    segment: Segment
    tokens: Sequence[int]
    states: Sequence[Tensor]
    """In pieces, one row for each token. Empty if the model reads no features."""
    scored: Sequence[Scored] = ()


class Result(NamedTuple):
    """For each scored row."""

    guesses: Sequence[Guesses]
    states: Tensor


class Passes:
    def __init__(self, model: StepwiseModel, max_rows: int) -> None:
        self.model, self.max_rows = model, max_rows
        self._ranking = Ranking(model.backend, model.token_ids)

    def warm_up(self) -> None:
        pass

    def run(self, parts: Sequence[Rows]) -> list[Result]:
        """As few forward passes as `max_rows` allows, which no part may exceed."""
        groups: list[list[Rows]] = []
        room = 0
        for part in parts:
            if len(part.tokens) > room:
                groups.append([])
                room = self.max_rows
            groups[-1].append(part)
            room -= len(part.tokens)
        return [result for group in groups for result in self._run(group)]

    def _run(self, parts: Sequence[Rows]) -> list[Result]:
        tokens: list[int] = []
        scored: list[Scored] = []
        for part in parts:
            scored += [each._replace(row=len(tokens) + each.row) for each in part.scored]
            tokens += part.tokens
        pieces = [piece for part in parts for piece in part.states]
        states = torch.cat(pieces) if pieces else torch.empty(len(tokens), 0)
        states = self._forward(tokens, states, [part.segment for part in parts])
        guesses, states = self._score(states, scored) if scored else ([], states[:0])
        results, first = [], 0
        for part in parts:
            own = slice(first, first := first + len(part.scored))
            results.append(Result(guesses[own], states[own]))
        return results

    def _forward(self, tokens: list[int], states: Tensor, segments: Sequence[Segment]) -> Tensor:
        layout = Layout(segments, self.model.backend.device)
        return self.model.forward(layout.packed.new_tensor(tokens), states, layout)

    def _score(self, states: Tensor, scored: Sequence[Scored]) -> Result:
        if len(scored) < len(states):
            states = states.index_select(0, words([each.row for each in scored]).to(states.device))
        rows = zip(self.model.logits(states), scored, strict=True)
        top = self._ranking.top_of_row
        return Result([top(row, key, scale, MIN_GUESSES) for row, (_, key, scale) in rows], states)
