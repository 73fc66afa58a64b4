"""What every replica does alike."""

import gc
import os
from typing import Any

import ray
from ray import serve

from paceline.deployments.loopback import confine_replica
from paceline.logs import configure_logging
from paceline.router.router import Replica, Role

_GC_THRESHOLD = 50_000  # At Python's 700, collecting is a fifth of the time that imports take.


def prepare(log_format: str = "text") -> None:
    """The first line of every deployment's constructor."""
    gc.set_threshold(_GC_THRESHOLD)
    confine_replica()
    pool = serve.get_replica_context().deployment
    configure_logging(log_format, deployment=pool, replica=replica_id())


def replica_id() -> str:
    return serve.get_replica_context().replica_id.unique_id


def describe(role: Role, requests: int, **more: Any) -> Replica:
    return Replica(
        role, replica_id(), ray.get_runtime_context().get_node_id(), os.getpid(), requests, **more
    )


def gpu_ids() -> list[str]:
    """Within its node. Call it in a constructor."""
    return ray.get_runtime_context().get_accelerator_ids()["GPU"]
