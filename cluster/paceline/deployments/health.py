"""The ingress's view of the cluster."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import cast

from paceline.config import Settings
from paceline.deployments.calls import Handle, call
from paceline.router.router import HEARTBEAT_SECONDS, Replica
from paceline_workers.prefixes import routing_hashes
from paceline_workers.requests import Request

_ROUTE_SECONDS = 1.0


class ClusterView:
    """What the router last knew. Health is answered from memory, and so outlives the router."""

    def __init__(
        self,
        settings: Settings,
        router: Handle,
        vocabulary: str,
        own: Callable[[], Replica],
        on_length: Callable[[int], None],
    ) -> None:
        """`on_length` hears of the longest context that every target holds."""
        self._on_length = on_length
        self._wanted = Counter(target=settings.targets, drafter=settings.drafter_replicas)
        self._router, self._vocabulary, self._own = router, vocabulary, own
        self._replicas: list[Replica] = []
        self._started = self._answering = False
        self._watching = asyncio.create_task(self._watch())

    async def replicas(self) -> list[Replica]:
        try:
            known = await call(self._router.replicas)
            self._replicas, self._answering = self._replicas if known is None else known, True
        except Exception:
            self._answering = False
        targets = self._targets()
        if lengths := [cast(int, target.details["max_model_len"]) for target in targets]:
            self._on_length(min(lengths))
        ready = Counter[str](each.role for each in self._replicas if each.ready and each.serving)
        self._started |= ready >= self._wanted or ready["ingress"] > 0
        return self._replicas

    async def measured(self) -> list[Replica]:
        """With their metrics. Without a router, only this one's are known."""
        own, known = self._report(), None
        with contextlib.suppress(Exception):
            known = await call(self._router.replicas, True)
        return [own, *(each for each in known or () if each.id != own.id)]

    async def route(self, request: Request, avoid: Collection[str]) -> str | None:
        """The router's choice of target, if there is a router to make it."""
        if not self._answering:
            return None
        if len(live := self.targets()) < 2:  # Left to itself, Serve might pick one that has hung.
            return next(iter(live - set(avoid)), None)
        try:
            keys = routing_hashes(request.prompt, request.cache_scope)
            chosen: str | None = await call(
                self._router.route, keys, set(avoid), seconds=_ROUTE_SECONDS
            )
        except Exception:
            self._answering, chosen = False, None
        return chosen

    def targets(self) -> set[str]:
        """Those that would take a request from this ingress."""
        return {target.id for target in self._targets()}

    def strangers(self) -> set[str]:
        """Targets that serve a model with another vocabulary."""
        serving = {each.id for each in self._replicas if each.role == "target" and each.serving}
        return serving - self.targets()

    def healthy(self) -> bool:
        """First true when every replica is ready, and from then on while there is a target."""
        return self._started and bool(self.targets())

    def _targets(self) -> list[Replica]:
        serving = (each for each in self._replicas if each.role == "target" and each.serving)
        return [each for each in serving if each.fit.vocabulary == self._vocabulary]

    def _report(self) -> Replica:
        """An ingress that joins later learns from `ready` that the cluster has started."""
        return replace(self._own(), ready=self._started)

    async def _watch(self) -> None:
        while True:
            with contextlib.suppress(Exception):
                await call(self._router.report, self._report())
            await self.replicas()
            await asyncio.sleep(HEARTBEAT_SECONDS * (2 if self._started else 0.25))
