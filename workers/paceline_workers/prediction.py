"""Following an output through a text that it is expected to resemble."""

import sys
from collections.abc import Iterable, Sequence
from typing import NamedTuple

MAX_TOKEN = sys.maxunicode
_LENGTHS = (32, 16, 8, 4, 3, 2, 1)
_START = "\U0010ffff" * 4  # Before both texts, so that they match from the first token.


class Match(NamedTuple):
    token: int
    position: int
    length: int
    """Of the run before it that the two have in common."""


class PredictionMatcher:
    """Holds tokens as characters, whose search runs at C speed, and keeps its place.

    A file repeats itself, and the occurrence that matters is the next one, not the latest.
    """

    def __init__(self, tokens: Sequence[int]) -> None:
        self._text = _START + "".join(map(chr, tokens))
        self._recent, self._place = _START, len(_START)
        self._hits: set[int] = set()

    @property
    def accepted(self) -> int:
        """How many of its tokens the output has had, where they were expected."""
        return len(self._hits)

    def extend(self, output: Iterable[int]) -> None:
        for token in output:
            if (match := self.after(())) and match.token == token:
                self._hits.add(match.position)
                if match.length >= len(_START):
                    self._place = match.position + 1
            self._recent = (self._recent + chr(token))[-_LENGTHS[0] :]

    def after(self, path: Sequence[int]) -> Match | None:
        recent, end = self._recent + "".join(map(chr, path)), len(self._text) - 1
        for suffix in (recent[-length:] for length in _LENGTHS):
            expected = self._place + len(path)
            start = self._text.find(suffix, max(0, expected - len(suffix)), end)
            if start < 0:
                start = self._text.rfind(suffix, 0, min(expected, end))
            if start >= 0 and (position := start + len(suffix)) >= len(_START):
                return Match(ord(self._text[position]), position, len(suffix))
        return None
