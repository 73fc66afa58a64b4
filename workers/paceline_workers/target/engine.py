"""The one loop: schedule, draft, verify, commit.

A draft is a tree. A chain is a tree without branches, plain decoding is an empty draft, and all
of them share a batch with prompt chunks.
"""

import time
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from paceline_kernels.layout import Layout, chain, slots_of
from paceline_workers.link.messages import NO_DRAFT, Draft, Link
from paceline_workers.models.target import TargetModel
from paceline_workers.paging import PagePool
from paceline_workers.requests import Commit, Plan, Request, Round
from paceline_workers.target.drafting import Drafting
from paceline_workers.target.features import FeatureStore
from paceline_workers.target.sampling import choose
from paceline_workers.target.scheduler import Batch, Scheduler
from paceline_workers.target.sequence import Sequence

# An impatient request waits for its draft as long as the last step took, and at least this long.
MIN_DRAFT_TIMEOUT_SECONDS = 0.025


class TargetEngine:
    """Not thread-safe: one thread makes every call."""

    def __init__(self, model: TargetModel, chunk_rows: int) -> None:
        self.model = model
        self.scheduler = Scheduler(
            PagePool(model.pages), model.seats, chunk_rows, model.memory.max_rows
        )
        width = len(model.taps) * model.config.stack.hidden_size
        self.features = FeatureStore(model.pages, width, model.backend.dtype)
        self.drafting = Drafting(self.features, model.config.vocab_size)
        self.sequences: dict[str, Sequence] = {}
        self.draft_seconds = 0.0
        """A running mean of the time that one draft keeps the engine waiting."""
        self._forward_seconds = 0.0

    def add(self, request: Request, plan: Plan, link: Link | None = None) -> None:
        room = self.model.positions - len(request.prompt)
        if not (request.prompt and 0 < request.max_tokens <= room):
            raise ValueError("the request is empty, or does not fit the context limit")
        sequence = self.sequences[request.id] = Sequence(request, plan, list(request.prompt))
        self.scheduler.waiting.append(sequence)
        if link and link.alive:
            self.drafting.attach(sequence, link)

    def replan(self, plans: Mapping[str, Plan]) -> None:
        for sequence in self.sequences.values():
            sequence.plan = plans.get(sequence.id, sequence.plan)

    def attach(self, request_id: str, link: Link) -> None:
        if sequence := self.sequences.get(request_id):
            self.drafting.attach(sequence, link)

    def remove(self, request_id: str) -> None:
        if sequence := self.sequences.pop(request_id, None):
            self.scheduler.remove(sequence)
            self.drafting.release(sequence)

    @torch.inference_mode()
    def step(self, on_finish: Callable[[Sequence], None] | None = None) -> list[Commit]:
        """`on_finish` sees each finished sequence while its features can still be read."""
        batch = self.scheduler.schedule()
        drafts = self._draft(batch.rounds)
        commits = self._verify(batch, drafts)
        for commit in commits:
            if commit.finish_reason:
                if on_finish:
                    on_finish(self.sequences[commit.request_id])
                self.remove(commit.request_id)
        return commits

    def _draft(self, sequences: list[Sequence]) -> dict[Sequence, Draft]:
        began = time.perf_counter()
        timeout = max(MIN_DRAFT_TIMEOUT_SECONDS, self._forward_seconds)
        drafts = self.drafting.collect(sequences, timeout)
        if wanted := sum(sequence.plan.mode != "off" for sequence in sequences):
            seconds = min(time.perf_counter() - began, timeout) / wanted
            self.draft_seconds += 0.02 * (seconds - self.draft_seconds)
        else:
            self.draft_seconds *= 0.997  # So that a slow spell cannot turn drafting off for good.
        return drafts

    def _verify(self, batch: Batch, drafts: dict[Sequence, Draft]) -> list[Commit]:
        """Run the batch, trees first and chunks after, and commit what each sequence keeps."""
        began = time.perf_counter()
        tokens: list[int] = []
        segments = []
        for sequence in batch.rounds:
            draft = drafts.get(sequence, NO_DRAFT)
            tokens += [sequence.tokens[-1], *draft.tokens]
            segments.append(sequence.segment(draft.parents, settled=not draft.tokens))
        scored = list(range(len(tokens)))
        prompts_done = []
        for sequence, rows in batch.chunks.items():
            tokens += sequence.tokens[sequence.cached : sequence.cached + rows]
            segments.append(sequence.segment(chain(rows), settled=True))
            if rows == sequence.backlog and not sequence.generated:
                scored.append(len(tokens) - 1)
                prompts_done.append(sequence)

        layout = Layout(segments, self.model.backend.device)
        residual, features = self.model.forward(tokens, layout)
        logits = self.model.logits(residual if len(scored) == len(tokens) else residual[scored])

        commits, paths = [], []
        for sequence, first_row in zip(batch.rounds, layout.row_starts, strict=False):
            path, commit = self._walk(sequence, drafts.get(sequence), logits[first_row:])
            commits.append(commit)
            paths.append((sequence, path))
        for row, sequence in enumerate(prompts_done, start=len(scored) - len(prompts_done)):
            token = self._extend(sequence, logits[row])
            commits.append(Commit(sequence.id, [token], None, sequence.finish_reason))
        paths += [(sequence, [*range(rows)]) for sequence, rows in batch.chunks.items()]
        self._keep(paths, layout, features)
        self._forward_seconds = time.perf_counter() - began
        return commits

    def _walk(
        self, sequence: Sequence, offered: Draft | None, logits: Tensor
    ) -> tuple[list[int], Commit]:
        """From the anchor, choose a token and follow the child that holds it, if any does."""
        draft, start = offered or NO_DRAFT, sequence.cached
        edges = zip(draft.parents[1:], draft.tokens, strict=True)
        children = {edge: node for node, edge in enumerate(edges, start=1)}
        path = [0]
        while True:
            token = self._extend(sequence, logits[path[-1]])
            if sequence.finish_reason or (path[-1], token) not in children:
                break
            path.append(children[path[-1], token])
        verified = Round(
            mode=sequence.plan.mode if offered else "off",
            start=start,
            anchor=sequence.tokens[start],
            tokens=draft.tokens,
            parents=draft.parents,
            accepted=len(path) - 1,
            missed=sequence.plan.mode != "off" and (len(path) == 1 or path[-1] in draft.parents),
        )
        return path, Commit(
            sequence.id, sequence.tokens[start + 1 :], verified, sequence.finish_reason
        )

    def _extend(self, sequence: Sequence, logits: Tensor) -> int:
        token = choose(self.model.backend, logits, sequence.request.sampling, len(sequence.tokens))
        sequence.tokens.append(token)
        return token

    def _keep(
        self, paths: list[tuple[Sequence, list[int]]], layout: Layout, features: Tensor
    ) -> None:
        """Make each path's rows the sequence's next cached positions, and drop all other rows."""
        rows: list[int] = []
        slots: list[int] = []
        for (sequence, path), first_row in zip(paths, layout.row_starts, strict=False):
            rows += [first_row + node for node in path]
            slots += slots_of(sequence.pages, range(sequence.cached, sequence.cached + len(path)))
            sequence.cached += len(path)
        self.model.keep(layout, [path for _, path in paths])
        if self.model.taps:
            self.features.write(slots, features if len(rows) == layout.rows else features[rows])
