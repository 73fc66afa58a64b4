"""MXFP4 and NVFP4 as safetensors hold them, which become GGUF's blocks of those names."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gguf import GGMLQuantizationType as Type

from paceline_kernels.formats.base import Quantized
from paceline_kernels.formats.bits import pack, unpack, viewed
from paceline_kernels.formats.gguf_blocks import GGUF_FORMATS, GgufBlocks

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray
    from torch import Tensor

MXFP4, NVFP4 = GGUF_FORMATS["MXFP4"], GGUF_FORMATS["NVFP4"]


class ScaledNvfp4(GgufBlocks):
    """A row is a float32 that multiplies all of it, and then GGUF's blocks."""

    def __init__(self) -> None:
        super().__init__(Type.NVFP4)
        self.name = "NVFP4_SCALED"

    def row_bytes(self, inputs: int) -> int:
        return 4 + super().row_bytes(inputs)

    def build(self, blocks: Quantized, scale: Tensor) -> Quantized:
        """From a matrix in NVFP4, and a scale that broadcasts to [..., outputs]."""
        import torch

        rows = blocks.shape[:-1]
        scales = scale.float().expand(rows).flatten().clone().view(torch.uint8)
        return Quantized(self, torch.cat([scales.view(*rows, 4), blocks.data], dim=-1))

    def dense(self, matrix: Quantized) -> Tensor:
        blocks, scale = self._parted(matrix)
        return NVFP4.dense(blocks) * scale.cpu()[..., None]

    def take_columns(self, matrix: Quantized, columns: NDArray[np.intp]) -> Quantized:
        blocks, scale = self._parted(matrix)
        return self.build(NVFP4.take_columns(blocks, columns), scale)

    def split(self, rows: Tensor) -> tuple[Tensor, list[Tensor]]:
        codes, (steps, _) = super().split(rows[:, 4:])
        return codes, [steps, viewed(rows[:, :4], "float32")]

    def _parted(self, matrix: Quantized) -> tuple[Quantized, Tensor]:
        scale = viewed(matrix.data[..., :4], "float32")
        return Quantized(NVFP4, matrix.data[..., 4:]), scale[..., 0]


NVFP4_SCALED = ScaledNvfp4()


def to_mxfp4(packed: Tensor, exponents: Tensor) -> Quantized:
    """From E2M1 codes, two to a byte and the low one first, and an E8M0 byte for every 32.

    `packed` is [..., outputs, inputs / 2], and `exponents` [..., outputs, inputs / 32].
    """
    return _blocks(MXFP4, packed, exponents, 32)


def to_nvfp4(packed: Tensor, scales: Tensor, scale: Tensor) -> Quantized:
    """As `to_mxfp4`, with a float8_e4m3fn for every 16, and the `scale` that multiplies them all.

    The inputs must be a multiple of 64. The format is NVFP4_SCALED.
    """
    return NVFP4_SCALED.build(_blocks(NVFP4, packed, scales, 16), scale)


def _blocks(kind: GgufBlocks, packed: Tensor, scales: Tensor, group: int) -> Quantized:
    import torch

    codes = pack(unpack(packed, 4), 4, group // 2).unflatten(-1, (-1, kind.block // 2))
    scales = scales.view(torch.uint8).unflatten(-1, (-1, kind.block // group))
    return Quantized(kind, torch.cat([scales, codes], dim=-1).flatten(-2))
