"""A request's state inside the engine."""

from collections import abc
from dataclasses import dataclass, field

from paceline_kernels.layout import Segment, chain
from paceline_workers.link.messages import Draft
from paceline_workers.paging import Pages, no_pages
from paceline_workers.prefixes import PrefixKeys
from paceline_workers.requests import FinishReason, Logprobs, Plan, Request
from paceline_workers.target.logits_processor import LogitsProcessor, TreeMasks
from paceline_workers.target.verifier import Job


@dataclass(eq=False)
class Sequence:
    request: Request
    plan: Plan
    logits_processor: LogitsProcessor
    tokens: list[int]
    """The prompt, then the output. The last output token is the anchor: chosen, but not yet run."""
    adapter: int = 0
    cached: int = 0
    """How many leading tokens have their keys, values and features in `pages`."""
    pages: Pages = field(default_factory=no_pages)
    state_slot: int = 0
    """Its own while it runs."""
    reused: int = 0
    """How many of those cached came from the prefix cache."""
    marks: list[int] = field(default_factory=list)
    """Positions ahead at which its chunks must end, for a snapshot of its state slot."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)
    budget: int = 0
    """The most drafts in this step's round: its plan's, or fewer under load."""

    def __post_init__(self) -> None:
        self.group = self.request.group or self.request.id
        self.id, self._keys = self.request.id, PrefixKeys(self.request.cache_scope)

    @property
    def keys(self) -> PrefixKeys:
        return self._keys.cover(self.tokens[self._keys.covered :])

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def backlog(self) -> int:
        """Tokens to run before a round can: the prompt and, after a preemption, the output too."""
        return len(self.tokens) - self.cached - (self.generated > 0)

    @property
    def scores_prompt(self) -> bool:
        return self.request.prompt_logprobs and not self.generated

    @property
    def max_depth(self) -> int:
        """The deepest draft that could be used; a round always adds one token of its own."""
        return self.request.max_tokens - self.generated - 1

    @property
    def finish_reason(self) -> FinishReason | None:
        if self.generated and self.tokens[-1] in self.request.stop_token_ids:
            return "stop"
        return "length" if self.generated == self.request.max_tokens else None

    def round(self, draft: Draft) -> Job:
        segment = self._segment(draft.parents, settled=not draft.tokens)
        tokens, processor = [self.tokens[-1], *draft.tokens], self.logits_processor
        masked = processor.masks(len(draft.tokens))
        masks = TreeMasks(processor, tokens, segment) if masked else None
        sampling, logprobs = self.request.sampling, self.request.logprobs
        return Job(tokens, segment, sampling, processor.entries, masks, logprobs)

    def chunk(self, rows: int) -> Job:
        segment = self._segment(chain(rows), settled=True)
        processor, end = self.logits_processor, self.cached + rows
        given = self.tokens[self.cached + 1 : end + 1] if self.scores_prompt else []
        tokens, logprobs = self.tokens[self.cached : end], self.request.logprobs
        if rows < self.backlog or self.generated:  # No token is chosen after it.
            return Job(tokens, segment, None, logprobs=logprobs, given=given)
        masks = {rows - 1: processor.mask_after(())} if processor.masks(0) else None
        sampling = self.request.sampling
        return Job(tokens, segment, sampling, processor.entries, masks, logprobs, given)

    def extend(self, tokens: list[int]) -> list[int]:
        """Returns those that it took before it finished."""
        stops, taken = self.request.stop_token_ids, tokens[: self.max_depth + 1]
        if not stops.isdisjoint(taken):
            taken = taken[: 1 + min(map(taken.index, stops.intersection(taken)))]
        self.tokens += taken
        self.logits_processor.extend(taken)
        return taken

    def _segment(self, parents: abc.Sequence[int], settled: bool) -> Segment:
        return Segment(self.pages, self.cached, parents, self.state_slot, settled, self.adapter)
