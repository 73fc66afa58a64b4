"""What a drafter believes of the token after a path. Trees are grown from these."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

Path = tuple[int, ...]
"""The drafts between the anchor and a node."""


class Guesses(NamedTuple):
    """The likeliest first. Nobody may change the lists."""

    tokens: list[int]
    chances: list[float]


NO_GUESSES = Guesses([], [])


def ranked(weights: Mapping[int, float], total: float) -> Guesses:
    tokens = sorted(weights, key=weights.__getitem__, reverse=True)
    return Guesses(tokens, [weights[token] / total for token in tokens])


class Text(NamedTuple):
    """What a source may know of a request."""

    tokens: list[int]
    """The prompt and the output. The list grows between rounds."""
    prompt_length: int = 0
    prediction: Sequence[int] = ()
    cache_salt: str = ""


class GuessSource(Protocol):
    """Guesses for one request that need no model."""

    def guesses(self, path: Path, temperature: float, found: Guesses) -> Guesses:
        """`found`, from the model and from earlier sources, with this one's evidence added."""


class Source(Protocol):
    """What `--drafter` names after a `+`. A drafter engine has one for all its requests."""

    def start(self, text: Text) -> GuessSource: ...

    def remember(self, reply: Sequence[int], cache_salt: str) -> None:
        """Called with all that each request generated, once it has ended."""
