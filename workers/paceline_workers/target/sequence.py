"""A request's state inside the engine."""

from dataclasses import dataclass, field

from paceline_kernels.layout import Segment, chain
from paceline_workers.link.messages import Draft
from paceline_workers.prefixes import PrefixKeys
from paceline_workers.requests import FinishReason, Logprobs, Plan, Request
from paceline_workers.target.steering import Steering, TreeAdjustments
from paceline_workers.target.verifier import Job


@dataclass(eq=False)
class Sequence:
    request: Request
    plan: Plan
    steering: Steering
    tokens: list[int]
    """The prompt, then the output. The last output token is the anchor: chosen, but not yet run."""
    cached: int = 0
    """How many leading tokens have their keys, values and features in `pages`."""
    pages: list[int] = field(default_factory=list)
    seat: int = 0
    """Its own while it runs."""
    reused: int = 0
    """How many of those cached came from the prefix cache."""
    marks: list[int] = field(default_factory=list)
    """Positions ahead at which its chunks must end, for a snapshot of its seat."""
    prompt_logprobs: list[Logprobs] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._keys = PrefixKeys(self.request.cache_salt)

    @property
    def keys(self) -> PrefixKeys:
        return self._keys.cover(self.tokens[self._keys.covered :])

    @property
    def id(self) -> str:
        return self.request.id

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
        segment = Segment(self.pages, self.cached, draft.parents, self.seat, not draft.tokens)
        tokens, steered = [self.tokens[-1], *draft.tokens], self.steering.applies(len(draft.tokens))
        adjustments = TreeAdjustments(self.steering, tokens, segment) if steered else None
        return Job(tokens, segment, self.request.sampling, adjustments, self.request.logprobs)

    def chunk(self, rows: int) -> Job:
        segment = Segment(self.pages, self.cached, chain(rows), self.seat, settled=True)
        ends_prompt = rows == self.backlog and not self.generated
        sampling = self.request.sampling if ends_prompt else None
        steered, end = ends_prompt and self.steering.applies(0), self.cached + rows
        adjustments = {rows - 1: self.steering.after(())} if steered else None
        given = self.tokens[self.cached + 1 : end + 1] if self.scores_prompt else []
        tokens = self.tokens[self.cached : end]
        return Job(tokens, segment, sampling, adjustments, self.request.logprobs, given)

    def extend(self, tokens: list[int]) -> list[int]:
        """Returns those that it took before it finished."""
        before = len(self.tokens)
        for token in tokens:
            if not self.finish_reason:
                self.tokens.append(token)
        self.steering.extend(self.tokens[before:])
        return self.tokens[before:]
