"""The lookup drafter: a request's earlier tokens predict its next ones. It needs no training."""

import sys
from collections.abc import Iterable, Mapping

from paceline_workers.drafter.tree import NO_GUESSES, Guesses, Path
from paceline_workers.prediction import Match

MAX_MATCH = 16
MAX_TOKEN = sys.maxunicode


class Lookup:
    """Holds tokens as the characters of a string, whose search runs at C speed with no index."""

    def __init__(self) -> None:
        self._text = ""

    def __len__(self) -> int:
        return len(self._text)

    def tokens(self, begin: int, end: int | None = None) -> list[int]:
        return list(map(ord, self._text[begin:end]))

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += "".join(map(chr, tokens))

    def matches(self, path: Path) -> dict[int, int]:
        """Tokens that last followed a suffix of the text and path, each with its longest suffix."""
        text = self._text + "".join(map(chr, path))
        found, end = {}, len(text) - 1
        for length in range(1, MAX_MATCH + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length
            found[ord(text[end])] = length
        return found

    def guesses(self, path: Path, temperature: float, learned: Guesses = NO_GUESSES) -> Guesses:
        """Guesses from the matches alone, or a learned drafter's guesses reweighed by them.

        The constants are a maximum-likelihood fit to SmolLM2-135M's answers to held-out training
        prompts, greedy and at temperature 0.8, where a match of the same length says less.
        """
        if not (matches := self.matches(path)):
            return learned
        weights = dict(zip(*learned, strict=True))
        unguessed = max(0.0, 1 - sum(learned.chances))
        for token, length in matches.items():
            strength = length ** (1 / (1 + temperature / 4))
            if learned.tokens:
                weights[token] = 1.5 * strength**0.5 * weights.get(token, 0) + 0.08 * strength**1.9
            else:
                weights[token] = 0.33 * strength**1.5
        return _ranked(weights, unguessed + sum(weights.values()))


def with_prediction(guesses: Guesses, match: Match | None) -> Guesses:
    """The predicted token takes a share of the chance that grows with its match."""
    if match is None:
        return guesses
    weights, strength = dict(zip(*guesses, strict=True)), match.length**1.4 / 2
    weights[match.token] = weights.get(match.token, 0) + strength
    return _ranked(weights, 1 + strength)


def _ranked(weights: Mapping[int, float], total: float) -> Guesses:
    tokens = sorted(weights, key=weights.__getitem__, reverse=True)
    return Guesses(tokens, [weights[token] / total for token in tokens])
