"""Prompt lookup: a request's earlier tokens predict its next ones. It needs no training."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass

from paceline_workers.drafter.guesses import NO_GUESSES, Guesses, Path, Source, Text, ranked

MAX_MATCH = 16
_MAX_CANDIDATES = 1024  # Bounds a search among the occurrences of a very common pair.


@dataclass(frozen=True)
class PromptLookup(Source):
    shortest: int = 1
    longest: int = MAX_MATCH

    def start(self, text: Text) -> "Lookup":
        return Lookup(text, self.shortest, self.longest)


class Lookup:
    """Indexes each position by the token before it, and by the pair before it."""

    def __init__(self, text: Text, shortest: int = 1, longest: int = MAX_MATCH) -> None:
        self._tokens, self._shortest, self._longest = text.tokens, shortest, longest
        self._after_token: dict[int, int] = {}
        self._after_pair: dict[int, int] = {}
        """The latest position that follows each."""
        self._earlier = array("i", [0])
        """For each position, the one before it that follows the same pair, or 0."""

    def matches(self, path: Path) -> dict[int, int]:
        """Tokens that last followed a suffix of the text and path, each with its longest suffix."""
        tokens, size = self._index(), len(self._tokens)
        tokens += path
        found, best, end = {}, self._shortest - 1, len(tokens)
        for at in self._candidates(size):
            if at > best and tokens[at - 1 - best] == tokens[end - 1 - best]:
                length, most = 0, min(at, self._longest)
                while length < most and tokens[at - 1 - length] == tokens[end - 1 - length]:
                    length += 1
                if length > best:
                    found[tokens[at]] = best = length
                if best == self._longest:
                    break
        del tokens[size:]
        return found

    def guesses(self, path: Path, temperature: float, found: Guesses = NO_GUESSES) -> Guesses:
        """Guesses from the matches alone, or a learned drafter's guesses reweighed by them.

        The constants are a maximum-likelihood fit to SmolLM2-135M's answers to held-out training
        prompts, greedy and at temperature 0.8, where a match of the same length says less.
        """
        if not (matches := self.matches(path)):
            return found
        weights = dict(zip(*found, strict=True))
        unguessed = max(0.0, 1 - sum(found.chances))
        for token, length in matches.items():
            strength = length ** (1 / (1 + temperature / 4))
            if found.tokens:
                weights[token] = 1.5 * strength**0.5 * weights.get(token, 0) + 0.08 * strength**1.9
            else:
                weights[token] = 0.33 * strength**1.5
        return ranked(weights, unguessed + sum(weights.values()))

    def _index(self) -> list[int]:
        tokens, after_pair = self._tokens, self._after_pair
        for at in range(len(self._earlier), len(tokens)):
            pair = tokens[at - 2] << 32 | tokens[at - 1] if at > 1 else -1
            self._earlier.append(after_pair.get(pair, 0))
            self._after_token[tokens[at - 1]] = after_pair[pair] = at
        return tokens

    def _candidates(self, indexed: int) -> Iterator[int]:
        """Positions that may follow a suffix, the latest first."""
        tokens = self._tokens
        yield from range(len(tokens) - 1, indexed - 1, -1)
        if latest := self._after_token.get(tokens[-1]):
            yield latest
            at = self._after_pair.get(tokens[-2] << 32 | tokens[-1], 0)
            for _ in range(_MAX_CANDIDATES):
                if not at:
                    return
                yield at
                at = self._earlier[at]
