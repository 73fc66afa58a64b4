"""Drafters in llama.cpp's GGUF layout, read and written from the same tables."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import gguf
from gguf import GGMLQuantizationType as Type

from paceline_workers.checkpoints.drafter import (
    CONFIDENCE,
    MARKOV_IN,
    MARKOV_OUT,
    DrafterCheckpoint,
    DrafterConfig,
)
from paceline_workers.checkpoints.stack import parse, read_stack
from paceline_workers.checkpoints.weights import Stored, Weights
from paceline_workers.errors import PacelineError

if TYPE_CHECKING:
    from torch import Tensor

_ARCHITECTURE = "dflash"
_MASK_KEY = "tokenizer.ggml.mask_token_id"
# Our one addition to the layout. Files without it are llama.cpp's own, and read as version 1.
_VERSION_KEY, _VERSION = "paceline.format_version", 1

_MODULES = {
    "fc": "fc",
    "hidden_norm": "enc.output_norm",
    "norm": "output_norm",
    "embed_tokens": "token_embd",
    "lm_head": "output",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    CONFIDENCE: "conf_proj",
}
_LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}
_STACK_KEYS = {
    "hidden_size": "embedding_length",
    "intermediate_size": "feed_forward_length",
    "num_hidden_layers": "block_count",
    "num_attention_heads": "attention.head_count",
    "num_key_value_heads": "attention.head_count_kv",
    "head_dim": "attention.key_length",
    "max_position_embeddings": "context_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
}
_SCALING_KEYS = {
    "rope_type": "rope.scaling.type",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}
_OPTIONAL_KEYS = {
    "input_embedding_scale": "embedding_scale",
    "output_multiplier": "logit_scale",
    "final_logit_softcapping": "final_logit_softcapping",
}


def _gguf_names(layers: int) -> dict[str, str]:
    modules = _MODULES | {
        f"layers.{index}.{ours}": f"blk.{index}.{theirs}"
        for index in range(layers)
        for ours, theirs in _LAYER_MODULES.items()
    }
    return {"d2t": "d2t"} | {
        f"{ours}.{part}": f"{theirs}.{part}"
        for ours, theirs in modules.items()
        for part in ("weight", "bias")
    }


def read_gguf(path: Path) -> DrafterCheckpoint:
    try:
        reader = gguf.GGUFReader(path)
    except (OSError, ValueError, IndexError, KeyError) as error:
        raise PacelineError(f"{path} is not a whole GGUF file: {error}") from None
    keys = _Keys(path, reader)
    stack = {ours: keys.require(theirs) for ours, theirs in _STACK_KEYS.items()}
    scaling = {ours: keys[theirs] for ours, theirs in _SCALING_KEYS.items() if theirs in keys}
    if keys.get("rope.dimension_count", stack["head_dim"]) != stack["head_dim"]:
        raise PacelineError(f"{path} rotates only part of each head, which Paceline cannot run")

    names = _gguf_names(stack["num_hidden_layers"])
    ours = {theirs: name for name, theirs in names.items()}
    stored = {
        ours.get(tensor.name, tensor.name): Stored(
            tensor.name, tuple(map(int, reversed(tensor.shape))), partial(_read, tensor)
        )
        for tensor in reader.tensors
    }
    weights = Weights(path, stored, names.__getitem__)
    stack |= {
        "rope_theta": keys.require("rope.freq_base"),
        "rope_scaling": None if scaling.get("rope_type") == "none" else scaling,
        "attention_bias": "layers.0.self_attn.q_proj.bias" in weights,
    }
    config = {
        "stack": read_stack(stack, path, qk_norm=True),
        "masks": _masks(keys, stack["num_hidden_layers"]),
        "taps": keys.require("target_layers"),
        "block_size": keys.require("block_size"),
        "first_row": 0 if keys.get("sample_from_anchor", MARKOV_IN in weights) else 1,
        "mask_token_id": keys.require(_MASK_KEY),
        **{name: keys.get(key) for name, key in _OPTIONAL_KEYS.items()},
        **_heads(keys, weights, stack["hidden_size"]),
    }
    return DrafterCheckpoint(parse(DrafterConfig, config, path), weights)


class _Keys(dict[str, Any]):
    """The file's metadata, without the architecture's prefix."""

    def __init__(self, path: Path, reader: gguf.GGUFReader) -> None:
        self.path = path
        wanted = (f"{_ARCHITECTURE}.", "general.architecture", _MASK_KEY, _VERSION_KEY)
        for key, field in reader.fields.items():
            if key.startswith(wanted):
                self[key.removeprefix(f"{_ARCHITECTURE}.")] = field.contents()
        if (found := self.get("general.architecture")) != _ARCHITECTURE:
            raise PacelineError(f"{path}: general.architecture is {found!r}, not {_ARCHITECTURE!r}")
        if self.get(_VERSION_KEY, _VERSION) != _VERSION:
            raise PacelineError(
                f"{path} is of format version {self[_VERSION_KEY]}, and this Paceline reads "
                f"version {_VERSION}: upgrade it"
            )

    def require(self, key: str) -> Any:
        if key not in self:
            raise PacelineError(f"{self.path} lacks the key {key}")
        return self[key]


def _masks(keys: _Keys, layers: int) -> list[dict[str, Any]]:
    window = keys.get("attention.sliding_window")
    pattern = keys.get("attention.sliding_window_pattern", [bool(window)] * layers)
    return [
        {
            "causal": keys.get("attention.causal", slides),
            "window": keys.require("attention.sliding_window") if slides else None,
        }
        for slides in pattern
    ]


def _heads(keys: _Keys, weights: Weights, width: int) -> dict[str, Any]:
    """The tensors say which heads there are, and any flag must agree with them."""
    confidence = f"{CONFIDENCE}.weight"
    # Forks of llama.cpp spell the flag `confidence_head`, and use it to mean DSpark as a whole.
    for flag in ("has_confidence_head", "confidence_head"):
        claimed = keys.get(flag)
        covered = [MARKOV_IN, confidence] if claimed or flag == "confidence_head" else [confidence]
        for name in covered:
            if claimed is not None and bool(claimed) != (name in weights):
                raise PacelineError(
                    f"{keys.path}: {_ARCHITECTURE}.{flag} is {bool(claimed)}, but the tensor "
                    f"{weights.spell(name)} is {'absent' if claimed else 'present'}"
                )
    shapes = {name: stored.shape for name, stored in weights.stored.items()}
    return {
        "markov_rank": shapes.get(MARKOV_IN, shapes.get(MARKOV_OUT, (0,)))[-1],
        "enable_confidence_head": confidence in weights,
        "confidence_head_with_markov": shapes.get(confidence) != (1, width),
    }


def _read(tensor: gguf.ReaderTensor) -> Tensor:
    import torch  # Not at the top: checking a file should not cost the import.

    if tensor.tensor_type in (Type.I32, Type.I64):
        return torch.tensor(tensor.data)
    return torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))


def write_gguf(path: Path, config: DrafterConfig, tensors: Mapping[str, Tensor], name: str) -> None:
    """Write a drafter as `paceline train` makes them: plain RoPE, and one mask for all layers."""
    (mask,) = set(config.masks)
    keys = {theirs: getattr(config.stack, ours) for ours, theirs in _STACK_KEYS.items()} | {
        "attention.value_length": config.stack.head_dim,
        "attention.causal": mask.causal,
        "attention.sliding_window": mask.window or 0,
        "attention.sliding_window_pattern": [bool(mask.window)] * len(config.masks),
        "rope.freq_base": config.stack.rope.rope_theta,
        "block_size": config.block_size,
        "target_layers": list(config.taps),
        "sample_from_anchor": config.first_row == 0,
        "has_confidence_head": config.enable_confidence_head,
    }
    writer = gguf.GGUFWriter(path, _ARCHITECTURE)
    writer.add_name(name)
    writer.add_uint32(_VERSION_KEY, _VERSION)
    writer.add_uint32(_MASK_KEY, config.mask_token_id)
    for key, value in keys.items():
        kind = gguf.GGUFValueType.get_type(value)
        unsigned = gguf.GGUFValueType.UINT32 if kind == gguf.GGUFValueType.INT32 else kind
        writer.add_key_value(f"{_ARCHITECTURE}.{key}", value, unsigned)

    names = _gguf_names(config.stack.num_hidden_layers)
    for ours, tensor in tensors.items():
        data = tensor.detach().cpu().numpy()
        if data.ndim == 2 and len(data) > 1 and data.shape[1] % 32 == 0:
            # The Markov table has a row for every token and would be half of the file in Q8_0.
            precision = Type.Q4_0 if ours == MARKOV_IN else Type.Q8_0
            writer.add_tensor(names[ours], gguf.quantize(data, precision), raw_dtype=precision)
        else:
            writer.add_tensor(names[ours], data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
