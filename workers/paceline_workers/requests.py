"""What goes into the target engine and what comes out. Token ids only: no text, no tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Mode = Literal["off", "chain", "tree"]
FinishReason = Literal["stop", "length"]

MAX_BUDGET = 255  # With the anchor, the kernels' MAX_TREE_ROWS.


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def penalises(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


class ReasoningLimit(NamedTuple):
    """If the output is still reasoning after so many tokens, the next one is `closer`."""

    tokens: int
    opener: int | None
    """None if the prompt has opened it."""
    closer: int


@dataclass(frozen=True)
class Request:
    """The prompt and `max_tokens` together must fit the engine's context limit."""

    id: str
    prompt: Sequence[int]
    max_tokens: int
    sampling: Sampling = Sampling()
    stop_token_ids: frozenset[int] = frozenset()
    cache_salt: str = ""
    """Only requests with the same one share cached prefixes."""
    marks: Sequence[int] = ()
    """Lengths of the prompt that later prompts are likely to share."""
    output: Sequence[int] = ()
    """What an earlier target has already generated. It counts towards `max_tokens`."""
    resumed: bool = False
    """Whether an earlier target had taken it, so that it must not be turned away."""
    group: str = ""
    """The API request that it is a completion of. Groups get even shares. Empty if it is alone."""
    priority: int = 0
    """The lowest is admitted first and preempted last."""
    min_tokens: int = 0
    bad_words: Sequence[tuple[int, ...]] = ()
    """Runs of tokens that the output must not hold."""
    grammar: str | None = None
    """In llguidance's format."""
    grammar_prefix: Sequence[int] = ()
    """The start of the grammar's text, which the prompt already ends with."""
    reasoning_limit: ReasoningLimit | None = None
    prediction: Sequence[int] = ()
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each one chosen."""
    prompt_logprobs: bool = False
    timed: bool = False
    """Whether its commits carry `intervals`."""
    adapter: str = ""
    """The name of a LoRA adapter, which holds no `=`. Empty for the base model."""

    @property
    def cache_scope(self) -> str:
        """What every cache is salted with. No `cache_salt` can pass for another adapter's."""
        return f"{self.adapter}={self.cache_salt}" if self.adapter or self.cache_salt else ""


@dataclass(frozen=True)
class Plan:
    """How a request is drafted for, until its plan is replaced."""

    mode: Mode = "off"
    budget: int = 0
    """The most drafts in a round, not counting the anchor."""
    prices: tuple[float, ...] = ()
    """For the first, second... draft, the chance of acceptance below which it is not worth a row.

    They never fall. Empty means that rows are free, and the budget is spent in full.
    """
    wait_for_draft: bool = False
    """Whether to wait for a late draft until the drafter counts as dead."""
    expected: int = 0
    """With prices, the drafts of an average round: the length of a chain that goes unpriced."""
    rate: float = 0.0
    """With prices, the batch's tokens a second, which is the price of the drafter's time."""


@dataclass(frozen=True)
class Round:
    """One verified tree. Node 0 is the anchor, at `start`; node `i` holds `tokens[i-1]`."""

    mode: Mode
    start: int
    anchor: int
    tokens: Sequence[int]
    parents: Sequence[int]
    accepted: int
    missed: bool
    """Whether a wanted guess was wrong, absent or late, as against the draft just ending."""


class Logprobs(NamedTuple):
    """The model's own, before any bias, penalty, mask or temperature."""

    chosen: float
    top: Sequence[tuple[int, float]]


class Interval(NamedTuple):
    """What a request was doing between two readings of its target's `time.time`."""

    name: str
    start: float
    end: float


@dataclass(frozen=True)
class Commit:
    """Tokens that a request gained in one step. Its first token comes from no round."""

    request_id: str
    tokens: Sequence[int]
    round: Round | None
    finish_reason: FinishReason | None
    cached_tokens: int = 0
    """With the first token: how much of the prompt came from the prefix cache."""
    logprobs: Sequence[Logprobs] = ()
    prompt_logprobs: Sequence[Logprobs] = ()
    """With the first token: for each of the prompt's but its first."""
    error: str | None = None
    """Why the request cannot go on."""
    intervals: Sequence[Interval] = ()
