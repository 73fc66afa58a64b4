"""The router: replicas report to it, and targets get their requests' plans in return.

It keeps nothing but the latest reports, so a new router is up to date within a heartbeat.
"""

import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

from prometheus_client.metrics_core import Metric

from paceline.router.affinity import Candidate, choose_target
from paceline.router.ledger import Ledger, Standing, Usage
from paceline.router.policy import (
    Costs,
    RequestStats,
    SpeculationOptions,
    choose_plans,
    overlap_pays,
)
from paceline_workers.requests import Plan

Role = Literal["target", "drafter", "ingress", "router"]

HEARTBEAT_SECONDS = 1.0
_SUSPECT_AFTER_SECONDS, _GONE_AFTER_SECONDS = 3.0, 5.0


class Fit(NamedTuple):
    """What replicas of different pools may disagree on while a change rolls through them."""

    weights: str = ""
    vocabulary: str = ""
    """A target takes requests only from an ingress with the same."""
    features: str = ""
    """A drafter serves only targets with the same. Empty if there are no drafter replicas."""


@dataclass(frozen=True)
class Replica:
    role: Role
    id: str
    node: str
    pid: int
    requests: int
    ready: bool = True
    """A target is not, before it has reached any drafter that it is to have, or if not serving."""
    details: Mapping[str, object] = field(default_factory=dict)
    """More for `/v1/cluster` to show."""
    metrics: Sequence[Metric] = ()
    """Empty if the last ones sent are recent enough."""
    serving: bool = True
    """False while it waits for its turn in a rollout, and once it has failed."""
    fit: Fit = field(default_factory=Fit)


@dataclass(frozen=True)
class Load:
    costs: Costs
    request_stats: Mapping[str, RequestStats]
    """By request id, oldest first."""
    max_num_seqs: int
    acceptance: float
    """Over all of the replica's recent requests."""
    routing_hashes: Sequence[bytes] = ()
    """Of the prefixes that it has cached."""


@dataclass(frozen=True)
class Plans:
    by_request: Mapping[str, Plan]
    newcomer: Plan
    """What the next request starts with, so that it never waits for the router."""
    overlap: bool = False


def plan_load(load: Load) -> Plans:
    running = dict(list(load.request_stats.items())[: load.max_num_seqs])
    request_stats = list(running.values())
    plans = choose_plans(load.costs, request_stats) if request_stats else []
    overlap = (
        load.costs.parallel and len(request_stats) > 1 and overlap_pays(load.costs, request_stats)
    )
    joined = [
        *request_stats[: load.max_num_seqs - 1],
        RequestStats(SpeculationOptions(), load.acceptance),
    ]
    return Plans(
        dict(zip(running, plans, strict=True)), choose_plans(load.costs, joined)[-1], overlap
    )


class Router:
    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, Replica]] = {}
        self._targets: dict[str, Candidate] = {}
        self._ledger = Ledger()
        self._informed_at = time.monotonic() + _GONE_AFTER_SECONDS

    async def report(self, replica: Replica) -> None:
        if not replica.metrics and replica.id in self._reports:
            replica = replace(replica, metrics=self._reports[replica.id][1].metrics)
        self._reports[replica.id] = (time.monotonic(), replica)

    async def plan(self, replica: Replica, load: Load) -> Plans:
        await self.report(replica)
        self._targets[replica.id] = Candidate(
            replica.requests, load.max_num_seqs, set(load.routing_hashes)
        )
        return plan_load(load)

    async def route(self, routing_hashes: Sequence[bytes], avoid: Collection[str]) -> str | None:
        """The target for a request, which is counted there until that target next reports."""
        oldest = time.monotonic() - _SUSPECT_AFTER_SECONDS
        ready = {name for name, (at, each) in self._reports.items() if at > oldest and each.ready}
        live = ready - set(avoid)
        chosen = choose_target(
            {k: v for k, v in self._targets.items() if k in live}, routing_hashes
        )
        if chosen:
            self._targets[chosen] = self._targets[chosen]._replace(
                requests=self._targets[chosen].requests + 1
            )
        return chosen

    async def exchange(self, ingress: str, usages: Mapping[str, Usage]) -> dict[str, Standing]:
        return self._ledger.exchange(ingress, usages)

    async def replicas(self, metrics: bool = False) -> list[Replica] | None:
        """None while this router is too young to have heard from them all."""
        if time.monotonic() < self._informed_at:
            return None
        oldest = time.monotonic() - _GONE_AFTER_SECONDS
        self._reports = {key: seen for key, seen in self._reports.items() if seen[0] > oldest}
        self._targets = {key: each for key, each in self._targets.items() if key in self._reports}
        return [
            each if metrics else replace(each, metrics=()) for _, each in self._reports.values()
        ]
