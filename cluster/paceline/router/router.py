"""The router: replicas report to it, and targets get their requests' plans in return.

It keeps nothing but the latest reports, so a new router is up to date within a heartbeat.
"""

import math
import time
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Literal, NamedTuple

from prometheus_client.metrics_core import Metric

from paceline.router.affinity import Candidate, choose_target, home_drafters
from paceline.router.costs import Costs
from paceline.router.ledger import Ledger, Standing, Usage
from paceline.router.policy import RequestStats, SpeculationOptions, allocate, choose_plans
from paceline_workers.requests import Plan

Role = Literal["target", "drafter", "ingress", "router"]

HEARTBEAT_SECONDS = 1.0
_REPORTS_A_SECOND = 500
_CENSUS_SECONDS = 0.25
_MANY_REQUESTS = 32  # One more changes little, so a newcomer takes the plan of the most alike.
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
    drafters: Sequence[str] = ()
    """The replicas that its next requests should take in turn."""
    pause: float = 0.0
    """Seconds before it may report again, so that many targets cannot swamp the router."""


def plan_load(load: Load, sharers: float = 1.0) -> Plans:
    """`sharers` is how many targets with this load a drafter serves."""
    costs = replace(load.costs, sharers=sharers)
    running = dict(islice(load.request_stats.items(), load.max_num_seqs))
    request_stats = list(running.values())
    if not running:
        return Plans({}, _newcomer(costs, [], load.acceptance))
    allocation = allocate(costs, request_stats)
    plans = choose_plans(costs, request_stats, allocation)
    alike = [
        (abs(each.acceptance - load.acceptance), index)
        for index, each in enumerate(request_stats)
        if each.speculation.mode is None and each.speculation.budget is None
    ]
    if len(alike) > _MANY_REQUESTS:
        newcomer = plans[min(alike)[1]]
    else:
        newcomer = _newcomer(costs, request_stats[: load.max_num_seqs - 1], load.acceptance)
    return Plans(dict(zip(running, plans, strict=True)), newcomer, allocation.overlap)


def _newcomer(costs: Costs, others: Sequence[RequestStats], acceptance: float) -> Plan:
    arrival = RequestStats(SpeculationOptions(), acceptance)
    foreseen = allocate(costs, [*others, arrival])
    return choose_plans(costs, [arrival], foreseen._replace(counts=foreseen.counts[-1:]))[0]


class _Census(NamedTuple):
    taken_at: float
    targets: Mapping[str, int]
    """Each one's place among them."""
    requests: int
    drafters: Mapping[str, Sequence[str]]
    """By the features that they read."""


class Router:
    def __init__(self) -> None:
        self._reports: dict[str, tuple[float, Replica]] = {}
        self._targets: dict[str, Candidate] = {}
        self._ledger = Ledger()
        self._census = _Census(-math.inf, {}, 0, {})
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
        _, targets, requests, pools = self._recent_census()
        drafters = pools.get(replica.fit.features, ())
        sharers, own = 1.0, min(max(replica.requests, 1), load.max_num_seqs)
        if load.costs.parallel and drafters:
            sharers = max(1.0, requests / own / len(drafters))
        return replace(
            plan_load(load, sharers),
            drafters=home_drafters(targets.get(replica.id, 0), len(targets) or 1, drafters),
            pause=min(len(targets) / _REPORTS_A_SECOND, HEARTBEAT_SECONDS),
        )

    async def route(self, routing_hashes: Sequence[bytes], avoid: Collection[str]) -> str | None:
        """The target for a request, which is counted there until that target next reports."""
        live = {each.id for each in self._ready()} - set(avoid)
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

    def _ready(self) -> list[Replica]:
        oldest = time.monotonic() - _SUSPECT_AFTER_SECONDS
        return [each for at, each in self._reports.values() if at > oldest and each.ready]

    def _recent_census(self) -> _Census:
        if (now := time.monotonic()) > self._census.taken_at + _CENSUS_SECONDS:
            places, requests, pools = dict[str, int](), 0, dict[str, list[str]]()
            for each in sorted(self._ready(), key=lambda each: each.id):
                if target := self._targets.get(each.id):
                    places[each.id] = len(places)
                    requests += min(target.requests, target.max_running)
                elif each.role == "drafter" and each.serving:
                    pools.setdefault(each.fit.features, []).append(each.id)
            self._census = _Census(now, places, requests, pools)
        return self._census
