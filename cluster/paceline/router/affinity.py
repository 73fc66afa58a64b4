"""Which replicas a request should go to, as pure functions of what they report."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeVar

Drafter = TypeVar("Drafter")

_HOME_SLICES = (3, 7, 1, 5, 0, 4, 2, 6)  # In an order of which every prefix is spread out.


class Candidate(NamedTuple):
    requests: int
    max_running: int
    routing_hashes: Collection[bytes]


def choose_target(
    candidates: Mapping[str, Candidate], routing_hashes: Sequence[bytes]
) -> str | None:
    """The one that holds most of the prompt, of those that are not much busier than the rest."""
    if not candidates:
        return None
    lightest = min(each.requests for each in candidates.values())

    def merit(name: str) -> tuple[bool, int, int]:
        requests, max_running, held = candidates[name]
        overloaded = requests > lightest and (
            requests >= max_running or requests > 1.5 * lightest + 2
        )
        depths = (depth for depth, key in enumerate(routing_hashes, start=1) if key in held)
        return not overloaded, max(depths, default=0), -requests

    return max(candidates, key=merit)


def home_drafters(target: int, targets: int, drafters: Sequence[Drafter]) -> list[Drafter]:
    """The drafters that a target's requests take in turn: those under its slice of the pool.

    A target waits for the slowest of its drafters, so it should have few.
    """
    places = (target + (part + 0.5) / len(_HOME_SLICES) for part in _HOME_SLICES if drafters)
    return [drafters[int(place / targets * len(drafters))] for place in places]
