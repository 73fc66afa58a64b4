"""A simulated cluster of 64 targets under the real policy: `python -m tools.simulate`.

Costs come from a roofline for Qwen3-8B and its block drafter on H100s, not from measurements.
Every request is always decoding, and gains the expected tokens of its drafts in each round.
"""

import random
import timeit
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from functools import partial

import simpy

from paceline.router.policy import Costs, RequestStats, SpeculationOptions, node_values
from paceline.router.router import Load, plan_load
from paceline_workers.requests import Plan

TARGETS, CONTEXT, BLOCK = 64, 1024, 16
ACCEPTANCE = 0.897  # A chain of 15 then gives 8.0 tokens a round, SGLang's published figure.
BYTES_PER_SECOND, FLOPS = 0.8 * 3.35e12, 0.6 * 990e12
PASS_SECONDS = 0.5e-3
LINK_SECONDS, LINK_BYTES_PER_SECOND = 0.1e-3, 100e9 / 8
FEATURE_BYTES = 5 * 4096 * 2
SECONDS, REPLAN_SECONDS = 3.0, 0.25

Process = Generator[simpy.Event, object, None]


@dataclass(frozen=True)
class Model:
    weights: float
    layers: int

    def seconds(self, rows: int, requests: int) -> float:
        matrices = 2 * self.weights * max(1 / BYTES_PER_SECOND, rows / FLOPS)
        cache = requests * CONTEXT * self.layers * 4096 / BYTES_PER_SECOND
        return PASS_SECONDS + matrices + cache


TARGET, DRAFTER = Model(7.57e9, 36), Model(1.67e9, 5)


def drafting_seconds(requests: int) -> float:
    return DRAFTER.seconds(BLOCK * requests, requests) if requests else 0.0


class Drafter:
    """Answers all the messages that are waiting in one pass."""

    def __init__(self, world: simpy.Environment) -> None:
        self.busy = self.received = 0.0
        self._world, self._inbox = world, simpy.Store(world)
        world.process(self._run())

    def ask(self, requests: int, tokens: float) -> Process:
        self.received += tokens * FEATURE_BYTES
        yield self._world.timeout(LINK_SECONDS + tokens * FEATURE_BYTES / LINK_BYTES_PER_SECOND)
        self._inbox.put((requests, answered := self._world.event()))
        yield answered

    def _run(self) -> Generator[simpy.Event, tuple[int, simpy.Event], None]:
        while True:
            messages = [(yield self._inbox.get()), *self._inbox.items]
            self._inbox.items.clear()
            seconds = drafting_seconds(sum(requests for requests, _ in messages))
            yield self._world.timeout(seconds)
            self.busy += seconds
            for _, answered in messages:
                answered.succeed()


class Target:
    """Without a drafter it is colocated, and drafts on its own card."""

    def __init__(self, world: simpy.Environment, requests: int, drafter: Drafter | None) -> None:
        self.tokens = 0.0
        self._world, self._requests, self._drafter = world, requests, drafter
        self._card, self._draft_seconds = simpy.Resource(world), 0.0

    def run(self, start: float) -> Process:
        yield self._world.timeout(start)
        while self._requests:
            plans = plan_load(load(self._requests, self._draft_seconds, bool(self._drafter)))
            each, parts = list(plans.by_request.values()), 1 + plans.overlap
            yield self._world.all_of(
                [self._world.process(self._rounds(each[part::parts])) for part in range(parts)]
            )

    def _rounds(self, plans: Sequence[Plan]) -> Process:
        world, until = self._world, self._world.now + REPLAN_SECONDS
        values = [value for plan in plans for value in _drafts(plan)]
        drafting, gained = sum(plan.mode != "off" for plan in plans), len(plans) + sum(values)
        while world.now < until:
            began = world.now
            if self._drafter and drafting:
                yield from self._drafter.ask(drafting, gained)
            else:
                yield world.timeout(drafting_seconds(drafting))
            if drafting:
                self._draft_seconds += 0.02 * ((world.now - began) / drafting - self._draft_seconds)
            else:
                self._draft_seconds *= 0.997
            with self._card.request() as turn:
                yield turn
                yield world.timeout(TARGET.seconds(len(plans) + len(values), len(plans)))
            self.tokens += gained


def _drafts(plan: Plan) -> list[float]:
    values = node_values(ACCEPTANCE, plan.mode == "tree", plan.budget)
    return [value for value, price in zip(values, plan.prices, strict=True) if value >= price]


def load(requests: int, draft_seconds: float, split: bool) -> Load:
    steps = {2**power: TARGET.seconds(2**power, requests) for power in range(11)}
    request_stats = dict.fromkeys(
        map(str, range(requests)), RequestStats(SpeculationOptions(budget=BLOCK - 1), ACCEPTANCE)
    )
    return Load(Costs(steps, draft_seconds, parallel=split), request_stats, 256, ACCEPTANCE)


def simulate(requests: int, targets: int, drafters: int) -> tuple[float, float, float]:
    """Tokens a second; and for each drafter, its utilisation and the Gbit/s that it receives."""
    world, starts = simpy.Environment(), random.Random(0)
    pool = [Drafter(world) for _ in range(drafters)]
    cards = [
        Target(world, len(range(at, requests, targets)), pool[at % drafters] if pool else None)
        for at in range(targets)
    ]
    for card in cards:
        world.process(card.run(starts.uniform(0, 0.01)))
    world.run(SECONDS)
    return (
        sum(card.tokens for card in cards) / SECONDS,
        sum(each.busy for each in pool) / SECONDS / max(drafters, 1),
        sum(each.received for each in pool) * 8e-9 / SECONDS / max(drafters, 1),
    )


def main() -> None:
    print("requests a target, drafters, split over colocated on as many cards and on 64,")
    print("how busy a drafter is, and the Gbit/s that it receives")
    for each in (1, 4, 16, 64):
        alone = simulate(each * TARGETS, TARGETS, 0)[0]
        for drafters in (4, 8, 16, 32, 64):
            split, busy, gbits = simulate(each * TARGETS, TARGETS, drafters)
            colocated = simulate(each * TARGETS, TARGETS + drafters, 0)[0]
            ratios = f"{split / colocated:5.2f} {split / alone:5.2f}"
            print(f"{each:3} {drafters:3} {ratios} {busy:5.0%} {gbits:6.1f}")
    print("requests a target, milliseconds to plan for them on this machine")
    for each in (1, 4, 16, 64):
        planning = partial(plan_load, load(each, drafting_seconds(each) / each, split=True))
        print(f"{each:3} {100 * min(timeit.repeat(planning, number=10)):6.2f}")


if __name__ == "__main__":
    main()
