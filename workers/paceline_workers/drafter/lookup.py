"""The lookup drafter: a request's earlier tokens predict its next ones. It needs no training."""

import math
import sys
from collections.abc import Iterable, Sequence

from paceline_workers.drafter.tree import Guess, Path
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

    def guesses(self, path: Path, temperature: float, learned: Sequence[Guess] = ()) -> list[Guess]:
        """Guesses from the matches alone, or a learned drafter's guesses reweighed by them.

        The constants are a maximum-likelihood fit to SmolLM2-135M's answers to held-out training
        prompts, greedy and at temperature 0.8, where a match of the same length says less.
        """
        weights = {token: math.exp(log_chance) for token, log_chance in learned}
        unguessed = max(0.0, 1 - sum(weights.values()))
        for token, length in self.matches(path).items():
            strength = length ** (1 / (1 + temperature / 4))
            if learned:
                weights[token] = 1.5 * strength**0.5 * weights.get(token, 0) + 0.08 * strength**1.9
            else:
                weights[token] = 0.33 * strength**1.5
        total = unguessed + sum(weights.values())
        ranked = sorted(weights.items(), key=lambda item: -item[1])
        return [Guess(token, math.log(weight / total)) for token, weight in ranked if weight]


def with_prediction(guesses: Sequence[Guess], match: Match | None) -> Sequence[Guess]:
    """The predicted token takes a share of the chance that grows with its match."""
    if match is None:
        return guesses
    rest = 1 / (1 + match.length**1.4 / 2)
    chances = {token: rest * math.exp(log_chance) for token, log_chance in guesses}
    chances[match.token] = chances.get(match.token, 0) + 1 - rest
    ranked = sorted(chances.items(), key=lambda item: -item[1])
    return [Guess(token, math.log(chance)) for token, chance in ranked if chance]
