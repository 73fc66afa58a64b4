"""The one configuration. Command-line options and a Serve config's `args` both become this."""

from collections.abc import Mapping
from typing import Any, Literal, Self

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

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["auto", "none", "q8_0"]
AttentionBackend = Literal["auto", "triton", "flash"]
Placement = Literal["split", "colocated"]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = Field(
        None,
        min_length=1,
        description="A hub id, folder, .gguf file or repo:Q4_K_M. "
        "Default: Qwen3-4B on a large GPU, else SmolLM2-135M.",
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
    max_model_len: int | None = Field(
        None, ge=2, description="The most tokens of prompt and output. Default: the model's limit."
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
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        le=1,
        description="How much of its share of a GPU an engine fills. Default: 0.9.",
    )
    enforce_eager: bool = Field(
        False, description="Launch kernels one by one, without CUDA graphs."
    )
    attention_backend: AttentionBackend = Field(
        "auto", description="On a GPU. auto is triton, with flash for prompts if it is installed."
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
        "split", description="Drafters in replicas of their own, or one inside each target."
    )
    targets: int = Field(1, ge=1, description="Target replicas.")
    drafters: int | None = Field(
        None, ge=1, description="Drafter replicas, in split placement. Default: 1."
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

    @model_validator(mode="after")
    def _check_pool(self) -> Self:
        for name in ("drafters", "drafter_gpus"):
            if getattr(self, name) is not None and not self.drafter_replicas:
                cause = "drafter is none" if self.drafter == "none" else "placement is colocated"
                raise ValueError(f"{name} is set, but there are no drafter replicas when {cause}")
        return self

    @property
    def overrides(self) -> Overrides:
        return Overrides(*(getattr(self, name) for name in DRAFTER_OVERRIDES))

    @property
    def drafter_replicas(self) -> int:
        return 0 if self.placement == "colocated" or self.drafter == "none" else self.drafters or 1


def read_settings(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise PacelineError(describe(error)) from None
