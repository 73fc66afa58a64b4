"""Matrices that checkpoints store merged, and that the layers take apart."""

from itertools import product

import numpy as np

from paceline_workers.checkpoints.stack import Attention, Stack
from paceline_workers.checkpoints.weights import Weights

_MERGES = {
    "mlp.experts.gate_up_proj": ("mlp.experts.gate_proj", "mlp.experts.up_proj"),
    "linear_attn.in_proj_qkvz": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    "linear_attn.in_proj_ba": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
}


def split_merged(weights: Weights, stack: Stack) -> None:
    for index, layer in enumerate(stack.layers):
        at, shapes = f"layers.{index}.", layer.shapes(stack.hidden_size)
        # Qwen3.5 stores each head's gate after its query.
        packed = isinstance(layer.mixer, Attention) and layer.mixer.gate == "sigmoid"
        query = "self_attn.q_proj.weight"
        if packed:
            shapes[query] = (2 * shapes[query][0], stack.hidden_size)
        for (merged, parts), kind in product(_MERGES.items(), ("weight", "bias")):
            if f"{parts[0]}.{kind}" in shapes:
                by_name = {f"{at}{part}.{kind}": shapes[f"{part}.{kind}"] for part in parts}
                weights.split(f"{at}{merged}.{kind}", by_name)
        if packed and isinstance(layer.mixer, Attention):
            both = weights.take(at + query, shapes[query])
            rows = np.arange(both.shape[0]).reshape(-1, 2, layer.mixer.head_dim)
            for side, name in enumerate("qg"):
                part = both.pick(rows[:, side].flatten(), shapes["self_attn.g_proj.weight"])
                weights.stored[f"{at}self_attn.{name}_proj.weight"] = part
