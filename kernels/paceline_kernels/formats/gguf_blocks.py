"""GGUF's block formats. A row is the file's own bytes."""

from __future__ import annotations

from typing import TYPE_CHECKING

import gguf
from gguf import GGMLQuantizationType as Type

from paceline_kernels.formats.base import Coded, Quantized
from paceline_kernels.formats.gguf_codes import SPLITS

if TYPE_CHECKING:
    import torch
    from torch import Tensor

_AS_STORED = (Type.Q4_K, Type.Q5_K, Type.Q6_K, Type.Q5_0, Type.Q8_0, Type.IQ4_XS)
"""Those that cpu/core/blocks.h decodes from the file's own bytes."""


class GgufBlocks(Coded):
    def __init__(self, kind: Type) -> None:
        self._type, self.name, self.number = kind, kind.name, kind
        self.block, self.block_bytes = gguf.GGML_QUANT_SIZES[kind]
        if kind in SPLITS:
            self.bits, self._split = SPLITS[kind]
        else:
            self.kernels = ()

    def dense(self, matrix: Quantized) -> Tensor:
        import torch

        return torch.from_numpy(gguf.dequantize(matrix.data.cpu().numpy(), self._type))

    def split(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        codes, *scales = self._split(rows.unflatten(1, (-1, self.block_bytes)))
        return codes.flatten(1), [plane.flatten(1) for plane in scales]

    def for_native(self, matrix: Quantized) -> tuple[int, list[Tensor]]:
        import torch

        if self._type in _AS_STORED:
            return self.number, [matrix.data.view(torch.int16)]
        return super().for_native(matrix)


GGUF_FORMATS = {
    kind.name: GgufBlocks(kind) for kind, (block, _) in gguf.GGML_QUANT_SIZES.items() if block > 1
}
Q8_0 = GGUF_FORMATS["Q8_0"]


def to_q8(weight: Tensor, device: torch.device | None = None) -> Quantized:
    """Q8_0: each run of 32 weights is one float16 scale and int8 values. Made on `device`."""
    import torch

    device = device or weight.device

    def encode(rows: Tensor) -> Tensor:
        blocks = rows.to(device).float().unflatten(1, (-1, Q8_0.block))
        scales = blocks.abs().amax(-1, keepdim=True) / 127
        values = (blocks / scales.clamp(min=1e-30)).round_().to(torch.int8)
        return torch.cat([scales.half().view(torch.int8), values], dim=-1).flatten(1)

    # A piece at a time, so that the float32 intermediates stay in a CPU's cache or fit a GPU.
    pieces = weight.flatten(0, -2).split(256 if device.type == "cpu" else 4096)
    data = torch.cat([encode(rows) for rows in pieces])
    return Quantized(Q8_0, data.view(torch.uint8).view(*weight.shape[:-1], -1))


def from_q8(rows: Tensor) -> Tensor:
    """The float32 values of rows of Q8_0 bytes, on their own device."""
    import torch

    blocks = rows.unflatten(-1, (-1, Q8_0.block_bytes))
    scales, values = blocks[..., :2].view(torch.float16), blocks[..., 2:].view(torch.int8)
    return torch.mul(values, scales.float()).flatten(-2)
