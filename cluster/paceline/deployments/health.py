"""The ingress's view of the cluster."""

import asyncio
import contextlib
from collections import Counter

from paceline.config import Settings
from paceline.deployments.replica import Handle, call
from paceline.router.router import HEARTBEAT_SECONDS, Replica


class ClusterView:
    """What the router last knew. Health is answered from memory, and so outlives the router."""

    def __init__(self, settings: Settings, router: Handle) -> None:
        self._wanted = Counter(target=settings.targets, drafter=settings.drafter_replicas)
        self._router = router
        self._replicas: list[Replica] = []
        self._started = False
        self._watching = asyncio.create_task(self._watch())

    async def replicas(self) -> list[Replica]:
        with contextlib.suppress(Exception):
            known = await call(self._router.replicas)
            self._replicas = self._replicas if known is None else known
        ready = Counter[str](replica.role for replica in self._replicas if replica.ready)
        self._started |= ready >= self._wanted
        return self._replicas

    def healthy(self) -> bool:
        """First true when every replica is ready, and from then on while there is a target."""
        return self._started and any(replica.role == "target" for replica in self._replicas)

    async def _watch(self) -> None:
        while True:
            await self.replicas()
            await asyncio.sleep(HEARTBEAT_SECONDS * (2 if self._started else 0.25))
