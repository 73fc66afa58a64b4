"""Targets at their published dimensions, without their weights."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch

from paceline_workers.checkpoints.stack import HEAD
from paceline_workers.checkpoints.targets.config import TargetCheckpoint, TargetConfig
from paceline_workers.checkpoints.targets.families import FAMILIES
from paceline_workers.checkpoints.weights import Stored, Weights

_QWEN3_6 = {
    "vocab_size": 248_320,
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_conv_kernel_dim": 4,
    "rope_theta": 1e7,
    "max_position_embeddings": 262_144,
}
_EXPERTS = {
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
}
PUBLISHED: dict[str, dict[str, Any]] = {
    "Qwen3-8B": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 4096,
        "intermediate_size": 12_288,
        "num_hidden_layers": 36,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "rope_theta": 1e6,
        "max_position_embeddings": 40_960,
    },
    "Qwen3.6-27B": {
        **_QWEN3_6,
        "model_type": "qwen3_5",
        "hidden_size": 5120,
        "intermediate_size": 17_408,
        "num_hidden_layers": 64,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "Qwen3.6-35B-A3B": {
        **_QWEN3_6,
        **_EXPERTS,
        "model_type": "qwen3_5_moe",
        "hidden_size": 2048,
        "num_hidden_layers": 40,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
    },
    "Laguna-XS.2": {
        **_EXPERTS,
        "model_type": "laguna",
        "vocab_size": 100_352,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 40,
        "layer_types": ["full_attention", *["sliding_attention"] * 3] * 10,
        "sliding_window": 512,
        "num_attention_heads": 48,
        "num_attention_heads_per_layer": [48, 64, 64, 64] * 10,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "moe_routed_scaling_factor": 2.5,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "sliding_attention": {"rope_theta": 1e4},
            "full_attention": {
                "rope_type": "yarn",
                "rope_theta": 5e5,
                "partial_rotary_factor": 0.5,
                "factor": 64,
                "original_max_position_embeddings": 4096,
                "beta_fast": 64,
            },
        },
    },
    "gemma-4-26B-A4B": {
        "model_type": "gemma4",
        "vocab_size": 262_144,
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_hidden_layers": 30,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "sliding_window": 1024,
        "final_logit_softcapping": 30.0,
        "max_position_embeddings": 262_144,
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "quantization_config": {"quant_method": "mxfp4"},
        "vocab_size": 201_088,
        "hidden_size": 2880,
        "intermediate_size": 2880,
        "num_hidden_layers": 24,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "num_local_experts": 32,
        "num_experts_per_tok": 4,
        "max_position_embeddings": 131_072,
        "rope_scaling": {
            "rope_type": "yarn",
            "factor": 32,
            "original_max_position_embeddings": 4096,
            "truncate": False,
        },
    },
}


def shapes_only(keys: Mapping[str, Any]) -> TargetCheckpoint:
    """From config.json's keys. Every tensor is on the meta device."""
    kind, source = keys["model_type"], Path(keys["model_type"])
    stack = FAMILIES[kind](keys, source).stack
    config = TargetConfig(source, kind, stack, keys["vocab_size"], HEAD, frozenset())
    stored = {
        name: Stored(name, shape, "F32", partial(torch.empty, shape, device="meta"))
        for name, shape in config.shapes().items()
    }
    return TargetCheckpoint(config, Weights(source, stored))
