"""Reading a Serve config file. Serve passes over keys that it does not know; this refuses them."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import DeploymentSchema, ServeApplicationSchema, ServeDeploySchema

from paceline.config import Settings, read_settings, unknown
from paceline.deployments.loopback import LOOPBACK
from paceline.deployments.serve_config import DELAYS, IMPORT_PATH, POLICY, SIZES, pool_sizes
from paceline.yaml_file import read_yaml
from paceline_workers.errors import PacelineError, describe

# An override of one of these would silently replace the builder's GPUs, labels or API key.
_PLACING = ("ray_actor_options", "placement_group_bundles", "placement_group_bundle_label_selector")


@dataclass(frozen=True)
class ConfigFile:
    schema: ServeDeploySchema
    settings: Settings
    """As the builder gets them."""
    sized: Settings
    """With the replica counts that `deployments` gives."""


def read_config(path: Path) -> ConfigFile:
    """The host is loopback unless the file names one."""
    values = read_yaml(path)
    try:
        return parse_config(values)
    except ValidationError as error:
        raise PacelineError(f"{path}: {describe(error)}") from None
    except (PacelineError, ValueError, TypeError, RecursionError) as error:
        raise PacelineError(f"{path}: {error}") from None


def parse_config(values: object) -> ConfigFile:
    if not isinstance(values, dict):
        raise PacelineError("this is not a Serve config; `paceline config` prints one")
    _check_keys(values, ServeDeploySchema, "the config")
    values["http_options"] = {"host": LOOPBACK} | (values.get("http_options") or {})
    schema = ServeDeploySchema.model_validate(values)
    if [each.import_path for each in schema.applications] != [IMPORT_PATH]:
        raise PacelineError(f"there must be one application, with import_path {IMPORT_PATH}")
    (application,) = schema.applications
    settings = read_settings(application.args)
    application.args = settings.model_dump(exclude_unset=True)  # Under our names, not vLLM's.
    sized = read_settings(application.args | _sizes(application))
    if any(each.name == "Drafter" for each in application.deployments):
        sized = sized.model_copy(update={"placement": "split"})
    return ConfigFile(schema, settings, sized)


def _check_keys(values: object, model: type[BaseModel], place: str) -> None:
    for entry in values if isinstance(values, list) else [values]:
        for key, value in entry.items() if isinstance(entry, dict) else ():
            if key not in model.model_fields:
                raise PacelineError(unknown(key, model.model_fields, f"a key of {place}"))
            kind = model.model_fields[key].annotation
            if inner := AutoscalingConfig if key == "autoscaling_config" else _model_in(kind):
                _check_keys(value, inner, key)


def _model_in(kind: Any) -> type[BaseModel] | None:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        return kind
    return next(filter(None, map(_model_in, get_args(kind))), None)


def _sizes(application: ServeApplicationSchema) -> dict[str, int]:
    present = {"Router", *pool_sizes(read_settings(application.args))}
    sizes: dict[str, int] = {}
    for each in application.deployments:
        if each.name not in {"Router", *SIZES}:
            raise PacelineError(unknown(each.name, present, "a deployment"))
        if each.name not in present:
            raise PacelineError("these args make no Drafter deployment, so remove its entry")
        if placing := each.model_fields_set.intersection(_PLACING):
            raise PacelineError(
                f"{each.name}: in place of {min(placing)}, set args such as target_gpus, "
                "target_nodes and tensor_parallel_size"
            )
        if not (counts := _counts(each)):
            continue
        if each.name == "Router":
            if counts != (1, 1):
                raise PacelineError("there must be exactly one Router")
            continue
        if counts[0] < 1:
            raise PacelineError(f"{each.name} needs at least one replica")
        if twice := application.args.keys() & {*SIZES[each.name], *DELAYS}:
            raise PacelineError(f"args has {min(twice)}, which the entry for {each.name} overrides")
        sizes |= {name: count for name, count in zip(SIZES[each.name], counts, strict=True) if name}
    return sizes


def _counts(entry: DeploymentSchema) -> tuple[int, int] | None:
    given = entry.autoscaling_config if isinstance(entry.autoscaling_config, dict) else {}
    if (given or entry.num_replicas == "auto") and "policy" not in given:
        raise PacelineError(
            f"{entry.name} would scale by Serve's count of calls. "
            f"Give its autoscaling_config this line: policy: {{policy_function: '{POLICY}'}}"
        )
    if given:
        scaling = AutoscalingConfig(**given)
        return scaling.min_replicas, scaling.max_replicas
    return (entry.num_replicas,) * 2 if isinstance(entry.num_replicas, int) else None
