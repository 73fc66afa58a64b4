"""One step of the model: run a batch of trees and prompt chunks, choose tokens, keep the paths."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_kernels.layout import Layout, Segment
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Logprobs, Sampling
from paceline_workers.target.adjustments import Adjustment, adjust
from paceline_workers.target.logprobs import Question, measure
from paceline_workers.target.sampling import choose


class Job(NamedTuple):
    """One sequence's part in a step. Trees come before settled chains."""

    tokens: Sequence[int]
    segment: Segment
    sampling: Sampling | None
    """None for a chunk that needs no token after it."""
    adjustments: Mapping[int, Adjustment] | None = None
    """For each scored row."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report with each that is given or chosen."""
    given: Sequence[int] = ()
    """The prompt's next token after each leading row, if their log-probabilities are wanted."""

    def adjusted(self, row: int, logits: Tensor) -> Tensor:
        assert self.sampling
        return adjust(logits, self.sampling, self.adjustments[row] if self.adjustments else None)

    @property
    def scored(self) -> range:
        """The rows whose logits may be needed."""
        rows = len(self.tokens)
        return range(
            rows if self.sampling is None else rows - 1 if self.segment.settled else 0, rows
        )


class Outcome(NamedTuple):
    path: Sequence[int]
    """The rows that are now cached."""
    tokens: list[int]
    """The token chosen after each of them that is scored."""
    logprobs: Sequence[Logprobs] = ()
    """Of the tokens given, and then of those chosen."""


class Verifier:
    """Chooses on the host, and only for the nodes that the walk reaches."""

    def __init__(self, model: TargetModel) -> None:
        self.model = model
        self.follower_pids: list[int] = []

    def verify(self, jobs: Sequence[Job]) -> tuple[list[Outcome], Tensor]:
        """Also returns every row's features, in host memory."""
        model, device = self.model, self.model.backend.device
        layout = Layout([job.segment for job in jobs], device)
        tokens = torch.tensor([token for job in jobs for token in job.tokens], device=device)
        residual, features = model.forward(tokens, layout)
        scored = scored_rows(jobs, layout)
        logits = model.logits(residual if len(scored) == layout.rows else residual[scored])
        pieces = logits.split([len(job.scored) for job in jobs])
        outcomes = list(map(self.walk, jobs, pieces))
        if layout.unsettled_rows:
            model.keep(layout, tokens.new_tensor([outcome.path[-1] for outcome in outcomes]))
        return self._measured(jobs, outcomes, residual), features.cpu()

    def walk(self, job: Job, logits: Tensor) -> Outcome:
        """From the anchor, choose a token and follow the child that holds it, if any does."""
        token_after = cache(partial(self._choose, job, logits))
        return outcome_of(job, job.segment.walk(job.tokens, token_after), token_after)

    def copy_seat(self, source: int, destination: int) -> None:
        self.model.copy_seat(source, destination)

    def warm_up(self) -> None:
        """Do now what would otherwise delay the first requests. Overwrites the cache."""

    def watch(self, on_lost: Callable[[Exception], object]) -> None:
        """Have a call, from any thread, if a process that this depends on dies."""

    def close(self) -> None:
        """End those processes."""

    def _choose(self, job: Job, logits: Tensor, row: int) -> int:
        assert job.sampling
        position = job.segment.cached + job.segment.depth(row) + 1
        own = job.adjusted(row, logits[row - job.scored.start])
        return choose(self.model.backend, own, job.sampling, position)

    def _measured(
        self, jobs: Sequence[Job], outcomes: list[Outcome], residual: Tensor
    ) -> list[Outcome]:
        if all(job.logprobs is None for job in jobs):
            return outcomes
        asked, start = [], 0
        for job, (path, tokens, _) in zip(jobs, outcomes, strict=True):
            pairs = [
                *enumerate(job.given),
                *zip(path[len(path) - len(tokens) :], tokens, strict=True),
            ]
            top = job.logprobs
            asked.append([] if top is None else [Question(start + r, t, top) for r, t in pairs])
            start += len(job.tokens)
        answers = iter(measure(self.model, residual, [each for its in asked for each in its]))
        return [
            outcome._replace(logprobs=[next(answers) for _ in its])
            for outcome, its in zip(outcomes, asked, strict=True)
        ]


def scored_rows(jobs: Sequence[Job], layout: Layout) -> list[int]:
    starts = zip(jobs, layout.row_starts, strict=False)
    return [start + row for job, start in starts for row in job.scored]


def outcome_of(job: Job, leaf: int, token_after: Callable[[int], int]) -> Outcome:
    if job.segment.settled:
        return Outcome(range(leaf + 1), list(map(token_after, job.scored)))
    path = job.segment.path_to(leaf)
    return Outcome(path, list(map(token_after, path)))
