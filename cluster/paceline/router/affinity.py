"""Which target a request should go to, as a pure function of what the targets report."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple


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
