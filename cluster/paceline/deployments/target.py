"""The Target deployment."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing
from functools import partial

from paceline.config import Settings
from paceline.deployments.leases import Leases
from paceline.deployments.ranks import start_rank
from paceline.deployments.replica import Handle, call, describe, prepare
from paceline.models import Models
from paceline.router.policy import Wish
from paceline.router.router import Load, Plans
from paceline_workers.errors import PacelineError
from paceline_workers.link.messages import Link
from paceline_workers.requests import Commit, Request


class Target:
    async def __init__(  # type: ignore[misc]  # Serve awaits it, on the replica's event loop.
        self,
        settings: Settings,
        models: Models,
        gpu_share: float,
        router: Handle,
        drafters: Handle | None,
    ) -> None:
        prepare()
        # Here, so that the processes that only bind this class never load torch.
        from paceline.engines import load_colocated, load_target
        from paceline.service import TargetService
        from paceline_workers.link.local import LocalLink

        self._router = router
        self._leases = Leases(drafters) if drafters else None
        launch = partial(start_rank, gpu_share)
        if self._leases:
            engine, drafter = load_target(settings, models, gpu_share, launch), None
            self._linking = asyncio.create_task(self._link_first(self._leases))
        else:
            engine, drafter = load_colocated(settings, models, gpu_share, launch)
        self._followers = tuple(engine.verifier.follower_pids)
        self._service = TargetService(engine, settings, self._ask_router)
        self._service.link = LocalLink(drafter) if drafter else None

    async def generate(
        self, request: Request, wish: Wish
    ) -> AsyncIterator[list[Commit] | PacelineError]:
        """A request starts on the latest link, and moves if its lease is on another drafter."""
        lease = None
        if self._leases and wish.mode != "off":
            lease = asyncio.create_task(self._leases.hold(partial(self._use, request.id)))
        try:
            async with aclosing(self._service.generate(request, wish)) as stream:
                async for commits in stream:
                    yield commits
        except PacelineError as refusal:
            yield refusal  # If raised, Serve would log a traceback for each request turned away.
        finally:
            if lease:
                lease.cancel()

    async def check_health(self) -> None:
        if self._service.failure:
            raise self._service.failure
        if not self._leases and self._service.link and not self._service.link.alive:
            raise RuntimeError("the colocated drafter has failed")

    def _use(self, request_id: str, link: Link) -> None:
        self._service.link = link
        self._service.attach(request_id, link)

    async def _link_first(self, leases: Leases) -> None:
        link = await leases.first_link()
        self._service.link = link
        self._service.report_soon()

    async def _ask_router(self, load: Load) -> Plans:
        ready = self._leases is None or self._service.link is not None
        replica = describe("target", self._service.requests, ready, self._followers)
        plans: Plans = await call(self._router.plan, replica, load)
        return plans
