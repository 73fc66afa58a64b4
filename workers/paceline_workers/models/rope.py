"""Rotary position tables."""

import math

import torch
from torch import Tensor

from paceline_workers.checkpoints.rope import Rope


def rope_angles(rope: Rope, head_dim: int, positions: int) -> Tensor:
    """[positions, 2, rotated dimensions / 2] in float32: cosines, then sines.

    Cached keys cannot be turned again, so LongRoPE goes by the table's length, not a sequence's.
    """
    rotated = rope.rotated(head_dim)
    frequencies = _frequencies(rope, rotated)
    if rope.rope_type == "yarn":
        frequencies = torch.lerp(frequencies, frequencies / rope.factor, _yarn(rope, rotated))
    if rope.rope_type == "proportional":
        frequencies[int(rope.partial_rotary_factor * rotated // 2) :] = 0
    if rope.rope_type == "longrope":
        long = positions > rope.original_max_position_embeddings
        frequencies /= torch.tensor(rope.long_factor if long else rope.short_factor)
    even = rope.rope_type in ("linear", "proportional")
    divisors = rope.factor if even else rope_divisors(rope, rotated)
    angles = torch.outer(torch.arange(positions).float(), frequencies / divisors)
    return torch.stack([angles.cos(), angles.sin()], dim=1) * rope.magnitude


def rope_divisors(rope: Rope, rotated: int) -> Tensor:
    """Llama 3 stretches each frequency by how few turns it makes over the original context."""
    if rope.rope_type != "llama3":
        return torch.tensor(rope.divisors or [1.0])
    turns = _frequencies(rope, rotated) * rope.original_max_position_embeddings / (2 * math.pi)
    stretched = (rope.high_freq_factor - turns) / (rope.high_freq_factor - rope.low_freq_factor)
    return (1 + stretched.clamp(0, 1) * (1 / rope.factor - 1)).reciprocal()


def _frequencies(rope: Rope, rotated: int) -> Tensor:
    return (rope.rope_theta ** (torch.arange(0, rotated, 2).float() / rotated)).reciprocal()


def _yarn(rope: Rope, rotated: int) -> Tensor:
    """How far each is stretched: a ramp from the one of `beta_fast` turns to `beta_slow`'s."""
    low, high = (
        rotated
        * math.log(rope.original_max_position_embeddings / (2 * math.pi * turns))
        / (2 * math.log(rope.rope_theta))
        for turns in (rope.beta_fast, rope.beta_slow)
    )
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rotated - 1)
    return ((torch.arange(rotated // 2) - low) / max(high - low, 1e-3)).clamp(0, 1)
