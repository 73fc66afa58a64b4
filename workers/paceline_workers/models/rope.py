"""Rotary position tables."""

import math

import torch
from torch import Tensor

from paceline_workers.checkpoints.stack import Rope


def rope_angles(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """[positions, 2, head_dim / 2] in float32: cosines, then sines."""
    frequencies = 1.0 / rope.rope_theta ** (torch.arange(0, head_dim, 2).float() / head_dim)
    magnitude = 1.0
    if rope.rope_type != "default":
        stretched = (
            _llama3(rope, frequencies) if rope.rope_type == "llama3" else _yarn(rope, head_dim)
        )
        frequencies = torch.lerp(frequencies, frequencies / rope.factor, stretched.clamp(0, 1))
    if rope.rope_type == "yarn":
        magnitude = rope.attention_factor or 1 + 0.1 * math.log(max(rope.factor, 1))
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * magnitude


def _llama3(rope: Rope, frequencies: Tensor) -> Tensor:
    """How far each frequency is stretched, by the turns it makes over the original context."""
    turns = frequencies * rope.original_max_position_embeddings / (2 * math.pi)
    return (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)


def _yarn(rope: Rope, head_dim: int) -> Tensor:
    """The same, as a ramp between the indices that make `beta_fast` and `beta_slow` turns."""
    low, high = (
        head_dim
        * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns))
        / (2 * math.log(rope.rope_theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, head_dim - 1)
    return (torch.arange(head_dim // 2) - low) / max(high - low, 1e-3)
