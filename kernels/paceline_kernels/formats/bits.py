"""Codes and scales, out of bytes and into them."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor


def unpack(packed: Tensor, bits: int, run: int = 1) -> Tensor:
    """A byte a code: the lowest fields of a run of bytes, then their next fields, and so on."""
    import torch

    runs = packed.unflatten(-1, (-1, run))
    fields = [runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-2).flatten(-3)


def pack(codes: Tensor, bits: int, run: int = 1) -> Tensor:
    """The inverse of `unpack`."""
    runs: Tensor = codes.unflatten(-1, (-1, 8 // bits, run))
    packed, *others = runs.unbind(-2)
    for place, field in enumerate(others, 1):
        packed = packed | field << place * bits
    return packed.flatten(-2)


def viewed(data: Tensor, dtype: str) -> Tensor:
    """Bytes as numbers of a type of torch's, however they were aligned."""
    import torch

    return data.clone(memory_format=torch.contiguous_format).view(getattr(torch, dtype))
