"""The lookup drafter: a request's earlier tokens predict its next ones. It needs no training."""

import math
from collections.abc import Iterable, Sequence

from paceline_workers.drafter.tree import Guess, Path

MAX_MATCH = 16


class Lookup:
    """Holds tokens as the characters of a string, whose search runs at C speed with no index."""

    def __init__(self) -> None:
        self._text = ""

    @property
    def last(self) -> int:
        return ord(self._text[-1])

    def extend(self, tokens: Iterable[int]) -> None:
        self._text += "".join(map(chr, tokens))

    def matches(self, path: Path) -> list[tuple[int, int]]:
        """Tokens that last followed a suffix of the text and path, each with its longest suffix."""
        text = self._text + "".join(map(chr, path))
        found, end = {}, len(text) - 1
        for length in range(1, MAX_MATCH + 1):
            start = text.rfind(text[-length:], 0, end)
            if start < 0:
                break
            end = start + length
            found[ord(text[end])] = length
        return sorted(found.items(), key=lambda match: -match[1])

    def guesses(self, path: Path, temperature: float, learned: Sequence[Guess] = ()) -> list[Guess]:
        """Guesses from the matches alone, or a learned drafter's guesses reweighed by them."""
        matches = self.matches(path)
        weights = {token: math.exp(log_chance) for token, log_chance in learned}
        rest = max(0.0, 1 - sum(weights.values()))
        for token, length in matches:
            if learned:
                odds = 0.03 * length**1.5 / (1 + temperature)
                weights[token] = weights.get(token, 0) * (1 + length) + odds
            else:
                weights[token] = 0.2 * length**1.3 / (1 + temperature)
        total = rest + sum(weights.values())
        guesses = [
            Guess(token, math.log(weight / total)) for token, weight in weights.items() if weight
        ]
        return sorted(guesses, key=lambda guess: -guess.log_chance)
