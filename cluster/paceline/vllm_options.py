"""vLLM's options, in Paceline's terms. Each is honoured, noted as needless, or refused."""

import difflib
import json
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from functools import cache
from typing import Any

logger = logging.getLogger(__name__)

Own = Mapping[str, Collection[str]]
"""The options that a command or a file takes, each with its choices if it has any."""

_RENAMED = {
    "asc": "max_ingresses",
    "api_server_count": "max_ingresses",
    "dp": "targets",
    "data_parallel_size": "targets",
    "dcp": "decode_context_parallel_size",
    "device_memory_utilization": "gpu_memory_utilization",
    "ep": "enable_expert_parallel",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "sc": "speculative_config",
    "tp": "tensor_parallel_size",
    "spec_method": "speculative_config.method",
    "spec_model": "speculative_config.model",
    "spec_tokens": "speculative_config.num_speculative_tokens",
    "speculative_model": "speculative_config.model",
    "num_speculative_tokens": "speculative_config.num_speculative_tokens",
    "ngram_prompt_lookup_min": "speculative_config.prompt_lookup_min",
    "ngram_prompt_lookup_max": "speculative_config.prompt_lookup_max",
}
_RESPELT = {
    "dtype": {"half": "float16", "float": "float32"},
    "attention_backend": {"flash_attn": "flash", "triton_attn": "triton"},
    "kv_cache_dtype": {"fp8_e4m3": "fp8"},
    "generation_config": {},
    "quantization": {},
}
_AS_STORED = r"(auto_)?(awq|gptq)(_marlin)?|compressed-tensors|gguf|modelopt(_fp4)?|mxfp4"
_SIZES = ("max_model_len", "max_num_batched_tokens", "kv_cache_memory_bytes")

ON, OFF, ANY = "true", "false", ".*"
# The values with which an option asks for what Paceline does anyway, and what that is.
_NEEDLESS = {
    name: (values, fact)
    for names, values, fact in (
        ("enable_chunked_prefill", ON, "long prompts are always prefilled in chunks"),
        ("enable_prompt_tokens_details", ON, "usage always counts cached tokens"),
        ("enable_request_id_headers", ON, "a reply always carries its request's id"),
        ("enable_auto_tool_choice enable_reasoning", ON, "calls and reasoning are always parsed"),
        ("tool_call_parser reasoning_parser", ANY, "the chat template decides the syntax"),
        ("chat_template_content_format", "auto|string", "a template is always given strings"),
        ("guided_decoding_backend", "auto|guidance", "grammars always run on llguidance"),
        ("scheduling_policy", "fcfs|priority", "requests go by their priority, then in order"),
        ("enable_lora", f"{ON}|{OFF}", "lora_modules is enough"),
        ("max_loras max_cpu_loras max_lora_rank", ANY, "every adapter is loaded, at its own rank"),
        ("trust_remote_code", f"{ON}|{OFF}", "a model's code is never run"),
        ("language_model_only", ON, "only the language model is loaded"),
        ("runner task", "auto|generate", "models only generate text"),
        ("load_format", "auto|safetensors|gguf", "the files decide the format"),
        ("tokenizer_mode config_format", "auto|hf", "the model's own files are read"),
        ("device model_impl", "auto", "auto is the only choice"),
        ("block_size", "16", "a page is always 16 positions"),
        ("swap_space", ANY, "a preempted request is computed again, never swapped"),
        ("cpu_offload_gb", r"0(\.0)?", "weights are never offloaded"),
        ("distributed_executor_backend", "mp|ray|uni", "Paceline starts its own ranks"),
        ("data_parallel_backend", "mp|ray", "replicas always run on Ray"),
        ("pipeline_parallel_size nnodes", "1", "a target's layers stay together, on one node"),
        ("decode_context_parallel_size", "1", "a context is never split"),
        ("enable_expert_parallel", OFF, "experts are split only by tensor_parallel_size"),
        ("disable_custom_all_reduce", ON, "ranks always sum through NCCL or gloo"),
        ("max_logprobs", "20", "a request may always ask for 20"),
        ("disable_log_stats", ON, "statistics are only in /metrics"),
        ("disable_uvicorn_access_log", ON, "there is no HTTP access log"),
    )
    for name in names.split()
}
_ADVICE = {
    name: advice
    for names, advice in (
        ("seed", "send a seed with each request"),
        ("download_dir", "set HF_HUB_CACHE"),
        ("hf_token", "set HF_TOKEN"),
        ("tokenizer tokenizer_revision", "the tokenizer is always the model's own"),
        ("limit_mm_per_prompt mm_processor_kwargs", "only text is served"),
        ("max_num_queued_reqs", "max_queued_requests limits each target's queue"),
    )
    for name in names.split()
}
_FOLLOWS = {"tokenizer": "model", "tokenizer_revision": "revision"}
_SWITCHES = {name for name, (values, _) in _NEEDLESS.items() if {ON, OFF} & {*values.split("|")}}


def name_of(key: object) -> str:
    """From a flag or a key. What follows a dot is a key within the option's JSON."""
    name, dot, inner = str(key).lstrip("-").partition(".")
    name = name.replace("-", "_")
    return _RENAMED.get(name, name) + dot + inner


def switch_of(key: object, own: Collection[str]) -> tuple[str, bool] | None:
    """The option that `--no-enable-x` or `--disable-x` turns off, or that a needless one is."""
    name = name_of(key)
    if name in own:
        return None
    if name in _SWITCHES:
        return name, True
    opposite = re.sub("^disable_", "enable_", name).removeprefix("no_")
    return (opposite, False) if opposite in own or opposite in _SWITCHES else None


def translate(given: Mapping[Any, Any], own: Own) -> dict[str, Any]:
    """Keys may be flags. All that cannot be honoured are named in one error."""
    values, refused = dict[str, Any](), defaultdict[str, list[str]](list)
    named = {name_of(key): value for key, value in given.items()}
    for key, value in given.items():
        name = name_of(key)
        if (switch := switch_of(key, own)) and not switch[1]:
            name, value = switch[0], str(value).lower() != ON
        try:
            if name in own or name.partition(".")[0] in {*own, "hf_overrides"}:
                for path, each in _respelt(str(key), name, value, own):
                    _put(values, path, each)
            elif name not in _FOLLOWS or value != named.get(_FOLLOWS[name]):
                _pass_over(str(key), name, value, own)
        except ValueError as reason:
            refused[str(reason)].append(repr(key))
    if refused:
        faults = (", ".join(keys) + reason for reason, keys in refused.items())
        raise ValueError(". ".join(faults))
    return values


def _respelt(key: str, name: str, value: Any, own: Own) -> Iterator[tuple[str, Any]]:
    text = str(value).lower()
    if name.startswith("hf_overrides"):
        yield from _rope_scaling(name, _parsed(value), own)
    elif "." in name:
        yield name, _parsed(value)
    elif name == "quantization" and re.fullmatch(_AS_STORED, text):
        _note(f"{key} {text}", "a checkpoint runs in the format that it is stored in")
    elif name in _RESPELT:
        if (text := "auto" if value is None else _RESPELT[name].get(text, text)) not in own[name]:
            raise ValueError(f": the choices are {', '.join(own[name])}")
        yield name, text
    elif name in _SIZES:
        yield name, None if name == "max_model_len" and text in ("auto", "-1") else _size(value)
    elif name in ("allowed_origins", "lora_modules") and value is not None:
        yield name, list(_listed(value))
    else:
        yield name, value


def _size(value: Any) -> Any:
    """As in vLLM, 4k is 4,000 and 4K is 4,096."""
    if match := re.fullmatch(r"(\d{1,9}(?:\.\d{1,9})?)([kmgt])", str(value), re.I | re.A):
        base = 1024 if match[2].isupper() else 1000
        return int(Decimal(match[1]) * base ** ("kmgt".index(match[2].lower()) + 1))
    return value


def _listed(value: Any) -> Iterator[Any]:
    """Origins may come as a JSON list, and an adapter as a JSON object."""
    for each in value if isinstance(value, list | tuple) else [value]:
        match _parsed(each):
            case [*items]:
                yield from items
            case {"name": name, "path": path}:
                yield f"{name}={path}"
            case _:
                yield each


def _rope_scaling(path: str, value: Any, own: Own) -> Iterator[tuple[str, Any]]:
    rope = re.match(r"hf_overrides(\.text_config)?\.rope_(scaling|parameters)\b", path)
    if rope and "rope_scaling" in own:
        yield "rope_scaling" + path[rope.end() :], value
    elif isinstance(value, dict) and path.count(".") < 2:
        for key, inner in value.items():
            yield from _rope_scaling(f"{path}.{key}", inner, own)
    else:
        raise ValueError(": only rope_scaling can be overridden")


def _parsed(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _put(values: dict[str, Any], path: str, value: Any) -> None:
    name, _, inner = path.partition(".")
    if inner and isinstance(values.get(name, {}), dict):
        values[name] = dict(values.get(name, {}))
        _put(values[name], inner, value)
    elif name in values:
        raise ValueError(f": {name} is given twice")
    else:
        values[name] = value


def _pass_over(key: str, name: str, value: Any, own: Own) -> None:
    if name in _NEEDLESS:
        allowed, fact = _NEEDLESS[name]
        if value is not None and not re.fullmatch(allowed, str(value).lower()):
            raise ValueError(f": {fact}")
        _note(key, fact)
    elif name in _ADVICE:
        raise ValueError(f": {_ADVICE[name]}")
    elif near := difflib.get_close_matches(name, [*own], n=1, cutoff=0.8):
        flag = "--" + near[0].replace("_", "-")
        kind, nearest = ("an option", flag) if key.startswith("-") else ("a setting", near[0])
        raise ValueError(f" is not {kind}; the nearest is {nearest!r}")
    else:
        raise ValueError(": unknown, or not supported here")


@cache  # Settings are read several times on their way to a replica.
def _note(key: str, fact: str) -> None:
    logger.warning("%s is not needed: %s", key, fact)
