"""The Drafter deployment. Serve hands out its leases; the drafts go over its own socket."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import ray

from paceline.config import Settings
from paceline.deployments.calls import CALL_TIMEOUT_SECONDS, Handle, call
from paceline.deployments.replica import describe, gpu_ids, prepare
from paceline.deployments.rollout import fit_of, wait_for_turn
from paceline.deployments.scaling import LOAD
from paceline.loading.models import Models
from paceline.router.router import HEARTBEAT_SECONDS, Replica
from paceline.serving.metrics import drafter_metrics
from paceline_workers.link.lease import Lease

if TYPE_CHECKING:
    from paceline_workers.drafter.engine import DrafterEngine


class Drafter:
    async def __init__(  # type: ignore[misc]  # Serve awaits it, on the replica's event loop.
        self, settings: Settings, models: Models, gpu_share: float, router: Handle
    ) -> None:
        prepare(settings.log_format)
        # Here, so that the processes that only bind this class never load torch.
        from paceline.loading.engines import load_drafter
        from paceline.serving.learning import Promotions
        from paceline_workers.link.server import DraftServer

        if models.learn:
            promotions = Promotions(settings, models, gpu_share)
            engine = promotions.load()
            self._following = asyncio.create_task(promotions.follow(self._replace))
        else:
            engine = load_drafter(settings, models, gpu_share)
        self._server = DraftServer(engine, ray.util.get_node_ip_address())
        self._sampled, self._full = (time.monotonic(), 0.0), settings.drafter_utilization
        self._fit, self._gpus, self._started = fit_of(settings, models), gpu_ids(), False
        self._reporting = asyncio.create_task(self._report(router))
        await wait_for_turn(router, self._describe)
        self._started = True

    async def lease(self, holder: str, features: str, **routing: object) -> AsyncIterator[Lease]:
        """Open until the target cancels it, so Serve counts the request and drains around it.

        Serve cancels nothing for a target that dies, so a lease also ends with its holder's link.
        `routing` was for `PreferringRouter`.
        """
        if features != self._fit.features:
            return
        yield self._server.lease(holder)
        while True:
            await asyncio.sleep(CALL_TIMEOUT_SECONDS)
            if not self._server.is_connected(holder):
                return

    async def record_autoscaling_stats(self) -> dict[str, float]:
        """The share of the time since the last call that went to drafting."""
        then, before = self._sampled
        now, busy = time.monotonic(), self._server.engine.busy_seconds
        self._sampled = now, busy
        return {LOAD: (busy - before) / (now - then) / self._full}

    async def check_health(self) -> None:
        self._server.check()

    def _replace(self, engine: "DrafterEngine") -> None:
        """Targets find their links closed, take new leases, and bring this engine up to date."""
        from paceline_workers.link.server import DraftServer

        old, self._server = self._server, DraftServer(engine, ray.util.get_node_ip_address())
        old.close()
        engine.busy_seconds += old.engine.busy_seconds

    def _describe(self) -> Replica:
        requests, busy = self._server.engine.requests, self._server.engine.busy_seconds
        details = {"gpus": self._gpus, "busy_seconds": busy}
        state = {"serving": self._started, "fit": self._fit}
        return describe(
            "drafter", requests, details=details, metrics=drafter_metrics(requests, busy), **state
        )

    async def _report(self, router: Handle) -> None:
        while True:
            with contextlib.suppress(Exception):  # Drafting does not depend on the router.
                await call(router.report, self._describe())
            await asyncio.sleep(HEARTBEAT_SECONDS)
