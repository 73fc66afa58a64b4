"""Cutting a stream of text at a stop string."""

from collections.abc import Sequence


class StopScanner:
    """Holds back only text that may yet turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self.held = ""
        self.found: str | None = None

    def feed(self, text: str) -> str:
        """The text that is now safe to send."""
        text = self.held + text
        if found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.held, (at, self.found) = "", min(found)
            return text[:at]
        safe = next(
            (
                at
                for at in range(len(text))
                if any(stop.startswith(text[at:]) for stop in self._stops)
            ),
            len(text),
        )
        self.held = text[safe:]
        return text[:safe]
