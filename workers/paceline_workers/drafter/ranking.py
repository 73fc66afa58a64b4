"""From a block's logits to ranked guesses, wherever the search for a tree runs."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from torch import Tensor

from paceline_kernels.layout import Segment, chain
from paceline_kernels.noise import noise_key, pack_noise
from paceline_workers.drafter.context import Context
from paceline_workers.drafter.tree import Guesses, Path
from paceline_workers.link.messages import Ask
from paceline_workers.models.dflash import DFlashModel

MIN_GUESSES = 8
"""Kept for each node even in a chain, since lookup may promote a lower one."""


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

    def noise(self, depths: Iterable[int]) -> bytes:
        """The target's own, so that guesses follow the sample and not just the mode."""
        first, seed, temperature = self.context.length + 1, self.ask.seed, self.ask.temperature
        keys = [noise_key(seed, first + depth) if temperature else 0 for depth in depths]
        return pack_noise(keys, temperature)


class Guesser(Protocol):
    """A source of guesses for one request's tree."""

    def guesses(self, path: Path) -> Guesses: ...

    def confidence(self, path: Path) -> float | None:
        """What a confidence head says of the best guess after a path."""


def rank(model: DFlashModel, logits: Tensor, noise: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """For each row, the `width` likeliest tokens and their chances."""
    columns, log_chances = model.backend.rank(logits, noise, width, model.token_ids)
    return model.tokens_of(columns), log_chances.double().exp()
