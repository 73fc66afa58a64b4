"""Which target a request should go to, as a pure function of what the targets report."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


class Candidate(NamedTuple):
    requests: int
    seats: int
    landmarks: Collection[bytes]


def choose_target(candidates: Mapping[str, Candidate], landmarks: Sequence[bytes]) -> str | None:
    """The one that holds most of the prompt, of those that are not much busier than the rest."""
    if not candidates:
        return None
    lightest = min(each.requests for each in candidates.values())

    def merit(name: str) -> tuple[bool, int, int]:
        requests, seats, held = candidates[name]
        overloaded = requests > lightest and (requests >= seats or requests > 1.5 * lightest + 2)
        depths = (depth for depth, key in enumerate(landmarks, start=1) if key in held)
        return not overloaded, max(depths, default=0), -requests

    return max(candidates, key=merit)
