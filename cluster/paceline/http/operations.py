"""The routes for operators."""

from collections import Counter
from typing import Protocol, get_args

from fastapi import APIRouter
from prometheus_client.exposition import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import PlainTextResponse, Response

from paceline.errors import Unavailable
from paceline.frontend.request.fields import Json
from paceline.http import schemas
from paceline.http.openapi import described
from paceline.router.router import Replica, Role
from paceline.serving.metrics import render

_POOLS = {"target": "targets", "drafter": "drafters", "ingress": "ingresses", "router": "routers"}


class Cluster(Protocol):
    async def replicas(self) -> list[Replica]: ...

    async def measured(self) -> list[Replica]: ...

    def healthy(self) -> bool: ...


def operation_routes(cluster: Cluster) -> APIRouter:
    routes = APIRouter()

    @routes.get("/live", **described(schemas.Health))
    async def live() -> Json:
        return {"status": "ok"}

    @routes.get("/health", **described(schemas.Health))
    async def health() -> Json:
        if not cluster.healthy():
            raise Unavailable("the replicas are not ready")
        return {"status": "ok"}

    @routes.get("/v1/cluster", **described(schemas.Cluster))
    async def replicas() -> Json:
        listing: Json = {pool: [] for pool in _POOLS.values()}
        for each in await cluster.replicas():
            entry = {"id": each.id, "node": each.node, "pid": each.pid, "requests": each.requests}
            listing[_POOLS[each.role]].append({**entry, "serving": each.serving, **each.details})
        return listing

    @routes.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        measured = await cluster.measured()
        roles = Counter(each.role for each in measured if each.serving)
        text = render(
            {each.id: each.metrics for each in measured},
            {role: roles[role] for role in get_args(Role)},
        )
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return routes
