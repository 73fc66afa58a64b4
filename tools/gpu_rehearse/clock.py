"""The host's time and a simulated card's, on one line."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Clock:
    """Counts this thread's CPU time while it runs, and how much of that left the card idle."""

    def __init__(self) -> None:
        self.host = self.serial = 0.0
        self.waits = 0
        self.free_at = 0.0
        """When the card will have done all that it was given."""
        self.held = False
        self._now = self._background_free_at = 0.0
        self._since = time.thread_time()

    def start(self, after: float = 0.0) -> None:
        self._since = time.thread_time() + after

    def stop(self) -> None:
        since, self._since = self._since, time.thread_time()
        self.spend(max(0.0, self._since - since))

    def spend(self, seconds: float) -> None:
        if not self.held:
            self.host += seconds
            self.idle_until(self._now + seconds)

    def idle_until(self, moment: float) -> None:
        """The host gives the card nothing new until then."""
        self.serial += max(0.0, moment - max(self._now, self.free_at))
        self._now = max(self._now, moment)

    def enqueue(self, seconds: float) -> None:
        self.free_at = max(self.free_at, self._now) + seconds

    def wait(self, until: float | None = None) -> None:
        """For the card to get that far, or by default to finish."""
        if not self.held:
            self._now = max(self._now, self.free_at if until is None else until)
            self.waits += 1

    def reached(self, moment: float) -> bool:
        return self._now >= moment

    def in_background(self, work: Callable[[], object]) -> float:
        """Does the work now, as if in one other thread. Returns when that would have finished."""
        self.stop()
        before = self._now, self.host, self.serial, self.waits
        self._now = max(self._now, self._background_free_at)
        self.start()
        work()
        self.stop()
        self._background_free_at = self._now
        self._now, self.host, self.serial, self.waits = before
        self.start()
        return self._background_free_at

    @contextmanager
    def launch(self, seconds: float) -> Iterator[None]:
        """What happens inside stands for the card's work, and costs the host only `seconds`."""
        self.stop()
        self.spend(seconds)
        held, self.held = self.held, True
        try:
            yield
        finally:
            self.held = held
            self.start()
