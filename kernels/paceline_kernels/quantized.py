"""Matrices in GGUF's block formats."""

from dataclasses import dataclass
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

Q8_BLOCK = 32
KERNEL_TYPES = (Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q5_0, Type.Q8_0, Type.IQ4_XS)
"""Those that the fast back ends multiply as they are."""


@dataclass(frozen=True)
class Quantized:
    """Each row is a run of blocks. So rows can be picked and moved, but columns cannot."""

    type: Type
    data: Tensor
    """The file's own bytes, [..., bytes in a row]."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(gguf.quant_shape_from_byte_shape(self.data.shape, self.type))

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: Any) -> "Quantized":
        return Quantized(self.type, self.data[rows])


Matrix = Tensor | Quantized


def dense(matrix: Matrix) -> Tensor:
    """The values, by `gguf`'s own dequantiser if need be."""
    if isinstance(matrix, Tensor):
        return matrix
    return torch.from_numpy(gguf.dequantize(matrix.data.cpu().numpy(), matrix.type))


def to_q8(weight: Tensor, device: torch.device | None = None) -> Quantized:
    """Q8_0: each run of 32 weights is one float16 scale and int8 values. Made on `device`."""
    device = device or weight.device

    def encode(rows: Tensor) -> Tensor:
        blocks = rows.to(device).float().unflatten(1, (-1, Q8_BLOCK))
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        values = (blocks / scales.clamp(min=1e-30)).round_().to(torch.int8)
        return torch.cat([scales.half().view(torch.int8), values], dim=-1).flatten(1)

    # A piece at a time, so that the float32 intermediates stay in a CPU's cache or fit a GPU.
    pieces = weight.flatten(0, -2).split(256 if device.type == "cpu" else 4096)
    data = torch.cat([encode(rows) for rows in pieces])
    return Quantized(Type.Q8_0, data.view(torch.uint8).view(*weight.shape[:-1], -1))
