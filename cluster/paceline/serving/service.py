"""A target engine as an asynchronous service that follows a router's plans."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import dataclass, field, replace

from prometheus_client.metrics_core import Metric

from paceline.config import Settings
from paceline.errors import Overloaded, Unavailable
from paceline.router.acceptance import Acceptance
from paceline.router.policy import Costs, RequestStats, SpeculationOptions
from paceline.router.router import HEARTBEAT_SECONDS, Load, Plans
from paceline.serving.grammars import GrammarCompiler
from paceline.serving.metrics import TargetMetrics
from paceline_workers.errors import PacelineError
from paceline_workers.link.local import LocalLink
from paceline_workers.link.messages import Link
from paceline_workers.requests import Commit, Plan, Request, Round
from paceline_workers.target.costs import StepCosts, lower_hull, measure_step_costs
from paceline_workers.target.engine import TargetEngine
from paceline_workers.target.thread import EngineThread

logger = logging.getLogger(__name__)

# A report waits this long, so that it also covers the arrival that often follows a departure.
_REPORT_DELAY_SECONDS = 0.1
_ROUTER_MISSES_TO_WARN = 5
_MAX_ROUTING_HASHES = 1024
_PREDICTED_ACCEPTANCE = 0.9
HUNG_STEP_SECONDS = 60.0
_TRIAL_ROUNDS, _USELESS_ACCEPTANCE = 48, 0.06


@dataclass
class _Stream:
    speculation: SpeculationOptions
    length: int
    predicted: bool
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(fade=0.97))
    commits: asyncio.Queue[list[Commit] | Exception] = field(default_factory=asyncio.Queue)

    def stats(self, usual_acceptance: float) -> RequestStats:
        prior = _PREDICTED_ACCEPTANCE if self.predicted else usual_acceptance
        return RequestStats(self.speculation, self.acceptance.estimate(prior), self.length)


class TargetService:
    """Lives on one event loop. Reports its load when requests come or go, and at each heartbeat."""

    def __init__(
        self,
        engine: TargetEngine,
        settings: Settings,
        ask_router: Callable[[Load], Awaitable[Plans]] | None,
    ) -> None:
        """Without `ask_router` no costs are measured, and only named modes draft."""
        self.link: Link | None = None
        """The drafter that new requests start with."""
        self.failure: Exception | None = None
        self.grammars = GrammarCompiler(engine.model.config)
        self._metrics = TargetMetrics()
        self._engine, self._settings = engine, settings
        self._streams: dict[str, _Stream] = {}
        self._acceptance = Acceptance(fade=0.995)
        self._unproven = Acceptance(fade=1) if engine.model.taps else None
        self._newcomer = Plan()
        self._changed = asyncio.Event()
        self._planning = None
        if ask_router:
            engine.costs = costs = measure_step_costs(engine.verifier)
            steps = costs.steps
            curve = ", ".join(f"{rows}: {seconds * 1000:.1f}" for rows, seconds in steps.items())
            logger.info("Milliseconds for a step, by rows: %s", curve)
            self._planning = asyncio.create_task(self._follow(ask_router, costs))
        on_loop = asyncio.get_running_loop().call_soon_threadsafe
        self._thread = EngineThread(
            engine,
            on_commits=lambda commits: on_loop(self._deliver, commits),
            on_failure=lambda error: on_loop(self._fail, error),
        )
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
        request = self._within_context(request)
        logits_processor = (
            await self.grammars.logits_processor(request) if request.grammar else None
        )
        if self.failure:
            raise Unavailable(f"the target has failed: {self.failure}")
        limit = self._settings.max_num_seqs + self._settings.max_queued_requests
        if self.requests >= limit and not request.resumed:
            raise Overloaded(f"the server already holds its limit of {limit} requests")
        stream = self._streams[request.id] = _Stream(
            speculation, len(request.prompt) + len(request.output), bool(request.prediction)
        )
        plan, link = speculation.constrain(self._newcomer), self.link
        self._thread.call(lambda engine: engine.add(request, plan, link, logits_processor))
        self.report_soon()
        try:
            while True:
                commits = await stream.commits.get()
                if isinstance(commits, Exception):
                    raise Unavailable(f"the target failed: {commits}")
                yield commits
                if commits[-1].finish_reason:
                    return
        finally:
            del self._streams[request.id]
            self._thread.call(lambda engine: engine.remove(request.id))
            self.report_soon()

    def _within_context(self, request: Request) -> Request:
        """The front end may have gone by another target, whose card had room for a longer one."""
        limit, given = self._engine.model.positions, len(request.prompt) + len(request.output)
        if given >= limit:
            raise PacelineError(f"{given} tokens leave no room in this target's context of {limit}")
        return replace(request, max_tokens=min(request.max_tokens, limit - len(request.prompt)))

    def attach(self, request_id: str, link: Link) -> None:
        self._thread.call(lambda engine: engine.attach(request_id, link))

    def report_soon(self) -> None:
        self._changed.set()

    def close(self) -> None:
        if self._planning:
            self._planning.cancel()
        self._thread.close()
        self._engine.close()

    def _deliver(self, commits: list[Commit]) -> None:
        by_request: dict[str, list[Commit]] = {}
        for commit in commits:
            if stream := self._streams.get(commit.request_id):
                by_request.setdefault(commit.request_id, []).append(commit)
                self._metrics.observe(commit, stream.length)
                stream.length += len(commit.tokens)
                if commit.round:
                    stream.acceptance.observe(commit.round)
                    self._acceptance.observe(commit.round)
                    self._watch_drafter(commit.round)
        for request_id, its_commits in by_request.items():
            self._streams[request_id].commits.put_nowait(its_commits)

    def _watch_drafter(self, verified: Round) -> None:
        """A drafter that fits the target's shapes but not its weights shows only here."""
        if self._unproven is None or not verified.tokens:
            return
        self._unproven.observe(verified)
        if self._unproven.tries >= _TRIAL_ROUNDS:
            if self._unproven.hits < _USELESS_ACCEPTANCE * self._unproven.tries:
                logger.warning(
                    "Acceptance is near zero: %d of the first %d guesses. The text is unaffected, "
                    "but drafts gain nothing. The drafter may be for another model or chat "
                    "template, or its file may state the wrong taps, mask id, first row, block "
                    "size, RoPE base or window. paceline inspect shows them, and options such as "
                    "--drafter-first-row override all but the taps",
                    self._unproven.hits,
                    self._unproven.tries,
                )
            self._unproven = None

    def _fail(self, error: Exception) -> None:
        self.failure = error
        self.report_soon()
        for stream in self._streams.values():
            stream.commits.put_nowait(error)

    async def _follow(
        self, ask_router: Callable[[Load], Awaitable[Plans]], measured: StepCosts
    ) -> None:
        misses = 0
        while True:
            self._changed.clear()
            overall = self._acceptance.estimate()
            request_stats = {
                request_id: stream.stats(overall) for request_id, stream in self._streams.items()
            }
            engine, remote = self._engine, not isinstance(self.link, LocalLink)
            costs = Costs(
                lower_hull(measured.steps), engine.draft_seconds, measured.per_key, remote
            )
            routing_hashes = list(engine.scheduler.pool.routing_hashes)[-_MAX_ROUTING_HASHES:]
            try:
                self._adopt(
                    await ask_router(
                        Load(
                            costs,
                            request_stats,
                            engine.scheduler.max_running,
                            overall,
                            routing_hashes,
                        )
                    )
                )
                misses = 0
            except Exception as error:
                misses += 1
                if misses == _ROUTER_MISSES_TO_WARN:
                    logger.warning("No answer from the router; plans stay as they are: %r", error)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT_SECONDS):
                    await self._changed.wait()
            await asyncio.sleep(_REPORT_DELAY_SECONDS)

    def _adopt(self, plans: Plans) -> None:
        self._newcomer, self._engine.drafting.overlap = plans.newcomer, plans.overlap
        if plans.by_request:
            self._thread.call(lambda engine: engine.replan(plans.by_request))
