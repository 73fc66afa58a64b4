"""The one configuration. Command-line options and a Serve config's `args` both become this."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from paceline_workers.checkpoints.overrides import MAX_BLOCK_SIZE, Overrides
from paceline_workers.errors import PacelineError, describe

# Not a setting, because Serve logs those.
API_KEY_VARIABLE = "PACELINE_API_KEY"

DRAFTER_OVERRIDES = tuple(f"drafter_{name}" for name in Overrides._fields)

ENGINE_SETTINGS = (
    "chat_template",
    "drafter",
    *DRAFTER_OVERRIDES,
    "dtype",
    "quantization",
    "drafter_quantization",
    "max_model_len",
    "max_num_seqs",
    "max_num_batched_tokens",
    "kv_cache_memory_bytes",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "enforce_eager",
    "attention_backend",
    "deterministic",
    "cpu_threads",
    "tensor_parallel_size",
)
_DRAFTER_POOL = ("drafters", "max_drafters", "drafter_gpus", "drafter_nodes")

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["auto", "none", "q8_0"]
AttentionBackend = Literal["auto", "triton", "flash"]
Placement = Literal["auto", "split", "colocated"]
Origin = Annotated[str, Field(pattern=r"^(\*|[a-z][\w+.-]*://[^/\s]+)$")]
Label = Annotated[str, Field(pattern=r"^[\w./-]+=[\w.-]+$")]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = Field(
        None,
        min_length=1,
        description="A hub id, folder, .gguf file or repo:Q4_K_M. "
        "Default: Qwen3-4B on a large GPU, else SmolLM2-135M.",
    )
    served_model_name: str | None = Field(
        None, min_length=1, description="The model's name in the API. Default: as it was given."
    )
    chat_template: str | None = Field(
        None,
        min_length=1,
        description="A Jinja file, or the text of one. Default: the model's own.",
    )
    drafter: str | None = Field(
        None,
        min_length=1,
        description="A hub id, folder or .gguf file, or default, lookup or none. "
        "Append +lookup to add lookup branches.",
    )
    drafter_mask_token_id: int | None = Field(
        None, ge=0, description="Overrides the token that fills the drafter's block."
    )
    drafter_block_size: int | None = Field(
        None, ge=2, le=MAX_BLOCK_SIZE, description="Overrides the rows in the drafter's block."
    )
    drafter_first_row: int | None = Field(
        None, ge=0, le=1, description="Overrides which row drafts first: 0, the anchor's, or 1."
    )
    drafter_rope_theta: float | None = Field(
        None, gt=1, allow_inf_nan=False, description="Overrides the drafter's RoPE base."
    )
    drafter_window: int | None = Field(
        None, ge=1, lt=2**30, description="Overrides the drafter's sliding window, or gives it one."
    )
    dtype: DType = Field("auto", description="The type of unquantised weights and of the cache.")
    quantization: Quantization = Field(
        "auto", description="With dtype also on auto, a CPU runs q8_0 and a GPU none."
    )
    drafter_quantization: Quantization = Field(
        "auto",
        description="The same for the drafter and its copy of the head. auto follows quantization, "
        "but is q8_0 on a GPU if that is auto and dtype is not float32.",
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="The most tokens of prompt and output. "
        "Default: the model's limit, or the longest that fits.",
    )
    max_num_seqs: int = Field(64, ge=1, description="Requests that a target runs at once.")
    max_queued_requests: int = Field(
        256, ge=0, description="Requests that may wait at a target beyond those. More get 429."
    )
    max_num_batched_tokens: int | None = Field(
        None, ge=1, description="Prompt tokens in one step. Default: 192 on a CPU, 2048 on a GPU."
    )
    kv_cache_memory_bytes: int | None = Field(
        None, ge=1, description="The size of a target's cache. Default: from the memory available."
    )
    enable_prefix_caching: bool = Field(
        True, description="Reuse the work on prompts' shared starts."
    )
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        le=1,
        description="How much of its share of a GPU an engine fills. "
        "Default: all but 1.5 GiB, within 0.9 to 0.95.",
    )
    enforce_eager: bool = Field(
        False, description="Launch kernels one by one, without CUDA graphs."
    )
    attention_backend: AttentionBackend = Field(
        "auto", description="On a GPU. auto is triton, with flash for prompts if it is installed."
    )
    deterministic: bool = Field(
        False, description="On a GPU, make a row's sums independent of its batch, as on a CPU."
    )
    cpu_threads: int | None = Field(
        None, ge=1, le=64, description="Threads for each CPU engine. Default: one a core, up to 16."
    )
    tensor_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="Processes, each with a GPU if there are any, that share one target.",
    )
    placement: Placement = Field(
        "auto",
        description="Drafters in replicas of their own, or one inside each target. auto colocates "
        "where they would share a card, unless a setting asks for drafter replicas.",
    )
    targets: int = Field(1, ge=1, description="Target replicas.")
    drafters: int | None = Field(
        None, ge=1, description="Drafter replicas, in split placement. Default: 1."
    )
    max_targets: int | None = Field(None, ge=1, description="Lets targets scale up to this many.")
    max_drafters: int | None = Field(None, ge=1, description="Lets drafters scale up to this many.")
    max_ingresses: int = Field(1, ge=1, description="Lets the ingress scale up to this many.")
    streams_per_ingress: int = Field(256, ge=1, description="Streams that count as a full ingress.")
    drafter_utilization: float = Field(
        0.8,
        gt=0,
        le=1,
        description="The share of time spent drafting that counts as a full drafter.",
    )
    upscale_delay_s: float = Field(
        5, ge=0, le=1e6, description="How long a pool is short before it grows."
    )
    downscale_delay_s: float = Field(
        300, ge=0, le=1e6, description="How long a pool is idle before it shrinks."
    )
    target_gpus: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The share of a GPU for each rank of a target. Default: from the GPUs present.",
    )
    drafter_gpus: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The share of a GPU for each drafter. Default: from the GPUs present.",
    )
    target_nodes: Label | None = Field(
        None, description="Keeps targets to Ray nodes with this label, as in pool=targets."
    )
    drafter_nodes: Label | None = Field(None, description="The same for drafters.")
    ingress_nodes: Label | None = Field(None, description="The same for the ingress and router.")
    allowed_origins: list[Origin] | None = Field(
        None, description="Origins whose web pages may call the API, or *. Default: none."
    )
    enable_log_requests: bool = Field(False, description="Put each prompt's text in the log.")

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            if "api_key" in values:
                raise ValueError(f"Serve logs its arguments, so set {API_KEY_VARIABLE} instead")
            for name in values:
                if name not in cls.model_fields:
                    raise ValueError(unknown(name, cls.model_fields, "a setting"))
        return values

    @model_validator(mode="after")
    def _check_kernels(self) -> Self:
        if self.deterministic and self.attention_backend == "flash":
            raise ValueError(
                "FlashAttention's sums depend on the batch, so deterministic needs "
                "attention_backend triton or auto"
            )
        return self

    @model_validator(mode="after")
    def _check_pool(self) -> Self:
        for name in _DRAFTER_POOL:
            if getattr(self, name) is not None and not self.drafter_replicas:
                cause = "drafter is none" if self.drafter == "none" else "placement is colocated"
                raise ValueError(f"{name} is set, but there are no drafter replicas when {cause}")
        for name, least in (("targets", self.targets), ("drafters", self.drafter_replicas)):
            if (most := getattr(self, f"max_{name}") or least) < least:
                raise ValueError(f"max_{name} is {most}, which is below the {least} {name}")
        scales = self.max_targets or self.max_drafters or self.max_ingresses > 1
        for name in ("upscale_delay_s", "downscale_delay_s"):
            if getattr(self, name) != Settings.model_fields[name].default and not scales:
                raise ValueError(f"{name} is set, but no pool has a maximum such as max_targets")
        return self

    @property
    def overrides(self) -> Overrides:
        return Overrides(*(getattr(self, name) for name in DRAFTER_OVERRIDES))

    @property
    def may_colocate(self) -> bool:
        """Whether the placement is left open, and no setting is about drafter replicas."""
        names = (*_DRAFTER_POOL, "drafter_utilization", "placement")
        return all(getattr(self, name) == Settings.model_fields[name].default for name in names)

    @property
    def drafter_replicas(self) -> int:
        return 0 if self.placement == "colocated" or self.drafter == "none" else self.drafters or 1


def read_settings(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise PacelineError(describe(error)) from None


def unknown(name: object, valid: Iterable[str], kind: str) -> str:
    (nearest,) = difflib.get_close_matches(str(name), list(valid), n=1, cutoff=0)
    return f"{name!r} is not {kind}; the nearest is {nearest!r}"
