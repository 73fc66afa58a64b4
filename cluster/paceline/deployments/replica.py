"""What every replica does alike."""

import asyncio
import os
from typing import Any, Literal

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from paceline.deployments.loopback import confine_replica
from paceline.logs import configure_logging
from paceline.router.router import Replica

Handle = DeploymentHandle[Any]

CALL_TIMEOUT_SECONDS = 3.0


def prepare() -> None:
    """The first line of every deployment's constructor."""
    confine_replica()
    configure_logging()


def describe(
    role: Literal["target", "drafter"],
    requests: int,
    ready: bool = True,
    followers: tuple[int, ...] = (),
) -> Replica:
    name = serve.get_replica_context().replica_id.unique_id
    return Replica(
        role, name, ray.get_runtime_context().get_node_id(), os.getpid(), requests, ready, followers
    )


async def call(method: Any, *arguments: object) -> Any:
    """Call a handle's method with a deadline; Serve itself would wait for a replica forever."""
    response = method.remote(*arguments)
    try:
        async with asyncio.timeout(CALL_TIMEOUT_SECONDS):
            return await response
    except BaseException:
        response.cancel()
        raise
