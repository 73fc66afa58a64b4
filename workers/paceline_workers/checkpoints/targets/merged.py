"""Matrices that checkpoints store merged, and that the layers take apart."""

from collections.abc import Mapping
from itertools import product

from paceline_workers.checkpoints.stack import Stack
from paceline_workers.checkpoints.weights import Weights

Merges = Mapping[str, tuple[str, ...]]
"""A merged matrix, and the parts whose rows it holds in turn."""

MERGES = {
    "mlp.experts.gate_up_proj": ("mlp.experts.gate_proj", "mlp.experts.up_proj"),
    "self_attn.qkv_proj": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
}


def split_merged(weights: Weights, stack: Stack, merges: Merges = MERGES) -> None:
    for index, layer in enumerate(stack.layers):
        at, shapes = f"layers.{index}.", layer.shapes(stack.hidden_size)
        for (merged, parts), kind in product(merges.items(), ("weight", "bias")):
            if all(f"{part}.{kind}" in shapes for part in parts):
                by_name = {f"{at}{part}.{kind}": shapes[f"{part}.{kind}"] for part in parts}
                weights.split(f"{at}{merged}.{kind}", by_name)
