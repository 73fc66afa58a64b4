"""What the drafter engine needs of a draft model, of whatever kind. Every call takes a batch."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from torch import Tensor

from paceline_kernels.layout import Segment, chain
from paceline_kernels.noise import noise_key, pack_noise
from paceline_workers.drafter.guesses import Guesses, Path
from paceline_workers.link.futures import FutureTokens
from paceline_workers.link.messages import Ask, Draft
from paceline_workers.paging import PagePool, Pages, no_pages
from paceline_workers.prefixes import PrefixKeys

MIN_GUESSES = 8
"""Kept for each node even in a chain, since lookup may promote a lower one."""

Sought = Mapping[Path, float]
"""The nodes that a tree wanted guesses after, best first, with the most tokens that those add."""


@dataclass(eq=False)
class Context:
    """One request's part of a proposer's cache."""

    tokens: list[int] = field(default_factory=list)
    """All that the request has, which may be more than are cached."""
    keys: PrefixKeys = field(default_factory=PrefixKeys)
    pages: Pages = field(default_factory=no_pages)
    length: int = 0
    whole: bool = True
    """False once a position did not fit. Such a context is never read again."""


class Wanted(NamedTuple):
    """A request that asks for a draft."""

    context: Context
    anchor: int
    ask: Ask

    @property
    def width(self) -> int:
        """How many guesses after one path it could use."""
        return max(self.ask.budget if self.ask.branching else 1, MIN_GUESSES)

    def block(self, rows: int) -> Segment:
        return Segment(self.context.pages, self.context.length, chain(rows))

    def key(self, depth: int) -> int:
        """Of the target's own noise, so that guesses follow the sample and not just the mode."""
        ask = self.ask
        return noise_key(ask.seed, self.context.length + 1 + depth) if ask.temperature else 0

    def noise(self, depths: Iterable[int]) -> bytes:
        return pack_noise(map(self.key, depths), self.ask.temperature)


class Guesser(Protocol):
    """A model's guesses for one request's tree."""

    def guesses(self, path: Path) -> Guesses: ...

    def confidence(self, path: Path) -> float | None:
        """What a confidence head says of the best guess after a path."""


class Contexts(Protocol):
    """A proposer's cache. All of it can be rebuilt from what a target sends."""

    pool: PagePool
    vocab_size: int | None
    feature_width: int
    """Of the target's features for each position. 0 if it reads tokens alone."""

    def reuse(self, context: Context, limit: int) -> int:
        """Start a new context from up to `limit` cached positions. Returns its length."""

    def extend(self, additions: Sequence[tuple[Context, int]], pieces: Sequence[Tensor]) -> None:
        """Each context gets so many positions. Any features for them are in the pieces."""

    def release(self, context: Context) -> None: ...

    def has_room(self, contexts: Sequence[Context]) -> bool:
        """Whether these, which have been dropped, would all fit if they began again."""


class Proposer(Protocol):
    stepwise: bool
    """Whether each depth of a tree costs a pass."""

    @property
    def contexts(self) -> Contexts: ...

    def propose(
        self, requests: Sequence[Wanted], futures: FutureTokens | None = None
    ) -> Sequence[Guesser | Draft]:
        """Guesses for each request.

        Given `futures`, all want chains, and it may leave them there and return their drafts.
        """

    def deepen(self, trees: Mapping[Guesser, Sought]) -> Collection[Guesser]:
        """Score more of what was sought, if that pays. Returns the guessers that now know more."""

    def warm_up(self) -> None:
        """Do now what would otherwise delay the first drafts."""
