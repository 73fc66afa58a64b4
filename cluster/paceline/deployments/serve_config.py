"""Settings as a Serve config file."""

from typing import Any

from paceline.config import Settings

APPLICATION, IMPORT_PATH = "paceline", "paceline.app:build"
POLICY = "paceline.deployments.scaling:by_load"
_PROBES = {"RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": "paceline.deployments.probes:middlewares"}
CONTROLLER_OPTIONS = {"runtime_env": {"env_vars": _PROBES}}
"""Serve's HTTP proxies inherit these from its controller."""
SIZES = {
    "Target": ("targets", "max_targets"),
    "Drafter": ("drafters", "max_drafters"),
    "Ingress": (None, "max_ingresses"),
}
"""For each pool, the settings for its least and its most replicas."""
DELAYS = ("upscale_delay_s", "downscale_delay_s")


def pool_sizes(settings: Settings) -> dict[str, dict[str, Any]]:
    """Serve's options for the number of replicas in each pool."""
    pools = {
        "Target": (settings.targets, settings.max_targets),
        "Drafter": (settings.drafter_replicas, settings.max_drafters),
        "Ingress": (1, settings.max_ingresses),
    }
    return {name: _size(settings, least, most) for name, (least, most) in pools.items() if least}


def serve_config(settings: Settings, host: str, port: int) -> dict[str, Any]:
    """Sizes go under `deployments`, where a change restarts nothing."""
    moved = {*DELAYS, *(name for names in SIZES.values() for name in names if name)}
    sizes = pool_sizes(settings)
    if settings.may_colocate:  # An entry would ask for drafter replicas.
        sizes.pop("Drafter", None)
    application = {
        "name": APPLICATION,
        "import_path": IMPORT_PATH,
        "args": settings.model_dump(mode="json", exclude_defaults=True, exclude=moved),
        "deployments": [{"name": name} | size for name, size in sizes.items()],
    }
    return {
        "http_options": {"host": host, "port": port},
        "controller_options": CONTROLLER_OPTIONS,
        "applications": [application],
    }


def _size(settings: Settings, least: int, most: int | None) -> dict[str, Any]:
    if (most or least) == least:
        return {"num_replicas": least}
    scaling = {
        "min_replicas": least,
        "max_replicas": most,
        **{name: getattr(settings, name) for name in DELAYS},
        "metrics_interval_s": 2,
        "look_back_period_s": 6,
        "policy": {"policy_function": POLICY},
    }
    return {"autoscaling_config": scaling}
