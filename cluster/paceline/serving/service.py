"""A target engine as an asynchronous service: it admits requests and streams their commits."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable
from dataclasses import replace

from prometheus_client.metrics_core import Metric

from paceline.config import Settings
from paceline.errors import Unavailable, UnknownModel
from paceline.router.policy import SpeculationOptions
from paceline.serving.admission import Admission
from paceline.serving.diagnosis import DrafterTrial
from paceline.serving.grammars import GrammarCompiler
from paceline.serving.metrics import TargetMetrics
from paceline.serving.plans import AskRouter, PlanFollower
from paceline_workers.errors import PacelineError
from paceline_workers.link.messages import Link
from paceline_workers.requests import Commit, Request
from paceline_workers.target.costs import StepCosts, measure_step_costs
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.sequence import Sequence
from paceline_workers.target.thread import EngineThread

logger = logging.getLogger(__name__)

HUNG_STEP_SECONDS = 60.0


class TargetService:
    """Lives on one event loop."""

    def __init__(
        self,
        engine: TargetEngine,
        settings: Settings,
        ask_router: AskRouter | None,
        on_finish: Callable[[Sequence], None] | None = None,
    ) -> None:
        """Without `ask_router` no costs are measured, and only named modes draft."""
        self.link: Link | None = None
        """The drafter that new requests start with."""
        self.failure: Exception | None = None
        self.grammars = GrammarCompiler(engine.model.config)
        self._metrics = TargetMetrics()
        self._engine = engine
        self._admission = Admission(settings.max_num_seqs + settings.max_queued_requests)
        self._budget = config.num_speculative_tokens if (config := settings.speculative) else None
        self._streams: dict[str, asyncio.Queue[list[Commit] | Exception]] = {}
        self._trial = DrafterTrial() if engine.model.taps else None
        costs = _measure(engine) if ask_router else None
        on_loop = asyncio.get_running_loop().call_soon_threadsafe
        self._thread = EngineThread(
            engine,
            on_commits=lambda commits: on_loop(self._deliver, commits),
            on_failure=lambda error: on_loop(self._fail, error),
            on_finish=on_finish,
        )
        self._plans = PlanFollower(
            engine, self._thread, drafter_is_remote=lambda: not (self.link and self.link.local)
        )
        self._planning = None
        if ask_router and costs:
            self._planning = asyncio.create_task(self._plans.follow(ask_router, costs))
        if engine.followers:
            engine.followers.watch(lambda error: on_loop(self._fail, error))

    @property
    def requests(self) -> int:
        return len(self._streams)

    @property
    def has_queue(self) -> bool:
        return self.requests > self._engine.scheduler.max_running

    @property
    def pressure(self) -> float:
        """1 at `max_num_seqs` requests, or with a full cache. A queue takes it higher."""
        return max(self.requests / self._engine.scheduler.max_running, self._cache_usage)

    @property
    def details(self) -> dict[str, object]:
        plans = (each.plan for each in list(self._engine.scheduler.running))
        return {
            "rounds_by_mode": dict(self._metrics.rounds),
            "plans": Counter(f"{p.mode}:{p.budget}" if p.budget else "off" for p in plans),
            "generated_tokens": self._metrics.generated,
            "cache_usage": self._cache_usage,
            "acceptance_by_adapter": self._plans.acceptance_by_adapter,
        }

    @property
    def _cache_usage(self) -> float:
        return self._engine.scheduler.pool.used / self._engine.scheduler.pool.total

    def collect(self) -> list[Metric]:
        scheduler, tally = self._engine.scheduler, self._engine.drafting.tally
        running, waiting = len(scheduler.running), len(scheduler.waiting)
        return self._metrics.collect(
            running, waiting, self._cache_usage, scheduler.preemptions, tally
        )

    def is_queued(self, request_id: str) -> bool:
        return any(each.id == request_id for each in list(self._engine.scheduler.waiting))

    def check(self) -> None:
        """Raises if the engine has failed, or if one step has taken far too long."""
        since, costs = self._thread.stepping_since, self._engine.costs
        limit = max(HUNG_STEP_SECONDS, 50 * max(costs.steps.values()) if costs else 0)
        if since and time.monotonic() - since > limit and not self.failure:
            self._fail(RuntimeError(f"a step has taken over {limit:.0f} s"))
        if self.failure:
            raise self.failure

    async def generate(
        self, request: Request, speculation: SpeculationOptions
    ) -> AsyncGenerator[list[Commit], None]:
        """The request's commits as they are made. Closing the stream frees all its state."""
        if request.adapter not in self._engine.model.adapters.numbers:
            raise UnknownModel(f"this target has no adapter {request.adapter!r}")
        request, arrived = self._within_context(request), time.time()
        logits_processor = (
            await self.grammars.logits_processor(request) if request.grammar else None
        )
        if self.failure:
            raise Unavailable(f"the target has failed: {self.failure}")
        self._admission.enter(request)
        stream = self._streams[request.id] = asyncio.Queue[list[Commit] | Exception]()
        if speculation.budget is None:
            speculation = replace(speculation, budget=self._budget)
        plan, link = self._plans.add(request, speculation), self.link

        def add(engine: TargetEngine) -> None:
            engine.add(request, plan, link, logits_processor)
            if request.timed:
                self._thread.timelines.follow(request.id, arrived)

        self._thread.call(add)
        try:
            while True:
                commits = await stream.get()
                if isinstance(commits, Exception):
                    raise Unavailable(f"the target failed: {commits}")
                yield commits
                if commits[-1].finish_reason:
                    return
        finally:
            self._release(request.id)

    def _release(self, request_id: str) -> None:
        if self._streams.pop(request_id, None):
            self._admission.leave(request_id)
            self._thread.call(lambda engine: engine.remove(request_id))
            self._plans.remove(request_id)

    def _within_context(self, request: Request) -> Request:
        """The front end may have gone by another target, whose card had room for a longer one."""
        limit, given = self._engine.model.positions, len(request.prompt) + len(request.output)
        if given >= limit:
            raise PacelineError(f"{given} tokens leave no room in this target's context of {limit}")
        return replace(request, max_tokens=min(request.max_tokens, limit - len(request.prompt)))

    def attach(self, request_id: str, link: Link) -> None:
        self._thread.call(lambda engine: engine.attach(request_id, link))

    def replace_link(self, link: Link) -> None:
        """Move every request to another drafter, between two steps."""
        old, self.link = self.link, link
        for request_id in self._streams:
            self.attach(request_id, link)
        if old:
            self._thread.call(lambda _: old.close())

    def report_soon(self) -> None:
        self._plans.report_soon()

    def close(self) -> None:
        if self._planning:
            self._planning.cancel()
        self._thread.close()
        self._engine.close()

    def _deliver(self, commits: list[Commit]) -> None:
        by_request: dict[str, list[Commit]] = {}
        for commit in commits:
            if commit.request_id in self._streams:
                by_request.setdefault(commit.request_id, []).append(commit)
                self._metrics.observe(commit, self._plans.length(commit.request_id))
                self._plans.observe(commit)
                if self._trial and commit.round:
                    self._trial.observe(commit.round)
        for request_id, its_commits in by_request.items():
            self._streams[request_id].put_nowait(its_commits)
            if its_commits[-1].finish_reason:  # Now, however slowly its client reads.
                self._release(request_id)

    def _fail(self, error: Exception) -> None:
        self.failure = error
        self.report_soon()
        for stream in self._streams.values():
            stream.put_nowait(error)


def _measure(engine: TargetEngine) -> StepCosts:
    engine.costs = costs = measure_step_costs(engine.verifier)
    curve = ", ".join(f"{rows}: {seconds * 1000:.1f}" for rows, seconds in costs.steps.items())
    logger.info("Milliseconds for a step, by rows: %s", curve)
    return costs
