"""Targets in GGUF, as llama.cpp's converter writes them."""

import re
from pathlib import Path
from typing import Any

from paceline_workers.checkpoints import gguf_names
from paceline_workers.checkpoints.backbone import MAX_LAYERS
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, MLP_PARTS
from paceline_workers.checkpoints.targets.config import (
    TargetCheckpoint,
    TargetConfig,
    head_name,
    not_a_target,
)
from paceline_workers.checkpoints.targets.families import FAMILIES, Family
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

_TENSORS = gguf_names.TENSORS | {
    "blk.#.attn_qkv": "layers.#.self_attn.qkv_proj",
    "blk.#.ffn_gate_inp": "layers.#.mlp.gate",
    "blk.#.ffn_gate_inp_shexp": "layers.#.mlp.shared_expert_gate",
    **{f"blk.#.ffn_{p}_exps": f"layers.#.mlp.experts.{p}_proj" for p in (*MLP_PARTS, "gate_up")},
    **{f"blk.#.ffn_{p}_shexp": f"layers.#.mlp.shared_expert.{p}_proj" for p in MLP_PARTS},
}


def read(path: Path) -> TargetCheckpoint:
    file = GgufFile(path)
    if gguf_names.holds_drafter(file):
        raise not_a_target(file.path)
    config, family, weights = read_tensors(file)
    _drop_blocks(weights, range(len(config.stack.layers), file.require("block_count", int)))
    family.convert_gguf(weights)
    return TargetCheckpoint(config, weights)


def read_tensors(file: GgufFile) -> tuple[TargetConfig, Family, Weights]:
    """Renamed but not yet converted, and with those of any MTP head."""
    architecture = _model_type(file)
    kind = FAMILIES[architecture]
    weights = gguf_names.read_weights(file, {**_TENSORS, **kind.gguf_names})
    biased = "layers.0.self_attn.o_proj.bias" in weights
    family = kind(_read_keys(file, kind) | {"attention_bias": biased}, file.path)
    stack = family.stack
    mtp = kind.mtp and f"blk.{len(stack.layers)}.nextn.eh_proj.weight" in weights
    ids = (file.get(f"tokenizer.ggml.{name}_token_id", int, -1) for name in ("eos", "eot", "eom"))
    ends = frozenset(ids) - {-1}
    vocab_size, head = weights.size(EMBEDDING, 0), head_name(tied=HEAD not in weights)
    suppressed = frozenset(file.get("tokenizer.ggml.suppress_tokens", list[int], ()))
    config = TargetConfig(file.path, architecture, stack, vocab_size, head, ends, mtp, suppressed)
    return config, family, weights


def _model_type(file: GgufFile) -> str:
    for model_type, family in FAMILIES.items():
        if family.reads(file):
            return model_type
    known = dict.fromkeys(family.gguf_architecture for family in FAMILIES.values())
    raise PacelineError(
        f"{file.path}: the architecture {file.architecture!r} is not supported. "
        f"Use a model of one of these: {', '.join(filter(None, known))}"
    )


def _read_keys(file: GgufFile, family: type[Family]) -> dict[str, Any]:
    """The config.json that the file was converted from."""
    listed = isinstance(file.require("attention.head_count", object), list)
    heads = file.require("attention.head_count", list[int]) if listed else None
    count = (
        max(heads, default=0) if heads is not None else file.require("attention.head_count", int)
    )
    config = gguf_names.read_backbone(file, count)
    config["num_attention_heads_per_layer"] = heads
    # The last blocks may be an MTP head, which is a drafter.
    config["num_hidden_layers"] -= file.get("nextn_predict_layers", int, 0)
    layers = range(min(config["num_hidden_layers"], MAX_LAYERS))
    if family.experts is not None:
        config |= {
            "num_experts": file.require("expert_count", int),
            "num_experts_per_tok": file.require("expert_used_count", int),
            "moe_intermediate_size": file.get("expert_feed_forward_length", int, None),
            "shared_expert_intermediate_size": file.get(
                "expert_shared_feed_forward_length", int, 0
            ),
            "norm_topk_prob": file.get("expert_weights_norm", bool, True),
            "moe_routed_scaling_factor": file.get("expert_weights_scale", float, 1.0),
        }
    return {**config, **family.gguf_keys(file, config, layers)}


def _drop_blocks(weights: Weights, blocks: range) -> None:
    def rule(name: str) -> str | None:
        match = re.match(r"(?:layers|blk)\.(\d+)\.", name)
        return None if match and int(match[1]) in blocks else name

    weights.rename(rule)
