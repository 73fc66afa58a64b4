"""Q8_0, as GGUF defines it: each run of 32 weights is int8 times one float16 scale."""

import torch
from torch import Tensor

BLOCK = 32


def fits(weight: Tensor) -> bool:
    """Whether rows divide into blocks. A matrix that does not stays in floating point."""
    return weight.shape[1] % BLOCK == 0


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] to int8 values [outputs, blocks, 32] and scales [outputs, blocks, 1]."""
    blocks = weight.float().unflatten(1, (-1, BLOCK))
    scales = blocks.abs().amax(-1, keepdim=True) / 127
    return (blocks / scales.clamp(min=1e-30)).round_().to(torch.int8), scales.half()


def dequantize(values: Tensor, scales: Tensor) -> Tensor:
    return (values * scales.float()).flatten(1)
