"""Which deployments a change of settings restarts.

Serve gives every deployment one version, made from all of a config's `args`. Here each has its own,
made from only what it reads.
"""

import hashlib
from dataclasses import fields
from importlib import metadata
from typing import Any

from ray.serve._private.config import DeploymentConfig

from paceline.config import DRAFTER_OVERRIDES, FRONTEND_SETTINGS, Settings
from paceline.loading.models import Models

# Of `Settings` and `Models`. A field that is not listed restarts all three pools.
_INGRESS = {"name", "aliases", "served_model_name", "template_options"}
_INGRESS |= {"allowed_origins", "strict_requests", "response_store_bytes"}
_INGRESS |= {*FRONTEND_SETTINGS, "sampling", "enable_log_requests", "streams_per_ingress"}
_INGRESS |= {"targets", "drafters", "api_keys", "otlp_traces_endpoint"}
_DRAFTER = {"drafter", "sources", "fallbacks", *DRAFTER_OVERRIDES, "drafter_quantization"}
_DRAFTER |= {"drafter_utilization", "drafter_gpus", "drafter_nodes", "projected_width"}
_DRAFTER |= {"draft_ahead"}
_TARGET = {"max_queued_requests", "tensor_parallel_size", "learn_max_bytes", "activation_dtype"}
_ADAPTERS = {"lora_modules", "adapters"}
_ENGINES = {"speculative_config", "taps", "learn", "dtype", "quantization", "max_model_len"}
_ENGINES |= {"rope_scaling", "max_num_seqs", "max_num_batched_tokens", "kv_cache_memory_bytes"}
_ENGINES |= {"enable_prefix_caching", "gpu_memory_utilization", "enforce_eager", "cpu_threads"}
_ENGINES |= {"attention_backend", "deterministic", "kv_cache_dtype", "link_features"}
# Only the builder reads these, and Serve itself acts on the options that they become.
_BUILDER = {"max_targets", "max_drafters", "max_ingresses", "upscale_delay_s", "downscale_delay_s"}
_BUILDER |= {"target_gpus", "target_nodes", "ingress_nodes"}


def unread(pool: str, settings: Settings) -> set[str]:
    # A trainer loads the drafter, and so does a target that applies its projection.
    drafts_too = settings.learn or settings.thin_link or not settings.drafter_replicas
    others = {
        "Ingress": _DRAFTER | _TARGET | _ENGINES,
        "Drafter": _INGRESS | _TARGET | _ADAPTERS,
        "Target": _INGRESS if drafts_too else _INGRESS | _DRAFTER,
    }
    return others[pool] | _BUILDER


def version(pool: str, settings: Settings, models: Models) -> str:
    read: list[object] = [metadata.version("paceline")]
    if pool != "Router":
        skipped = unread(pool, settings)
        read += [settings.model_dump(exclude=skipped), models.drafts]
        read += [getattr(models, each.name) for each in fields(models) if each.name not in skipped]
    return hashlib.sha256(repr(read).encode()).hexdigest()


def with_version(deployment: Any, own: str) -> Any:
    """Serve has no option for this, and writes over the version just before it reads it."""

    class Versioned(DeploymentConfig):
        def to_proto(self) -> Any:
            self.version = own
            return super().to_proto()  # type: ignore[no-untyped-call]

    deployment._deployment_config.__class__ = Versioned
    return deployment
