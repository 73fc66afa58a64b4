"""One step of the model: run a batch of trees and prompt chunks, choose tokens, keep the paths."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import NamedTuple, Protocol

from torch import Tensor

from paceline_kernels.layout import Layout, Segment
from paceline_kernels.reference.sampling import adjust
from paceline_kernels.rules import NO_ENTRIES, Entries, Mask
from paceline_kernels.transfers import upload, words
from paceline_workers.link.futures import FutureTokens
from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Logprobs, Sampling
from paceline_workers.target.logprobs import Question, measure
from paceline_workers.target.sampling import choose, rule_of


class Job(NamedTuple):
    """One sequence's part in a step. Trees come before settled chains."""

    tokens: Sequence[int]
    segment: Segment
    sampling: Sampling | None
    """None for a chunk that needs no token after it."""
    entries: Entries = NO_ENTRIES
    masks: Mapping[int, Mask | None] | None = None
    """For each scored row."""
    logprobs: int | None = None
    """How many of the likeliest tokens to report with each that is given or chosen."""
    given: Sequence[int] = ()
    """The prompt's next token after each leading row, if their log-probabilities are wanted."""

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


Meanwhile = Callable[[], object]
"""Work for the host, once the device has all of its own."""


class Verifies(Protocol):
    """What an engine needs of its model, on one device or on several."""

    model: TargetModel

    @property
    def futures(self) -> FutureTokens | None:
        """If given, a job's tokens may be future ones."""

    def verify(
        self, jobs: Sequence[Job], meanwhile: Meanwhile = ...
    ) -> tuple[list[Outcome], Tensor]:
        """Also returns every row's features, which last on the device until the next step."""

    def copy_state_slot(self, source: int, destination: int) -> None: ...

    def warm_up(self) -> None:
        """Do now what would otherwise delay the first requests. Overwrites the cache."""


class Step:
    """Forward, then choose and keep. Each of the two stages can be captured as a graph."""

    def __init__(self, model: TargetModel, inputs: Callable[[], tuple[Tensor, Layout]]) -> None:
        self._model, self._inputs = model, inputs

    def forward(self) -> None:
        self.tokens, self.layout = self._inputs()
        self.residual, self.features = self._model.forward(self.tokens, self.layout)

    def settle(self, chooser: Callable[["Step"], Tensor]) -> None:
        """The chooser's verdict starts with each segment's last kept row."""
        self.verdict = chooser(self)
        if self.layout.unsettled_rows:
            self._model.keep(self.layout, self.verdict[: self.layout.count])


class Verifier:
    """Chooses on the host, and only for the nodes that the walk reaches."""

    futures: FutureTokens | None = None

    def __init__(self, model: TargetModel) -> None:
        self.model = model

    def verify(
        self, jobs: Sequence[Job], meanwhile: Meanwhile = lambda: None
    ) -> tuple[list[Outcome], Tensor]:
        step, outcomes = self._run(jobs, meanwhile)
        if any(job.logprobs is not None for job in jobs):
            outcomes = self._measured(jobs, outcomes, step.residual)
        return outcomes, step.features

    def walk(self, job: Job, logits: Tensor) -> Outcome:
        """From the anchor, choose a token and follow the child that holds it, if any does."""
        token_after = cache(partial(self._choose, job, logits))
        return outcome_of(job, job.segment.walk(job.tokens, token_after), token_after)

    def copy_state_slot(self, source: int, destination: int) -> None:
        self.model.copy_state_slot(source, destination)

    def warm_up(self) -> None:
        pass

    def _run(self, jobs: Sequence[Job], meanwhile: Meanwhile) -> tuple[Step, list[Outcome]]:
        outcomes: list[Outcome] = []

        def chooser(step: Step) -> Tensor:
            scored, residual = scored_rows(jobs, step.layout), step.residual
            logits = self.model.logits(
                residual if len(scored) == len(residual) else residual[scored]
            )
            outcomes.extend(map(self.walk, jobs, logits.split([len(job.scored) for job in jobs])))
            return step.tokens.new_tensor([outcome.path[-1] for outcome in outcomes])

        step = self._forward(jobs)
        step.settle(chooser)
        meanwhile()
        return step, outcomes

    def _forward(self, jobs: Sequence[Job]) -> Step:
        device = self.model.backend.device
        tokens = upload(words([token for job in jobs for token in job.tokens]), device)
        tokens = self.futures.fill(tokens) if self.futures else tokens
        step = Step(self.model, lambda: (tokens, Layout([job.segment for job in jobs], device)))
        step.forward()
        return step

    def _choose(self, job: Job, logits: Tensor, row: int) -> int:
        assert job.sampling
        path = [] if job.segment.settled else job.segment.path_to(row)[1:]
        drafts, mask = [job.tokens[at] for at in path], job.masks[row] if job.masks else None
        own = adjust(
            logits[row - job.scored.start], rule_of(job.sampling), job.entries, drafts, mask
        )
        position = job.segment.cached + job.segment.depth(row) + 1
        return choose(self.model.backend, own, job.sampling, position)

    def _measured(
        self, jobs: Sequence[Job], outcomes: list[Outcome], residual: Tensor
    ) -> list[Outcome]:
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
