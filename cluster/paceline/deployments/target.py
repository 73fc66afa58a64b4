"""The Target deployment."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Collection
from functools import partial
from typing import TYPE_CHECKING

from paceline.config import Settings
from paceline.deployments.calls import Handle, call
from paceline.deployments.ranks import Ranks
from paceline.deployments.replica import describe, prepare, replica_id
from paceline.deployments.rollout import fit_of, wait_for_turn
from paceline.deployments.scaling import LOAD
from paceline.errors import Unavailable
from paceline.loading.models import Models
from paceline.router.policy import SpeculationOptions
from paceline.router.router import HEARTBEAT_SECONDS, Load, Plans, Replica
from paceline.serving.failover import KEEP_ALIVE_SECONDS, Alive, EngineFailed
from paceline.serving.metrics import learning_metrics
from paceline_workers.errors import PacelineError
from paceline_workers.requests import Commit, Request

if TYPE_CHECKING:
    from paceline.deployments.leases import Leases
    from paceline_workers.link.messages import Link


class Target:
    async def __init__(  # type: ignore[misc]  # Serve awaits it, on the replica's event loop.
        self,
        settings: Settings,
        models: Models,
        gpu_share: float,
        router: Handle,
        drafters: Handle | None,
    ) -> None:
        prepare(settings.log_format)
        ranks = Ranks(settings.tensor_parallel_size, gpu_share, settings.log_format)
        await ranks.share_cards()
        # Here, so that the processes that only bind this class never load torch.
        from paceline.deployments.leases import Leases
        from paceline.loading.engines import load_colocated, load_target
        from paceline.serving.learning import Learning, Promotions
        from paceline.serving.service import TargetService
        from paceline_workers.link.local import LocalLink

        self._router, self._fit, self._started = router, fit_of(settings, models), False
        self._leases = Leases(drafters, self._fit.features) if drafters else None
        if self._leases:
            engine, drafter = load_target(settings, models, gpu_share, ranks.launch), None
            self._linking = asyncio.create_task(self._link_first(self._leases))
        else:
            engine, drafter = load_colocated(settings, models, gpu_share, ranks.launch)
        self._place = {
            "rank_pids": [os.getpid(), *(engine.followers.pids if engine.followers else ())],
            "gpus": ranks.cards,
            "max_model_len": engine.model.positions,
        }
        self._collected_at = 0.0
        self._learning = Learning(settings, models, engine) if models.learn else None
        record = self._learning.recorder.offer if self._learning else None
        self._service = service = TargetService(engine, settings, self._ask_router, record)
        service.link = LocalLink(drafter) if drafter else None
        if drafter and models.learn:
            following = Promotions(settings, models, gpu_share).follow(
                lambda promoted: service.replace_link(LocalLink(promoted))
            )
            self._following = asyncio.create_task(following)
        self._service.grammars.warm_up()
        await wait_for_turn(router, self._describe)
        self._started = True
        service.report_soon()

    async def generate(
        self,
        request: Request,
        speculation: SpeculationOptions,
        vocabulary: str,
        barred: Collection[str],
        **routing: object,
    ) -> AsyncIterator[list[Commit] | Alive | PacelineError]:
        """A request starts on the latest link, and moves if its lease is on another drafter.

        `routing` was for `PreferringRouter`, which may have had nowhere else to send the request.
        """
        service, name = self._service, replica_id()
        if service.failure or name in barred or vocabulary != self._fit.vocabulary:
            yield Unavailable("this target cannot take the request")
            return
        lease, answering = None, asyncio.Event()
        if self._leases and speculation.mode != "off":
            lease = asyncio.create_task(
                self._leases.hold(partial(self._use, request.id), answering)
            )
        stream = service.generate(request, speculation)
        coming = asyncio.ensure_future(anext(stream, None))
        try:
            await asyncio.sleep(0)  # The engine has the request before anything else is done.
            yield Alive(name, service.has_queue)
            while True:
                if not (await asyncio.wait([coming], timeout=KEEP_ALIVE_SECONDS))[0]:
                    yield Alive(name, service.is_queued(request.id))
                elif commits := coming.result():
                    coming = asyncio.ensure_future(anext(stream, None))
                    yield commits
                    answering.set()
                else:
                    return
        except PacelineError as refusal:
            # If raised, Serve would log a traceback for each request turned away.
            yield EngineFailed(str(refusal)) if service.failure else refusal
        finally:
            if lease:
                lease.cancel()
            coming.cancel()
            await asyncio.wait([coming])
            await stream.aclose()

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {LOAD: self._service.pressure}

    async def check_health(self) -> None:
        self._service.check()
        if not self._leases and self._service.link and not self._service.link.alive:
            raise RuntimeError("the colocated drafter has failed")

    def _use(self, request_id: str, link: "Link") -> None:
        self._service.link = link
        self._service.attach(request_id, link)

    async def _link_first(self, leases: "Leases") -> None:
        link = await leases.first_link()
        self._service.link = link
        self._service.report_soon()

    def _describe(self, **more: object) -> Replica:
        service = self._service
        serving = self._started and not service.failure
        ready = serving and (self._leases is None or service.link is not None)
        return describe(
            "target", service.requests, ready=ready, serving=serving, fit=self._fit, **more
        )

    async def _ask_router(self, load: Load) -> Plans:
        service, metrics = self._service, []
        if time.monotonic() - self._collected_at > HEARTBEAT_SECONDS:
            self._collected_at, metrics = time.monotonic(), service.collect()
        details = self._place | service.details
        if learning := self._learning:
            details["learning"] = learning.progress.model_dump()
            metrics += learning_metrics(learning.progress) if metrics else []
        replica = self._describe(details=details, metrics=metrics)
        plans: Plans = await call(self._router.plan, replica, load)
        if self._leases:
            self._leases.preferred = plans.drafters
        return plans
