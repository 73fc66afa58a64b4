"""Targets in GGUF, as llama.cpp's converter writes them."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from paceline_workers.checkpoints import gguf_names
from paceline_workers.checkpoints.backbone import MAX_LAYERS
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.stack import EMBEDDING, HEAD, MLP_PARTS, Attention, Stack
from paceline_workers.checkpoints.targets.architectures import read_stack
from paceline_workers.checkpoints.targets.config import (
    TargetCheckpoint,
    TargetConfig,
    head_name,
    not_a_target,
)
from paceline_workers.checkpoints.targets.merged import split_merged
from paceline_workers.checkpoints.weights import Weights
from paceline_workers.errors import PacelineError

_ARCHITECTURES = {
    "llama": "llama",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5",
    "qwen35moe": "qwen3_5_moe",
    "laguna": "laguna",
}
_TENSORS = gguf_names.TENSORS | {
    "blk.#.attn_qkv": "layers.#.self_attn.qkv_proj",
    "blk.#.ffn_gate_inp": "layers.#.mlp.gate",
    "blk.#.ffn_gate_inp_shexp": "layers.#.mlp.shared_expert_gate",
    "blk.#.exp_probs_b.bias": "layers.#.mlp.gate.e_score_correction_bias",
    **{f"blk.#.ffn_{p}_exps": f"layers.#.mlp.experts.{p}_proj" for p in (*MLP_PARTS, "gate_up")},
    **{f"blk.#.ffn_{p}_shexp": f"layers.#.mlp.shared_expert.{p}_proj" for p in MLP_PARTS},
    **{
        f"blk.#.{theirs}": f"layers.#.linear_attn.{ours}"
        for theirs, ours in {
            "attn_qkv_gate": "in_proj_qkvz",
            "ssm_beta_alpha": "in_proj_ba",
            "ssm_beta": "in_proj_b",
            "ssm_alpha": "in_proj_a",
            "ssm_conv1d": "conv1d",
            "ssm_norm": "norm",
            "ssm_out": "out_proj",
            "ssm_dt.bias": "dt_bias",
            "ssm_a": "decay",
        }.items()
    },
}
# In a recurrent layer, two of attention's names mean something else.
_RECURRENT = {
    "layers.#.self_attn.qkv_proj": "layers.#.linear_attn.in_proj_qkv",
    "layers.#.self_attn.g_proj": "layers.#.linear_attn.in_proj_z",
}


def read(path: Path) -> TargetCheckpoint:
    file = GgufFile(path)
    if file.architecture in gguf_names.DRAFTER_ARCHITECTURES:
        raise not_a_target(file.path)
    if file.architecture not in _ARCHITECTURES:
        raise PacelineError(
            f"{file.path}: the architecture {file.architecture!r} is not supported. "
            f"Use a model of one of these: {', '.join(_ARCHITECTURES)}"
        )
    architecture = _ARCHITECTURES[file.architecture]
    weights = gguf_names.read_weights(file, _TENSORS)
    keys = _read_keys(file) | {"attention_bias": "layers.0.self_attn.o_proj.bias" in weights}
    stack = read_stack(architecture, keys, file.path)
    _name_layers(weights, stack, file.require("block_count", int))
    split_merged(weights, stack)
    if architecture == "llama":
        _separate_rotary_halves(weights, stack)
    ends = (file.get(f"tokenizer.ggml.{name}_token_id", int, -1) for name in ("eos", "eot", "eom"))
    vocab_size, head = weights.size(EMBEDDING, 0), head_name(tied=HEAD not in weights)
    config = TargetConfig(file.path, architecture, stack, vocab_size, head, frozenset(ends) - {-1})
    return TargetCheckpoint(config, weights)


def _read_keys(file: GgufFile) -> dict[str, Any]:
    """The config.json that the file was converted from."""
    listed = isinstance(file.require("attention.head_count", object), list)
    heads = file.require("attention.head_count", list[int]) if listed else None
    count = (
        max(heads, default=0) if heads is not None else file.require("attention.head_count", int)
    )
    config = gguf_names.read_backbone(file, count)
    config["num_attention_heads_per_layer"] = heads
    # The last blocks may be for multi-token prediction, which is not run.
    config["num_hidden_layers"] -= file.get("nextn_predict_layers", int, 0)
    layers = range(min(config["num_hidden_layers"], MAX_LAYERS))
    if file.architecture.endswith(("moe", "laguna")):
        config |= {
            "num_experts": file.require("expert_count", int),
            "num_experts_per_tok": file.require("expert_used_count", int),
            "moe_intermediate_size": file.require("expert_feed_forward_length", int),
            "shared_expert_intermediate_size": file.get(
                "expert_shared_feed_forward_length", int, 0
            ),
            "norm_topk_prob": file.get("expert_weights_norm", bool, True),
            "moe_routed_scaling_factor": file.get("expert_weights_scale", float, 1.0),
        }
    if file.architecture.startswith("qwen35"):
        config |= _read_delta_net(file, layers)
    if file.architecture == "laguna":
        config |= _read_laguna(file, config, layers)
    return config


def _read_delta_net(file: GgufFile, layers: range) -> dict[str, Any]:
    value_heads = file.require("ssm.time_step_rank", int)
    recurrent = file.get("attention.recurrent_layers", list[bool], [])[: len(layers)]
    return {
        "full_attention_interval": file.get("full_attention_interval", int, 4),
        "layer_types": [f"{'linear' if r else 'full'}_attention" for r in recurrent] or None,
        "linear_conv_kernel_dim": file.require("ssm.conv_kernel", int),
        "linear_key_head_dim": file.require("ssm.state_size", int),
        "linear_num_key_heads": file.require("ssm.group_count", int),
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": file.require("ssm.inner_size", int) // max(value_heads, 1),
        "tiled_value_heads": True,
    }


def _read_laguna(file: GgufFile, config: dict[str, Any], layers: range) -> dict[str, Any]:
    if (scoring := file.get("expert_gating_func", int, 2)) != 2:
        raise PacelineError(
            f"{file.path}: laguna.expert_gating_func is {scoring}, but must be 2, for sigmoid"
        )
    head_dim, window = max(config["head_dim"], 1), config["sliding_window"]
    sliding = {
        "rope_theta": window and file.require("rope.freq_base_swa", float),
        "partial_rotary_factor": file.get("rope.dimension_count_swa", int, head_dim) / head_dim,
    }
    gate = file.tensors().get("blk.0.attn_gate.weight")
    return {
        # The file does not give the pattern: every fourth layer is full, from the first.
        "layer_types": [f"{'sliding' if window and i % 4 else 'full'}_attention" for i in layers],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": sliding,
        },
        "mlp_only_layers": list(layers[: file.get("leading_dense_block_count", int, 1)]),
        "gating": gate is None or gate.shape[0] <= config["num_attention_heads"],
    }


def _name_layers(weights: Weights, stack: Stack, blocks: int) -> None:
    def rule(name: str) -> str | None:
        match = re.match(r"(?:layers|blk)\.(\d+)\.", name)
        if not match or (index := int(match[1])) >= blocks:
            return name
        if index >= len(stack.layers):
            return None
        recurrent = not isinstance(stack.layers[index].mixer, Attention)
        return gguf_names.translate(name, _RECURRENT) if recurrent else name

    weights.rename(rule)
    spell, back = weights.spell, gguf_names.inverse(_RECURRENT)
    weights.spell = lambda name: spell(gguf_names.translate(name, back))
    for index in range(len(stack.layers)):
        weights.restore_row(f"layers.{index}.mlp.shared_expert_gate.weight")


def _separate_rotary_halves(weights: Weights, stack: Stack) -> None:
    """The converter interleaves the two halves of each head's queries and keys."""
    for name, shape in stack.shapes().items():
        if re.search(r"\.[qk]_proj\.", name):
            rows = np.arange(shape[0]).reshape(-1, stack.attentions[0].head_dim // 2, 2)
            weights.stored[name] = weights.take(name, shape).pick(rows.mT.flatten(), shape)
