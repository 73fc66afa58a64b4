"""How many targets one request may lose, and which, since it may be what kills them."""

import time
from collections.abc import Callable

from paceline.errors import Unavailable

MAX_LOSSES = 8
MAX_LOSSES_IN_A_ROW = 3
"""While running, and with no tokens between them."""
RECOVERED_SECONDS = 15.0
"""A lost target that still reports after this long had only stalled."""
_on_last_try: set["RetryBudget"] = set()
"""One at a time, so that a request is not given up for what another in its batch did."""


class RetryBudget:
    """A request is a suspect if an engine failed on it, or was lost before it gave it a token."""

    def __init__(self, targets: Callable[[], set[str]]) -> None:
        self._targets = targets
        self._can_spare = len(targets()) > 1
        self._lost_at: dict[str, float] = {}
        self._losses = self._in_a_row = 0
        self._progressed = self._suspect = False

    @property
    def avoid(self) -> set[str]:
        """Every suspect spares the same survivor, so that they cannot take one each."""
        recent = time.monotonic() - RECOVERED_SECONDS
        lost = {name for name, at in self._lost_at.items() if at > recent}
        return lost.union(sorted(self._targets() - lost)[:1]) if self._suspect else lost

    @property
    def must_wait(self) -> bool:
        if self._last_try and _on_last_try:
            return True
        return self._suspect and not self._targets() - self.avoid

    @property
    def _last_try(self) -> bool:
        return self._in_a_row == MAX_LOSSES_IN_A_ROW - 1

    def begin_try(self) -> None:
        if self._last_try:
            _on_last_try.add(self)

    def end_try(self) -> None:
        _on_last_try.discard(self)

    def note_progress(self) -> None:
        _on_last_try.discard(self)
        self._in_a_row, self._progressed, self._suspect = 0, True, False

    def spend(self, replica: str, queued: bool, engine_failed: bool) -> None:
        """Count a lost target. Raises Unavailable if that was the last one allowed."""
        self._lost_at[replica] = time.monotonic()
        self._losses += 1
        self._in_a_row += not queued
        self._suspect |= self._can_spare and not queued and (engine_failed or not self._progressed)
        self._progressed = False
        if self._in_a_row >= MAX_LOSSES_IN_A_ROW or self._losses >= MAX_LOSSES:
            raise Unavailable(f"{self._losses} targets were lost while running this request")
