"""What every replica does alike."""

import asyncio
import os
from typing import Any

import ray
from ray import serve
from ray.serve.handle import DeploymentHandle

from paceline.deployments.loopback import confine_replica
from paceline.logs import configure_logging
from paceline.router.router import Replica, Role

Handle = DeploymentHandle[Any]

CALL_TIMEOUT_SECONDS = 3.0


def prepare() -> None:
    """The first line of every deployment's constructor."""
    confine_replica()
    configure_logging()


def replica_id() -> str:
    return serve.get_replica_context().replica_id.unique_id


def describe(role: Role, requests: int, **more: Any) -> Replica:
    return Replica(
        role, replica_id(), ray.get_runtime_context().get_node_id(), os.getpid(), requests, **more
    )


def gpu_ids() -> list[str]:
    """Within its node. Call it in a constructor."""
    return ray.get_runtime_context().get_accelerator_ids()["GPU"]


async def call(method: Any, *arguments: object, seconds: float = CALL_TIMEOUT_SECONDS) -> Any:
    """Call a handle's method with a deadline; Serve itself would wait for a replica forever."""
    response = method.remote(*arguments)
    try:
        async with asyncio.timeout(seconds):
            return await response
    except BaseException:
        response.cancel()
        raise
