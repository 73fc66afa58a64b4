"""A target's side of planning: it tells the router its load, and follows the plans it gets."""

import asyncio
import contextlib
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from paceline.router.acceptance import Acceptance
from paceline.router.costs import Costs
from paceline.router.policy import RequestStats, SpeculationOptions
from paceline.router.router import HEARTBEAT_SECONDS, Load, Plans
from paceline_workers.requests import Commit, Plan, Request
from paceline_workers.target.costs import StepCosts, lower_hull
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.thread import EngineThread

logger = logging.getLogger(__name__)

# A report waits this long, so that it also covers the arrival that often follows a departure.
_REPORT_DELAY_SECONDS = 0.1
_ROUTER_MISSES_TO_WARN = 5
_MAX_ROUTING_HASHES = 1024
_PREDICTED_ACCEPTANCE = 0.9
_USUAL_FADE = 0.995

AskRouter = Callable[[Load], Awaitable[Plans]]


@dataclass
class _Tracked:
    speculation: SpeculationOptions
    length: int
    predicted: bool
    usual: Acceptance
    """Of all the recent requests with its adapter, or with none."""
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(fade=0.97))

    def stats(self) -> RequestStats:
        prior = _PREDICTED_ACCEPTANCE if self.predicted else self.usual.estimate()
        return RequestStats(self.speculation, self.acceptance.estimate(prior), self.length)


class PlanFollower:
    """Reports when requests come or go, and at each heartbeat."""

    def __init__(
        self, engine: TargetEngine, thread: EngineThread, drafter_is_remote: Callable[[], bool]
    ) -> None:
        self._engine, self._thread, self._drafter_is_remote = engine, thread, drafter_is_remote
        self._requests: dict[str, _Tracked] = {}
        self._acceptance = Acceptance(_USUAL_FADE)
        self._by_adapter = defaultdict[str, Acceptance](lambda: Acceptance(_USUAL_FADE))
        self._newcomer = Plan()
        self._changed = asyncio.Event()

    @property
    def acceptance_by_adapter(self) -> dict[str, float]:
        return {name: each.estimate() for name, each in self._by_adapter.items() if name}

    def add(self, request: Request, speculation: SpeculationOptions) -> Plan:
        """Returns the plan that the request starts with."""
        length = len(request.prompt) + len(request.output)
        usual = self._by_adapter[request.adapter]
        self._requests[request.id] = _Tracked(speculation, length, bool(request.prediction), usual)
        self.report_soon()
        return speculation.constrain(self._newcomer)

    def length(self, request_id: str) -> int:
        """Of its prompt and of the output observed so far."""
        return self._requests[request_id].length

    def observe(self, commit: Commit) -> None:
        tracked = self._requests[commit.request_id]
        tracked.length += len(commit.tokens)
        if commit.round:
            for each in tracked.acceptance, tracked.usual, self._acceptance:
                each.observe(commit.round)

    def remove(self, request_id: str) -> None:
        del self._requests[request_id]
        self.report_soon()

    def report_soon(self) -> None:
        self._changed.set()

    async def follow(self, ask_router: AskRouter, measured: StepCosts) -> None:
        """Runs until it is cancelled."""
        misses = 0
        while True:
            self._changed.clear()
            load, pause = self._load(measured), 0.0
            try:
                self._adopt(plans := await ask_router(load))
                misses, pause = 0, plans.pause
            except Exception as error:
                misses += 1
                if misses == _ROUTER_MISSES_TO_WARN:
                    logger.warning("No answer from the router; plans stay as they are: %r", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await asyncio.sleep(pause)
                    await self._changed.wait()
            await asyncio.sleep(_REPORT_DELAY_SECONDS)

    def _load(self, measured: StepCosts) -> Load:
        engine, overall = self._engine, self._acceptance.estimate()
        steps, remote = lower_hull(measured.steps), self._drafter_is_remote()
        draft_pass, draft = engine.draft_costs.line()
        return Load(
            Costs(steps, draft, measured.per_key, remote, engine.drafting.stepwise, draft_pass),
            {request_id: each.stats() for request_id, each in self._requests.items()},
            engine.scheduler.max_running,
            overall,
            list(engine.scheduler.pool.routing_hashes)[-_MAX_ROUTING_HASHES:],
        )

    def _adopt(self, plans: Plans) -> None:
        self._newcomer, self._engine.drafting.overlap = plans.newcomer, plans.overlap
        if plans.by_request:
            self._thread.call(lambda engine: engine.replan(plans.by_request))
