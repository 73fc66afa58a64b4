"""The Router deployment."""

from paceline.deployments.replica import describe, prepare
from paceline.router import router


class Router(router.Router):
    def __init__(self) -> None:
        prepare()
        super().__init__()

    async def replicas(self, metrics: bool = False) -> list[router.Replica] | None:
        await self.report(describe("router", 0))
        return await super().replicas(metrics)
