"""The one loop: schedule, draft, verify, commit.

A draft is a tree. A chain is a tree without branches, plain decoding is an empty draft, and all
of them share a batch with prompt chunks.
"""

import time
from collections import abc
from collections.abc import Callable, Mapping

import torch

from paceline_kernels.layout import tree_of
from paceline_kernels.noise import noise_key
from paceline_workers.draft_costs import DraftCosts, draft_timeout
from paceline_workers.link.messages import NO_DRAFT, Draft, Link
from paceline_workers.paging import PagePool
from paceline_workers.requests import Commit, Plan, Request, Round
from paceline_workers.target.budgets import GrammarTime
from paceline_workers.target.costs import StepCosts
from paceline_workers.target.drafting import Drafting
from paceline_workers.target.features import Encoder, FeatureStore
from paceline_workers.target.logits_processor import LogitsProcessor
from paceline_workers.target.parallel import Followers
from paceline_workers.target.prefix_cache import PrefixCache
from paceline_workers.target.scheduler import Batch, Scheduler
from paceline_workers.target.sequence import Sequence
from paceline_workers.target.verifier import Job, Outcome, Verifies

_NOISE_AHEAD = 32  # Positions: a block of drafts that is accepted whole, and the next block.


class TargetEngine:
    """Not thread-safe: one thread makes every call."""

    def __init__(
        self,
        verifier: Verifies,
        chunk_rows: int,
        max_cached: int | None = None,
        snapshots: int = 0,
        followers: Followers | None = None,
        encoder: Encoder | None = None,
    ) -> None:
        """The prefix cache keeps `max_cached` unused pages, and `snapshots` state slots."""
        self.verifier, self.followers = verifier, followers
        self.model = model = verifier.model
        pool, memory = PagePool(model.pages, max_cached), model.memory
        max_running = model.state_slots - snapshots
        spare = range(max_running, model.state_slots) if memory.state_slot_bytes(1) else None
        self._prefixes = PrefixCache(pool, spare, verifier.copy_state_slot)
        self.scheduler = Scheduler(
            pool, self._prefixes, max_running, chunk_rows, memory.max_rows, memory.max_drafts
        )
        self.costs: StepCosts | None = None
        """If given, kept current by every step."""
        width = len(model.taps) * model.config.stack.hidden_size
        self.features = FeatureStore(model.pages, width, model.backend, encoder)
        self.drafting = Drafting(self.features, model.config.vocab_size, verifier.futures)
        self.sequences: dict[str, Sequence] = {}
        self.draft_costs = DraftCosts()
        self._forward_seconds = self.drafted_at = 0.0
        self._grammar_time = GrammarTime()

    def add(
        self,
        request: Request,
        plan: Plan,
        link: Link | None = None,
        logits_processor: LogitsProcessor | None = None,
    ) -> None:
        """A grammar is slow to compile and to replay, so its logits processor is made elsewhere."""
        assert logits_processor or not request.grammar
        room = self.model.positions - len(request.prompt)
        if not (request.prompt and len(request.output) < request.max_tokens <= room):
            raise ValueError("the request is empty, or does not fit the context limit")
        sequence = self.sequences[request.id] = Sequence(
            request,
            plan,
            logits_processor or LogitsProcessor(request, self.model.config.vocab_size),
            [*request.prompt, *request.output],
            self.model.adapters.numbers[request.adapter],
        )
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
            self.drafting.release(sequence, ended=True)

    def close(self) -> None:
        if self.followers:
            self.followers.close()

    @torch.inference_mode()
    def step(self, on_finish: Callable[[Sequence], None] | None = None) -> list[Commit]:
        """`on_finish` sees each finished sequence while its features can still be read."""
        batch, began = self.scheduler.schedule(), time.perf_counter()
        batch.rounds = self._grammar_time.ration(batch.rounds, self.scheduler.running)
        timeout = draft_timeout(self._forward_seconds)
        drafts = self._draft(batch, timeout)
        self.drafted_at = time.perf_counter()
        commits = self._verify(drafts, batch.chunks) if drafts or batch.chunks else []
        self._time_drafts(drafts, min(self.drafted_at - began, timeout))
        self._grammar_time.charge(drafts, time.perf_counter() - began)
        for commit in commits:
            if commit.finish_reason:
                if on_finish:
                    on_finish(self.sequences[commit.request_id])
                self.remove(commit.request_id)
        return commits

    def _draft(self, batch: Batch, timeout: float) -> dict[Sequence, Draft | None]:
        drafts = self.drafting.collect(batch, timeout)
        for sequence, draft in drafts.items():
            # Masks depend on the tokens.
            if draft and sequence.logits_processor.masks(len(draft.tokens)):
                drafts[sequence] = draft = self._resolved(draft)
            if (grammar := sequence.logits_processor.grammar) and sequence.plan.mode != "off":
                limits = sequence.budget, sequence.max_depth, sequence.request.stop_token_ids
                shaped = grammar.shape(draft or NO_DRAFT, *limits)
                if shaped.tokens or draft:
                    drafts[sequence] = shaped
        return drafts

    def _resolved(self, draft: Draft) -> Draft:
        futures = self.verifier.futures
        if futures and draft.tokens and draft.tokens[0] in futures.ids:
            draft = Draft(futures.resolve(draft.tokens), draft.parents)
            self.drafted_at = time.perf_counter()
        return draft

    def _verify(
        self, drafts: dict[Sequence, Draft | None], chunks: Mapping[Sequence, int]
    ) -> list[Commit]:
        """Run the batch, and commit what each sequence keeps."""
        jobs = {sequence: sequence.round(draft or NO_DRAFT) for sequence, draft in drafts.items()}
        jobs |= {sequence: sequence.chunk(rows) for sequence, rows in chunks.items()}
        outcomes, features = self.verifier.verify(
            list(jobs.values()), meanwhile=lambda: self._prepare(drafts)
        )

        commits, kept, first_row = [], {}, 0
        for (sequence, job), outcome in zip(jobs.items(), outcomes, strict=True):
            start, path, tokens = sequence.cached, outcome.path, sequence.extend(outcome.tokens)
            if job.given:
                sequence.prompt_logprobs[start:] = outcome.logprobs[: len(job.given)]
            verified = None
            if sequence in drafts:
                path = path[: len(tokens)]
                verified = _round(sequence, drafts[sequence], path)
            if tokens:
                commits.append(_commit(sequence, job, outcome, tokens, verified))
            sequence.cached += len(path)
            self._prefixes.note(sequence, start)
            kept[sequence] = [first_row + row for row in path]
            first_row += len(job.tokens)
        if self.model.taps:
            self.features.write(features, kept)
        self._forward_seconds = time.perf_counter() - self.drafted_at
        if self.costs and not chunks:
            self.costs.observe([job.segment for job in jobs.values()], self._forward_seconds)
        return commits

    def _prepare(self, drafts: dict[Sequence, Draft | None]) -> None:
        """All that the commit and the next step need, and that does not depend on the verdict."""
        drafts |= {sequence: self._resolved(draft) for sequence, draft in drafts.items() if draft}
        self.features.flush()
        if not self.model.backend.asynchronous:  # Nothing runs meanwhile, so nothing is gained.
            return
        for sequence in drafts:
            if (sampling := sequence.request.sampling).temperature:
                for ahead in range(_NOISE_AHEAD):
                    noise_key(sampling.seed, len(sequence.tokens) + ahead)

    def _time_drafts(self, drafts: Mapping[Sequence, Draft | None], waited: float) -> None:
        stepwise = self.drafting.stepwise
        passes = [
            max(1, *tree_of(draft.parents).depths) if stepwise and draft else 1
            for sequence, draft in drafts.items()
            if sequence.plan.mode != "off"
        ]
        self.draft_costs.observe(passes, waited, self.drafting.last_batch)


def _commit(
    sequence: Sequence, job: Job, outcome: Outcome, tokens: list[int], verified: Round | None
) -> Commit:
    grammar = sequence.logits_processor.grammar
    error = grammar.error if grammar else None
    return Commit(
        sequence.id,
        tokens,
        verified,
        "stop" if error else sequence.finish_reason,
        cached_tokens=0 if verified else sequence.reused,
        logprobs=outcome.logprobs[len(job.given) :][: len(tokens)],
        prompt_logprobs=() if verified else sequence.prompt_logprobs,
        error=error and f"the grammar is too complex to follow: {error}",
    )


def _round(sequence: Sequence, offered: Draft | None, path: abc.Sequence[int]) -> Round:
    draft = offered or NO_DRAFT
    return Round(
        mode=sequence.plan.mode if offered else "off",
        start=sequence.cached,
        anchor=sequence.tokens[sequence.cached],
        tokens=draft.tokens,
        parents=draft.parents,
        accepted=len(path) - 1,
        missed=sequence.budget > 0 and (len(path) == 1 or path[-1] in draft.parents),
    )
