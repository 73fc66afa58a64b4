"""The router: replicas report to it, and targets get their requests' plans in return.

It keeps nothing but the latest reports, so a new router is up to date within a heartbeat.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from paceline.router.policy import Costs, Demand, Wish, choose_plans
from paceline_workers.requests import Plan

HEARTBEAT_SECONDS = 1.0
_GONE_AFTER_SECONDS = 5.0


@dataclass(frozen=True)
class Replica:
    role: Literal["target", "drafter"]
    id: str
    node: str
    pid: int
    requests: int
    ready: bool = True
    """A target is not ready until it has reached a drafter, if it is to have one."""
    follower_pids: tuple[int, ...] = ()
    """Of a target's further ranks."""


@dataclass(frozen=True)
class Load:
    costs: Costs
    demands: Mapping[str, Demand]
    """By request id, oldest first."""
    max_num_seqs: int
    acceptance: float
    """Over all of the replica's recent requests."""


@dataclass(frozen=True)
class Plans:
    by_request: Mapping[str, Plan]
    newcomer: Plan
    """What the next request starts with, so that it never waits for the router."""


def plan_load(load: Load) -> Plans:
    running = dict(list(load.demands.items())[: load.max_num_seqs])
    demands = list(running.values())
    plans = choose_plans(load.costs, demands) if demands else []
    joined = [*demands[: load.max_num_seqs - 1], Demand(Wish(), load.acceptance)]
    return Plans(dict(zip(running, plans, strict=True)), choose_plans(load.costs, joined)[-1])


class Router:
    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, Replica]] = {}
        self._informed_at = time.monotonic() + _GONE_AFTER_SECONDS

    async def report(self, replica: Replica) -> None:
        self._reports[replica.id] = (time.monotonic(), replica)

    async def plan(self, replica: Replica, load: Load) -> Plans:
        await self.report(replica)
        return plan_load(load)

    async def replicas(self) -> list[Replica] | None:
        """None while this router is too young to have heard from them all."""
        if time.monotonic() < self._informed_at:
            return None
        oldest = time.monotonic() - _GONE_AFTER_SECONDS
        self._reports = {key: seen for key, seen in self._reports.items() if seen[0] > oldest}
        return [replica for _, replica in self._reports.values()]
