"""What drafting counts for the operator, beyond what commits show."""

from dataclasses import dataclass


@dataclass
class Tally:
    late_drafts: int = 0
    trips: int = 0
    """Messages to a drafter whose answer was waited for, so that its time is known."""
    trip_seconds: float = 0.0
