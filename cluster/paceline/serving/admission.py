"""How many requests a replica holds, running or queued, before it turns more away."""

from collections import Counter

from paceline.errors import Overloaded
from paceline_workers.requests import Request


class Admission:
    """Past the limit, a group is still let in up to an even share, so none shuts another out."""

    def __init__(self, limit: int) -> None:
        self._limit, self._held = limit, Counter[str]()
        self._groups: dict[str, str] = {}

    def enter(self, request: Request) -> None:
        group = request.group or request.id
        share = self._limit // (len(self._held) + (group not in self._held))
        full = len(self._groups) >= self._limit and self._held[group] >= share
        if full and not request.resumed:
            raise Overloaded(f"the server already holds its limit of {self._limit} requests")
        self._held[group] += 1
        self._groups[request.id] = group

    def leave(self, request_id: str) -> None:
        group = self._groups.pop(request_id)
        self._held[group] -= 1
        if not self._held[group]:
            del self._held[group]
