"""Guesses from the text that a request says its output will resemble."""

from paceline_workers.drafter.guesses import Guesses, Path, Text, ranked
from paceline_workers.prediction import PredictionMatcher


class PredictedText:
    def __init__(self, text: Text) -> None:
        self._tokens, self._read = text.tokens, text.prompt_length
        self._matcher = PredictionMatcher(text.prediction)

    def guesses(self, path: Path, temperature: float, found: Guesses) -> Guesses:
        """The predicted token takes a share of the chance that grows with its match."""
        self._matcher.extend(self._tokens[self._read :])
        self._read = len(self._tokens)
        if (match := self._matcher.after(path)) is None:
            return found
        weights, strength = dict(zip(*found, strict=True)), match.length**1.4 / 2
        weights[match.token] = weights.get(match.token, 0) + strength
        return ranked(weights, 1 + strength)
