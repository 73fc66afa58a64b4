"""The Serve application: `serve run paceline.app:build`, with the settings as its arguments."""

import os
from typing import Any

import ray
from ray import serve

from paceline.config import API_KEY_VARIABLE, Settings
from paceline.deployments.drafter import Drafter
from paceline.deployments.ingress import Ingress
from paceline.deployments.placement import gpu_shares
from paceline.deployments.router import Router
from paceline.deployments.target import Target
from paceline.models import Models, local_gpus, resolve_models

# Admission is the target's own, so that a full queue is a quick 429. Serve must never queue first.
_UNLIMITED = 100_000
DRAIN_SECONDS = 120


def build(settings: Settings) -> serve.Application:
    return bind(settings, resolve_models(settings), os.environ.get(API_KEY_VARIABLE))


def bind(settings: Settings, models: Models, api_key: str | None) -> serve.Application:
    # `serve run` builds the application before it starts Ray.
    gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else len(local_gpus())
    target_gpus, drafter_gpus = gpu_shares(settings, models, int(gpus))
    router = _deployment(Router).bind()
    drafter = None
    if settings.drafter_replicas:
        pool = _deployment(Drafter, settings.drafter_replicas, drafter_gpus)
        drafter = pool.bind(settings, models, drafter_gpus, router)
    pool = _deployment(Target, settings.targets, target_gpus, settings.tensor_parallel_size)
    target = pool.bind(settings, models, target_gpus, router, drafter)
    ingress = _deployment(
        Ingress, runtime_env={"env_vars": {API_KEY_VARIABLE: api_key}} if api_key else {}
    )
    application: serve.Application = ingress.bind(settings, models, router, target)
    return application


def _deployment(
    kind: type[Any], replicas: int = 1, gpus: float = 0, ranks: int = 1, **actor: object
) -> Any:
    bundle = {"CPU": 0.01} | ({"GPU": gpus} if gpus else {})
    group: dict[str, Any] = {
        "placement_group_bundles": [bundle] * ranks,
        "placement_group_strategy": "STRICT_PACK",
    }
    return serve.deployment(
        **(group if ranks > 1 else {}),
        num_replicas=replicas,
        # Engines take turns on the same cores, so none reserves a whole one.
        ray_actor_options={"num_cpus": 0.01, "num_gpus": gpus, **actor},
        max_ongoing_requests=_UNLIMITED,
        max_constructor_retry_count=2,
        health_check_period_s=3,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=DRAIN_SECONDS,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )(kind)
