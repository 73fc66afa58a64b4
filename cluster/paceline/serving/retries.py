"""How many targets one request may lose, since it may be what kills them."""

import time
from collections.abc import Callable

from paceline.errors import Unavailable

MAX_LOSSES = 8
MAX_LOSSES_IN_A_ROW = 3
"""While running, and with no tokens between them."""
RECOVERED_SECONDS = 15.0
"""A lost target that still reports after this long had only stalled."""


class RetryBudget:
    def __init__(self, targets: Callable[[], set[str]]) -> None:
        self._targets = targets
        self._to_spare = int(len(targets()) > 1)
        self._lost_at: dict[str, float] = {}
        self._losses = self._in_a_row = 0

    @property
    def lost(self) -> set[str]:
        """The targets to avoid."""
        recent = time.monotonic() - RECOVERED_SECONDS
        return {name for name, at in self._lost_at.items() if at > recent}

    @property
    def must_wait(self) -> bool:
        """A suspect's last try must not be on the last survivor."""
        last_try = self._in_a_row == MAX_LOSSES_IN_A_ROW - 1
        return last_try and len(self._targets() - self.lost) <= self._to_spare

    def note_progress(self) -> None:
        self._in_a_row = 0

    def spend(self, replica: str, queued: bool) -> None:
        """Count a lost target. Raises Unavailable if that was the last one allowed."""
        self._lost_at[replica] = time.monotonic()
        self._losses += 1
        self._in_a_row += not queued
        if self._in_a_row >= MAX_LOSSES_IN_A_ROW or self._losses >= MAX_LOSSES:
            raise Unavailable(f"{self._losses} targets were lost while running this request")
