"""The one configuration. Command-line options and a Serve config's `args` both become this."""

import difflib
import json
import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    TypeAdapter,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from paceline.speculative_config import Revision, SpeculativeConfig
from paceline.vllm_options import translate
from paceline_workers.checkpoints.overrides import MAX_BLOCK_SIZE, Overrides
from paceline_workers.errors import PacelineError, describe

# Not a setting, because Serve logs those.
API_KEY_VARIABLE = "PACELINE_API_KEY"

DRAFTER_OVERRIDES = tuple(f"drafter_{name}" for name in Overrides._fields)

FRONTEND_SETTINGS = (
    "chat_template",
    "default_chat_template_kwargs",
    "parse_special_tokens",
    "generation_config",
    "override_generation_config",
)
ENGINE_SETTINGS = (
    "revision",
    *FRONTEND_SETTINGS,
    "drafter",
    "speculative_config",
    *DRAFTER_OVERRIDES,
    "dtype",
    "quantization",
    "drafter_quantization",
    "max_model_len",
    "rope_scaling",
    "max_num_seqs",
    "max_num_batched_tokens",
    "activation_dtype",
    "kv_cache_dtype",
    "kv_cache_memory_bytes",
    "enable_prefix_caching",
    "gpu_memory_utilization",
    "enforce_eager",
    "attention_backend",
    "deterministic",
    "cpu_threads",
    "tensor_parallel_size",
)
_IN_JSON: Mapping[str, Any] = {
    "speculative_config": SpeculativeConfig,
    "rope_scaling": dict,
    "default_chat_template_kwargs": dict,
    "override_generation_config": dict,
}
_HOST = r"([\w.-]+|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?"
_COLLECTOR = rf"https?://{_HOST}(/[!-~]*)?|grpcs?://{_HOST}/?"
_DRAFTER_POOL = ("drafters", "max_drafters", "drafter_gpus", "drafter_nodes", "draft_ahead")

DType = Literal["auto", "float32", "bfloat16", "float16"]
Quantization = Literal["auto", "none", "q8_0"]
KVCacheDType = Literal["auto", "int8", "fp8"]
AttentionBackend = Literal["auto", "triton", "flash"]
LogFormat = Literal["text", "json"]
Placement = Literal["auto", "split", "colocated"]
Origin = Annotated[str, Field(pattern=r"^(\*|[a-z][\w+.-]*://[^/\s]+)$")]
Label = Annotated[str, Field(pattern=r"^[\w./-]+=[\w.-]+$")]
Taps = Annotated[
    str,
    Field(pattern=r"^[0-9]{1,4}(, ?[0-9]{1,4}){0,63}$"),
    BeforeValidator(lambda v: ",".join(map(str, v)) if isinstance(v, list | tuple) else v),
]


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    model: str | None = Field(
        None,
        min_length=1,
        description="The model to serve: a Hugging Face hub id, a folder, a .gguf file or "
        "REPO:Q4_K_M. Default: Qwen3-4B on a GPU with 20 GiB or more, otherwise "
        "SmolLM2-135M-Instruct.",
    )
    revision: Revision | None = Field(
        None, description="The branch, tag or commit to fetch from the hub. Default: main."
    )
    served_model_name: str | list[str] | None = Field(
        None,
        description="The model's name in the API. Repeat the option for several; a config file "
        "takes a list. Replies carry the first. Default: the model as you named it.",
    )
    lora_modules: list[str] | None = Field(
        None,
        description="A LoRA adapter to serve beside the model, as NAME=PATH. PATH is a folder or a "
        "hub id that PEFT saved, and requests give NAME as their model. Repeat the option for "
        "several; a config file takes a list.",
    )
    chat_template: str | None = Field(
        None,
        min_length=1,
        description="A Jinja chat template, as a file or as text. Default: the model's own.",
    )
    default_chat_template_kwargs: str | None = Field(
        None,
        description="A JSON object of variables for the chat template, which a request's "
        "chat_template_kwargs replace. A config file takes a mapping.",
    )
    generation_config: Literal["auto", "vllm"] = Field(
        "auto",
        description="Where the defaults for sampling come from: the model's files (auto), or the "
        "API alone (vllm).",
    )
    override_generation_config: str | None = Field(
        None,
        description="A JSON object of other defaults for temperature, top_p, top_k, min_p and "
        "repetition_penalty. A config file takes a mapping.",
    )
    parse_special_tokens: bool = Field(
        False,
        description="Read text such as <|im_end|> in a chat's messages as that special token. "
        "A message or a tool's result can then forge a turn.",
    )
    drafter: str | None = Field(
        None,
        min_length=1,
        description="What drafts tokens: a drafter or a small model (a hub id, a folder or a .gguf "
        "file), mtp (the model's own head), lookup (n-gram matches in the request), default or "
        "none. Append +lookup, or +replies for matches in earlier replies. Default: the first "
        "that works of the model's known drafter, its MTP head, a small sibling and lookup.",
    )
    speculative_config: str | None = Field(
        None,
        description="vLLM's way to name the drafter, as a JSON object with method, model and "
        "num_speculative_tokens. A config file takes a mapping.",
    )
    drafter_mask_token_id: int | None = Field(
        None, ge=0, description="Override the mask token, which fills the positions to be drafted."
    )
    drafter_block_size: int | None = Field(
        None,
        ge=2,
        le=MAX_BLOCK_SIZE,
        description="Override the number of positions in the drafter's block.",
    )
    drafter_first_row: int | None = Field(
        None,
        ge=0,
        le=1,
        description="Override which position of the block gives the first draft token: 0 (that of "
        "the last chosen token) or 1.",
    )
    drafter_rope_theta: float | None = Field(
        None, gt=1, allow_inf_nan=False, description="Override the drafter's RoPE base."
    )
    drafter_window: int | None = Field(
        None, ge=1, lt=2**30, description="Override the drafter's sliding window, or give it one."
    )
    drafter_taps: Taps | None = Field(
        None,
        description="Override the target's layers whose inputs the drafter reads, counted from 0, "
        "as in 2,16,29.",
    )
    learn: str | None = Field(
        None,
        min_length=1,
        description="Train a drafter on this server's replies, and keep both in this folder. It "
        "takes over when it drafts better. Requests with a cache_salt or an adapter are left "
        "out.",
    )
    learn_max_bytes: int = Field(
        4 * 2**30,
        ge=2**26,
        description="The most bytes of replies to keep for learning. The oldest are deleted first.",
    )
    dtype: DType = Field(
        "auto",
        description="The data type of unquantised weights and, by default, of the KV cache. auto "
        "is bfloat16 on a GPU. On a CPU it is float16 with Q8_0 weights, and otherwise float32.",
    )
    quantization: Quantization = Field(
        "auto",
        description="Quantise 16- and 32-bit weights as they load. auto is q8_0 on a CPU if dtype "
        "is also auto, and otherwise none.",
    )
    drafter_quantization: Quantization = Field(
        "auto",
        description="Quantise the drafter and its copy of the LM head. auto follows quantization. "
        "If that is also auto, a GPU uses q8_0 unless dtype is float32.",
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="The context length: the most tokens in a prompt and its output together. "
        "Default: the model's limit, or the longest that fits in memory.",
    )
    rope_scaling: str | None = Field(
        None,
        description="A JSON object to use as rope_scaling in the model's config.json, such as "
        "YaRN's for a longer context. A config file takes a mapping.",
    )
    max_num_seqs: int = Field(
        64, ge=1, description="The most requests that one target replica runs at once."
    )
    max_queued_requests: int = Field(
        256,
        ge=0,
        description="The most requests that may wait at one target replica. Further requests get "
        "HTTP 429.",
    )
    max_num_batched_tokens: int | None = Field(
        None,
        ge=1,
        description="The most prompt tokens in one step. Longer prompts are prefilled in chunks. "
        "Default: 192 on a CPU, 2048 on a GPU.",
    )
    activation_dtype: Literal["auto", "int8"] = Field(
        "auto",
        description="On a CPU, what quantised weights are multiplied by. auto is 16-bit integers, "
        "or floats with dtype float32. int8 rounds as llama.cpp does, and is faster with "
        "AVX-512 VNNI.",
    )
    kv_cache_dtype: KVCacheDType = Field(
        "auto",
        description="The precision of the target's and the drafter's KV caches. auto follows "
        "dtype. int8 and fp8 (E4M3) hold nearly twice the tokens of a 16-bit cache.",
    )
    kv_cache_memory_bytes: int | None = Field(
        None,
        ge=1,
        description="The size of each target replica's KV cache, in bytes. Default: worked out "
        "from the memory available.",
    )
    enable_prefix_caching: bool = Field(
        True, description="Reuse the KV cache between prompts that start with the same tokens."
    )
    gpu_memory_utilization: float | None = Field(
        None,
        gt=0,
        le=1,
        description="The fraction of its share of a GPU's memory that an engine may fill. "
        "Default: all but 1.5 GiB, kept between 0.9 and 0.95.",
    )
    enforce_eager: bool = Field(False, description="Do not use CUDA graphs.")
    attention_backend: AttentionBackend = Field(
        "auto",
        description="The attention kernels on a GPU. auto uses Triton, and FlashAttention for "
        "prompts if it is installed.",
    )
    deterministic: bool = Field(
        False,
        description="Make logits independent of the batch on a GPU, so that neither load nor "
        "drafts can change the text. The native CPU kernels always are.",
    )
    cpu_threads: int | None = Field(
        None,
        ge=1,
        le=64,
        description="The number of threads for each engine on a CPU. Default: one for each core, "
        "up to 16.",
    )
    tensor_parallel_size: int = Field(
        1,
        ge=1,
        le=64,
        description="The number of processes (ranks) that one target is sharded over. Each takes "
        "its own GPU, if there are GPUs.",
    )
    placement: Placement = Field(
        "auto",
        description="Where the drafter runs: in replicas of its own (split) or inside each target "
        "replica (colocated). auto colocates if the two would share a GPU, unless another setting "
        "asks for drafter replicas.",
    )
    targets: int = Field(1, ge=1, description="The number of target replicas.")
    drafters: int | None = Field(
        None, ge=1, description="The number of drafter replicas, with split placement. Default: 1."
    )
    max_targets: int | None = Field(
        None, ge=1, description="Autoscale the target replicas up to this number."
    )
    max_drafters: int | None = Field(
        None, ge=1, description="Autoscale the drafter replicas up to this number."
    )
    max_ingresses: int = Field(
        1, ge=1, description="Autoscale the ingress (HTTP front end) replicas up to this number."
    )
    streams_per_ingress: int = Field(
        256,
        ge=1,
        description="The number of open streams at which autoscaling counts an ingress replica as "
        "full.",
    )
    link_features: Literal["auto", "taps", "projected", "q8_0"] = Field(
        "auto",
        description="What a target stores and sends to a split drafter: its hidden states, their "
        "projection by the drafter, or that in 8 bits. auto is q8_0 where it can be on GPUs, "
        "unless dtype is float32, and otherwise taps.",
    )
    draft_ahead: int | None = Field(
        None,
        ge=0,
        le=8,
        description="While a lone request's draft is verified, a split small model drafts on from "
        "this many of the likeliest verdicts. Default: 4 if it has a GPU of its own, or else 0.",
    )
    drafter_utilization: float = Field(
        0.8,
        gt=0,
        le=1,
        description="The fraction of time spent drafting at which autoscaling counts a drafter "
        "replica as full.",
    )
    upscale_delay_s: float = Field(
        5, ge=0, le=1e6, description="Seconds of high load before autoscaling adds a replica."
    )
    downscale_delay_s: float = Field(
        300, ge=0, le=1e6, description="Seconds of low load before autoscaling removes a replica."
    )
    target_gpus: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The fraction of a GPU to reserve for each rank of a target; 0 runs it on the "
        "CPU. Default: worked out from the GPUs present.",
    )
    drafter_gpus: float | None = Field(
        None,
        ge=0,
        le=1,
        description="The fraction of a GPU to reserve for each drafter replica; 0 runs it on the "
        "CPU. Default: worked out from the GPUs present.",
    )
    target_nodes: Label | None = Field(
        None, description="Run targets only on Ray nodes with this label, such as pool=targets."
    )
    drafter_nodes: Label | None = Field(
        None, description="Run drafters only on Ray nodes with this label."
    )
    ingress_nodes: Label | None = Field(
        None, description="Run the ingress and the router only on Ray nodes with this label."
    )
    allowed_origins: list[Origin] | None = Field(
        None,
        description="An origin whose web pages may call the API (CORS), or * for all. Repeat the "
        "option for several; a config file takes a list. Default: none.",
    )
    strict_requests: bool = Field(
        False,
        description="On the Anthropic and Responses routes, refuse the unknown fields and hosted "
        "tools that are otherwise skipped.",
    )
    response_store_bytes: int = Field(
        2**27,
        ge=0,
        description="The memory in which each ingress replica keeps replies of the Responses API, "
        "for previous_response_id and item references. 0 keeps none.",
    )
    api_keys: str | None = Field(
        None,
        min_length=1,
        description="A YAML file of named API keys, each with its own limits, priority and cache. "
        "It is read again when it changes.",
    )
    enable_log_requests: bool = Field(False, description="Log the text of each prompt.")
    log_format: LogFormat = Field("text", description="With json, each log line is one object.")
    otlp_traces_endpoint: str | None = Field(
        None,
        description="The OpenTelemetry collector that spans go to, such as http://host:4318 or "
        "grpc://host:4317. Default: none are sent.",
    )

    @model_validator(mode="before")
    @classmethod
    def _check_names(cls, values: Any) -> Any:
        if isinstance(values, Mapping):
            if "api_key" in values:
                raise ValueError(f"Serve logs its arguments, so set {API_KEY_VARIABLE} instead")
            return translate(values, CHOICES)
        return values

    @field_validator("served_model_name")
    @classmethod
    def _check_served_names(cls, names: Any) -> Any:
        if names is not None and not (names and all(names)):
            raise ValueError("a name cannot be empty")
        return names[0] if isinstance(names, list) and len(names) == 1 else names

    @field_validator("lora_modules")
    @classmethod
    def _check_adapters(cls, modules: list[str] | None) -> list[str] | None:
        names = set()
        for module in modules or ():
            name, _, path = module.partition("=")
            if not (name and path and name.isprintable() and name == name.strip()):
                raise ValueError(f"{module!r} is not of the form NAME=PATH")
            if name in names:
                raise ValueError(f"two adapters are named {name!r}")
            names.add(name)
        return modules

    @field_validator("otlp_traces_endpoint")
    @classmethod
    def _check_endpoint(cls, url: str | None) -> str | None:
        if url is not None and not re.fullmatch(_COLLECTOR, url):
            raise ValueError(
                "give a URL such as http://host:4318, or with https, grpc or grpcs. "
                "Credentials go in OTEL_EXPORTER_OTLP_TRACES_HEADERS"
            )
        return url

    @field_validator(*_IN_JSON, mode="before")
    @classmethod
    def _check_json(cls, given: Any, info: ValidationInfo) -> Any:
        if given is None:
            return None
        text = given if isinstance(given, str) else json.dumps(given, default=str)
        TypeAdapter(_IN_JSON[str(info.field_name)]).validate_json(text)
        return text

    @model_validator(mode="after")
    def _check_drafter(self) -> Self:
        if self.drafter and self.speculative_config:
            raise ValueError("drafter and speculative_config both name the drafter: give one")
        return self

    @model_validator(mode="after")
    def _check_kernels(self) -> Self:
        if self.deterministic and self.attention_backend == "flash":
            raise ValueError(
                "FlashAttention's sums depend on the batch, so deterministic needs "
                "attention_backend triton or auto"
            )
        if self.kv_cache_dtype != "auto" and self.attention_backend == "flash":
            raise ValueError(
                f"FlashAttention cannot read the cache's scales, so kv_cache_dtype "
                f"{self.kv_cache_dtype} needs attention_backend triton or auto"
            )
        return self

    @model_validator(mode="after")
    def _check_learning(self) -> Self:
        if self.learn and self.drafter == "none":
            raise ValueError("learn is set, but drafter is none: start from lookup instead")
        if (
            not self.learn
            and self.learn_max_bytes != Settings.model_fields["learn_max_bytes"].default
        ):
            raise ValueError("learn_max_bytes is set, but learn is not")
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
    def speculative(self) -> SpeculativeConfig | None:
        text = self.speculative_config
        return SpeculativeConfig.model_validate_json(text) if text else None

    @property
    def adapters(self) -> dict[str, str]:
        return dict(module.split("=", 1) for module in self.lora_modules or ())

    @property
    def overrides(self) -> Overrides:
        given = Overrides(*(getattr(self, name) for name in DRAFTER_OVERRIDES))
        taps = tuple(map(int, self.drafter_taps.split(","))) if self.drafter_taps else None
        return given._replace(taps=taps)

    @property
    def may_colocate(self) -> bool:
        """Whether the placement is left open, and no setting is about drafter replicas."""
        names = (*_DRAFTER_POOL, "drafter_utilization", "link_features", "placement")
        return all(getattr(self, name) == Settings.model_fields[name].default for name in names)

    @property
    def thin_link(self) -> bool:
        """Whether targets apply the drafter's projection. `placed` decides `auto`."""
        return self.link_features in ("projected", "q8_0")

    @property
    def drafter_replicas(self) -> int:
        return 0 if self.placement == "colocated" or self.drafter == "none" else self.drafters or 1


CHOICES = {
    name: get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    for name, field in Settings.model_fields.items()
}


def read_settings(values: Mapping[str, Any]) -> Settings:
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        raise PacelineError(describe(error)) from None


def unknown(name: object, valid: Iterable[str], kind: str) -> str:
    (nearest,) = difflib.get_close_matches(str(name), list(valid), n=1, cutoff=0)
    return f"{name!r} is not {kind}; the nearest is {nearest!r}"
