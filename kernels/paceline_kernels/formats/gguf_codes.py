"""Where each of GGUF's blocks keeps its codes and its scales.

Each function takes blocks [..., bytes], and gives their codes and then their planes of scales.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from gguf import GGMLQuantizationType as Type

from paceline_kernels.formats.bits import unpack, viewed

if TYPE_CHECKING:
    from torch import Tensor

Split = Callable[["Tensor"], tuple["Tensor", ...]]


def _four(start: int, run: int, scales: str) -> Split:
    return lambda blocks: (unpack(blocks[..., start:], 4, run), viewed(blocks[..., :start], scales))


def _five(start: int, run: int) -> Split:
    """The scales, the codes' highest bits, and then their other four."""

    def split(blocks: Tensor) -> tuple[Tensor, ...]:
        scales, high, low = blocks.tensor_split([start, start + max(run, 4)], dim=-1)
        return unpack(low, 4, max(run, 16)) | unpack(high, 1, run) << 4, viewed(scales, "float16")

    return split


def _q2_k(blocks: Tensor) -> tuple[Tensor, ...]:
    return unpack(blocks[..., 16:80], 2, 32), blocks[..., :16], viewed(blocks[..., 80:], "float16")


def _q3_k(blocks: Tensor) -> tuple[Tensor, ...]:
    high, low, low_steps, high_steps, d = blocks.tensor_split([32, 96, 104, 108], dim=-1)
    steps = unpack(low_steps, 4, 8) | unpack(high_steps, 2, 4) << 4
    return unpack(low, 2, 32) | unpack(high, 1, 32) << 2, steps, viewed(d, "float16")


def _q6_k(blocks: Tensor) -> tuple[Tensor, ...]:
    low, high, steps, d = blocks.tensor_split([128, 192, 208], dim=-1)
    return unpack(low, 4, 64) | unpack(high, 2, 32) << 4, steps, viewed(d, "float16")


def _q8_0(blocks: Tensor) -> tuple[Tensor, ...]:
    return blocks[..., 2:] ^ 128, blocks[..., :2]


def _nvfp4(blocks: Tensor) -> tuple[Tensor, ...]:
    """The last plane multiplies a whole row. GGUF reads E4M3's NaN as 0."""
    steps, row = blocks[..., :4] & 127, blocks.new_ones(len(blocks), 1).float()
    return unpack(blocks[..., 4:], 4, 8), steps * (steps != 127), row


SPLITS: dict[Type, tuple[int, Split]] = {
    Type.Q2_K: (2, _q2_k),
    Type.Q3_K: (3, _q3_k),
    Type.Q4_K: (4, _four(16, 32, "uint8")),
    Type.Q5_K: (5, _five(16, 32)),
    Type.Q6_K: (6, _q6_k),
    Type.Q4_0: (4, _four(2, 16, "float16")),
    Type.Q4_1: (4, _four(4, 16, "float16")),
    Type.Q5_0: (5, _five(2, 1)),
    Type.Q5_1: (5, _five(4, 1)),
    Type.Q8_0: (8, _q8_0),
    Type.IQ4_XS: (4, _four(8, 16, "uint8")),
    Type.IQ4_NL: (4, _four(2, 16, "float16")),
    Type.MXFP4: (4, _four(1, 16, "uint8")),
    Type.NVFP4: (4, _nvfp4),
}
"""The types that have kernels, with the bits in their codes."""
