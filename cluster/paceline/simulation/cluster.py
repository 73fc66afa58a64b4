"""Targets and drafters as SimPy processes, with the router's own plans and leases.

Requests are alike and always decoding, and gain the expected tokens of their drafts each round.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from typing import Any, NamedTuple

import simpy

from paceline.router.affinity import home_drafters
from paceline.router.costs import Costs
from paceline.router.policy import RequestStats, SpeculationOptions, node_values
from paceline.router.router import Load, plan_load
from paceline_workers.draft_costs import DraftBatch, DraftCosts, draft_timeout
from paceline_workers.requests import Plan

Process = Generator[simpy.Event, Any, None]
Seconds = Callable[[float, float], float]
"""For a pass of so many rows, of so many requests."""

_ROUNDS, _ROUNDS_A_PLAN = 400, 25
_BLOCK_CONTEXT = 0.1  # In rows: a block drafter only projects a token of context.


@dataclass(frozen=True)
class Scenario:
    target: Seconds
    drafter: Seconds
    acceptance: float
    max_drafts: int
    block: int | None
    """The rows of a block drafter's pass. None for a stepwise drafter."""
    feature_bytes: int
    """On the link, for each token."""
    prompt_tokens: int = 0
    output_tokens: int = 1024
    max_running: int = 256
    link_seconds: float = 0.1e-3
    link_bytes_per_second: float = 100e9 / 8

    def drafting(self, asks: Sequence["_Ask"]) -> float:
        """One batch of the drafter."""
        context = sum(each.context for each in asks) * (_BLOCK_CONTEXT if self.block else 1)
        seconds = 0.0
        for depth in range(max(each.depth for each in asks)):
            held = [each for each in asks if each.depth > depth]
            rows = sum(each.requests * (self.block or each.nodes / each.depth) for each in held)
            seconds += self.drafter(rows + context * (not depth), sum(n for n, *_ in held))
        return seconds


class Result(NamedTuple):
    tokens_per_second: float
    busy: float
    """The share of its time that a drafter spends drafting."""
    swing: float
    """Between plans, the mean change in the share of a target's requests that draft."""


class _Ask(NamedTuple):
    requests: int
    nodes: int
    """Of each."""
    depth: int
    context: float


class _Drafter:
    """Answers all the messages that are waiting in one batch."""

    def __init__(self, world: simpy.Environment, scenario: Scenario) -> None:
        self.busy = 0.0
        self._world, self._scenario, self._inbox = world, scenario, simpy.Store(world)
        world.process(self._run())

    def ask(self, ask: _Ask) -> simpy.Event:
        """Its value is a `DraftBatch`."""
        link, answer = self._scenario, self._world.event()
        sending = link.link_seconds + ask.context * link.feature_bytes / link.link_bytes_per_second
        self._world.timeout(sending).callbacks.append(lambda _: self._put(ask, answer))
        return answer

    def _put(self, ask: _Ask, answer: simpy.Event) -> None:
        self._inbox.put((ask, answer))

    def _run(self) -> Process:
        while True:
            messages = [(yield self._inbox.get()), *self._inbox.items]
            self._inbox.items.clear()
            seconds = self._scenario.drafting([ask for ask, _ in messages])
            yield self._world.timeout(seconds)
            self.busy += seconds
            passes = range(max(ask.depth for ask, _ in messages) if len(messages) > 1 else 0)
            shared = [sum(ask.requests for ask, _ in messages if ask.depth > n) for n in passes]
            for _, answer in messages:
                answer.succeed(DraftBatch(seconds, shared))


class _Target:
    """Follows `TargetEngine.step`. Without drafters it is colocated."""

    def __init__(
        self, world: simpy.Environment, scenario: Scenario, requests: int, homes: list[_Drafter]
    ) -> None:
        self.tokens, self.shares = 0.0, list[float]()
        self._world, self._scenario, self._requests = world, scenario, requests
        self._homes, self._costs = homes, DraftCosts()
        self._forward = self._unsent = self._outputs = 0.0
        self._coming: list[simpy.Event] = []
        self._receiving: simpy.Event | None = None
        self._last_batch = DraftBatch()

    def run(self, sharers: float, seed: int) -> Process:
        noise = random.Random(seed)
        self._outputs = noise.uniform(0, self._scenario.output_tokens)
        yield self._world.timeout(noise.random() * self._scenario.target(1, 1))
        while True:
            plans = plan_load(self._load(), sharers)
            drafting = [plan for plan in plans.by_request.values() if plan.mode != "off"]
            self.shares.append(len(drafting) / self._requests)
            halves = [len(drafting[part :: 1 + plans.overlap]) for part in range(1 + plans.overlap)]
            tree = self._tree(drafting[0] if drafting else Plan())
            for turn in islice(cycle(halves), noise.randint(_ROUNDS_A_PLAN, 2 * _ROUNDS_A_PLAN)):
                yield from self._step(turn, len(drafting) - turn, *tree)

    def _step(self, now: int, later: int, nodes: int, gain: float, depth: int) -> Process:
        world, scenario, began = self._world, self._scenario, self._world.now
        if now and not self._homes:
            yield world.timeout(scenario.drafting([self._ask(now, nodes, depth, now)]))
            self._unsent = 0
        elif now and not (yield from self._fetch(now, later, nodes, depth)):
            nodes, gain = 0, 0
        self._costs.observe([depth] * now, world.now - began, self._last_batch)
        plain = self._requests - now - later
        prompts, self._outputs = divmod(self._outputs, scenario.output_tokens)
        prompt_rows = prompts * scenario.prompt_tokens
        self._forward = scenario.target(plain + now * (1 + nodes) + prompt_rows, plain + now)
        yield world.timeout(self._forward)
        made = plain + now * (1 + gain)
        self.tokens, self._outputs = self.tokens + made, self._outputs + made
        self._unsent += now * (1 + gain) + prompt_rows * (now + later) / self._requests

    def _fetch(self, now: int, later: int, *tree: int) -> Generator[simpy.Event, Any, bool]:
        """Whether the drafts came in time. A drafter that is late is sent nothing more."""
        if self._receiving and not self._receiving.triggered:
            return False
        world, answers = self._world, self._coming or self._send(now, *tree)
        self._receiving = receiving = world.process(self._receive(answers))
        yield receiving | world.timeout(draft_timeout(self._forward))
        self._coming = self._send(later, *tree) if receiving.triggered else []
        return receiving.triggered

    def _receive(self, answers: list[simpy.Event]) -> Process:
        batches = yield self._world.all_of(answers)
        self._last_batch = max(batches.values())

    def _send(self, requests: int, nodes: int, depth: int) -> list[simpy.Event]:
        leases = Counter(islice(cycle(self._homes), requests))
        answers = [
            drafter.ask(self._ask(own, nodes, depth, requests)) for drafter, own in leases.items()
        ]
        self._unsent *= not answers
        return answers

    def _ask(self, requests: int, nodes: int, depth: int, of: int) -> _Ask:
        return _Ask(requests, nodes, depth, self._unsent * requests / of)

    def _tree(self, plan: Plan) -> tuple[int, float, int]:
        """The nodes of an average draft, their expected tokens, and the passes that it takes."""
        acceptance = self._scenario.acceptance
        values = node_values(acceptance, plan.mode == "tree", plan.budget)
        values = [value for value, price in zip(values, plan.prices, strict=True) if value >= price]
        if self._scenario.block:
            return len(values), sum(values), 1
        values = values[: plan.expected]
        depth = math.log(min(values, default=1), acceptance) + 1e-6
        return len(values), sum(values), max(1, min(int(depth), len(values)))

    def _load(self) -> Load:
        scenario, (draft_pass, draft) = self._scenario, self._costs.line()
        steps = {2**power: scenario.target(2**power, self._requests) for power in range(12)}
        costs = Costs(steps, draft, 0, bool(self._homes), not scenario.block, draft_pass)
        stats = RequestStats(SpeculationOptions(budget=scenario.max_drafts), scenario.acceptance)
        requests = dict.fromkeys(map(str, range(self._requests)), stats)
        return Load(costs, requests, scenario.max_running, scenario.acceptance)


def simulate(scenario: Scenario, requests: int, targets: int, drafters: int) -> Result:
    """Colocated, if there are no drafters. The first half of the time is not counted."""
    world = simpy.Environment()
    pool = [_Drafter(world, scenario) for _ in range(drafters)]
    loads = [min(len(range(at, requests, targets)), scenario.max_running) for at in range(targets)]
    running = []
    for at, load in enumerate(filter(None, loads)):
        running.append(_Target(world, scenario, load, home_drafters(at, targets, pool)))
        world.process(running[-1].run(max(1, sum(loads) / load / (drafters or math.inf)), at))
    half = _ROUNDS * scenario.target(max(loads) * 4, max(loads))
    world.run(half)
    for target in running:
        target.tokens, target.shares = 0, target.shares[-1:]
    for drafter in pool:
        drafter.busy = 0
    world.run(2 * half)
    changes = [abs(a - b) for each in running for a, b in pairwise(each.shares)]
    return Result(
        sum(target.tokens for target in running) / half,
        sum(drafter.busy for drafter in pool) / half / max(drafters, 1),
        sum(changes) / max(len(changes), 1),
    )
