"""What each API key is using, over all ingresses.

Each ingress keeps its own estimate and sends it along, so a new router knows what the old one
did. No time travels, and no two clocks need agree.
"""

import time
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

GONE_SECONDS = 5.0
"""An ingress that has been silent for this long holds no requests."""


class Bucket:
    """A leaky bucket of tokens. It has no brim, so whatever a key overspends is paid off."""

    def __init__(self) -> None:
        self.per_minute, self._level, self._at = 0, 0.0, time.monotonic()

    @property
    def level(self) -> float:
        leaked = (time.monotonic() - self._at) * self.per_minute / 60
        return max(self._level - leaked, 0) if self.per_minute else 0

    @level.setter
    def level(self, tokens: float) -> None:
        self._level, self._at = tokens, time.monotonic()


class Usage(NamedTuple):
    """Of one key at one ingress."""

    requests: int
    spent: int
    """Tokens, since its last message."""
    level: float
    """Its own estimate of the key's bucket, with those tokens."""
    per_minute: int


class Standing(NamedTuple):
    """Of one key, as told to one ingress."""

    elsewhere: int
    """Requests on the other ingresses."""
    level: float


class Ledger:
    def __init__(self) -> None:
        self._buckets = defaultdict[str, Bucket](Bucket)
        self._reports: dict[str, tuple[float, Mapping[str, Usage]]] = {}

    def exchange(self, ingress: str, usages: Mapping[str, Usage]) -> dict[str, Standing]:
        """By the key's name. A key that is left out has no requests on this ingress."""
        now = time.monotonic()
        self._reports = {k: v for k, v in self._reports.items() if now - v[0] < GONE_SECONDS}
        known = self._reports.pop(ingress, None)
        standings = {}
        for name, usage in usages.items():
            bucket = self._buckets[name]
            level, bucket.per_minute = bucket.level + usage.spent, usage.per_minute
            bucket.level = level if known else max(level, usage.level)
            others = (each[name].requests for _, each in self._reports.values() if name in each)
            standings[name] = Standing(sum(others), bucket.level)
        self._reports[ingress] = now, usages
        return standings
