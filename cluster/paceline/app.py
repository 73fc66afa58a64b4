"""The Serve application: `serve run paceline.app:build`, with the settings as its arguments."""

import os
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.serve.context import _get_global_client

from paceline.config import API_KEY_VARIABLE, Settings
from paceline.deployments.drafter import Drafter
from paceline.deployments.ingress import Ingress
from paceline.deployments.router import Router
from paceline.deployments.serve_config import IMPORT_PATH, pool_sizes
from paceline.deployments.target import Target
from paceline.deployments.versions import version, with_version
from paceline.frontend.preflight import resolve_models
from paceline.http.keys import hashed
from paceline.loading.models import Models, local_gpus
from paceline.loading.placement import gpu_shares, placed

# Admission is the target's own, so that a full queue is a quick 429. Serve must never queue first.
_UNLIMITED = 100_000
DRAIN_SECONDS = 120
_INGRESS_DRAIN_SECONDS = 3600  # Its streams cannot move elsewhere, as a target's can.
_PREFERRING_ROUTER = "paceline.deployments.preference:PreferringRouter"


def build(settings: Settings) -> serve.Application:
    if settings.may_colocate and _sizes_drafters():
        settings = settings.model_copy(update={"placement": "split"})
    return bind(settings, resolve_models(settings), os.environ.get(API_KEY_VARIABLE))


def bind(settings: Settings, models: Models, api_key: str | None) -> serve.Application:
    # `serve run` builds the application before it starts Ray.
    gpus = ray.cluster_resources().get("GPU", 0) if ray.is_initialized() else len(local_gpus())
    settings = placed(settings, models, int(gpus))
    target_gpus, drafter_gpus = gpu_shares(settings, models, int(gpus))
    sizes = pool_sizes(settings)
    deployment = partial(_deployment, settings, models)
    router = deployment(Router, {}, settings.ingress_nodes).bind()
    routed = {"request_router_config": {"request_router_class": _PREFERRING_ROUTER}}
    drafter = None
    if settings.drafter_replicas:
        pool = deployment(Drafter, sizes["Drafter"] | routed, settings.drafter_nodes, drafter_gpus)
        drafter = pool.bind(settings, models, drafter_gpus, router)
    ranks = settings.tensor_parallel_size
    pool = deployment(Target, sizes["Target"] | routed, settings.target_nodes, target_gpus, ranks)
    target = pool.bind(settings, models, target_gpus, router, drafter)
    secret = {"env_vars": {API_KEY_VARIABLE: hashed(api_key)}} if api_key else {}
    ingress = deployment(Ingress, sizes["Ingress"], settings.ingress_nodes, runtime_env=secret)
    application: serve.Application = ingress.bind(settings, models, router, target)
    return application


def _sizes_drafters() -> bool:
    """Whether the config file that is being deployed has an entry for the Drafter deployment.

    A builder is given only the file's `args`, and Serve refuses an entry that matches nothing.
    """
    client = ray.is_initialized() and _get_global_client(raise_if_no_controller_running=False)
    applications = client.get_serve_details()["applications"].values() if client else ()
    configs = (each.get("deployed_app_config") or {} for each in applications)
    return any(
        entry["name"] == "Drafter"
        for config in configs
        if config.get("import_path") == IMPORT_PATH
        for entry in config.get("deployments", ())
    )


def _deployment(
    settings: Settings,
    models: Models,
    kind: type[Any],
    size: dict[str, Any],
    label: str | None,
    gpus: float = 0,
    ranks: int = 1,
    **actor: object,
) -> Any:
    group: dict[str, Any] = {}
    if ranks > 1:
        group["placement_group_bundles"] = [{"CPU": 0.01} | ({"GPU": gpus} if gpus else {})] * ranks
        group["placement_group_strategy"] = "STRICT_PACK"
    if label:
        key, value = label.split("=")
        if group:
            group["placement_group_bundle_label_selector"] = [{key: value}] * ranks
        else:
            actor["label_selector"] = {key: value}
    made = serve.deployment(
        **group,
        **size,
        # Engines take turns on the same cores, so none reserves a whole one.
        ray_actor_options={"num_cpus": 0.01, "num_gpus": gpus, **actor},
        max_ongoing_requests=_UNLIMITED,
        max_constructor_retry_count=2,
        max_surge_percent=1,  # Rounded up: a new replica starts, and then an old one stops.
        health_check_period_s=3,
        health_check_timeout_s=10,
        graceful_shutdown_wait_loop_s=0.2,
        graceful_shutdown_timeout_s=_INGRESS_DRAIN_SECONDS if kind is Ingress else DRAIN_SECONDS,
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )(kind)
    return with_version(made, version(kind.__name__, settings, models))
