"""Each maker's packed tensors, as codes [..., outputs, inputs], and the matrix made of those."""

from __future__ import annotations

from typing import TYPE_CHECKING

from paceline_kernels.formats import Grouped, Matrix, dense, to_mxfp4, to_nvfp4
from paceline_kernels.formats.bits import unpack
from paceline_workers.checkpoints.quantized.config import Scheme

if TYPE_CHECKING:
    from torch import Tensor


def fields(words: Tensor, bits: int) -> Tensor:
    """Each row's 32-bit words as codes, the lowest bits first."""
    import torch

    return unpack(words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1), bits)


def awq_fields(words: Tensor) -> Tensor:
    """A word holds its four even outputs, and then its four odd ones."""
    halves: Tensor = fields(words, 4).unflatten(-1, (-1, 2, 4))
    return halves.mT.flatten(-3)


def gptq_zeros(words: Tensor, bits: int, version: int) -> Tensor:
    """Version 1 holds each less one. GPTQModel subtracts from whole words, so a 0 has borrowed."""
    ones = (2**32 - 1) // (2**bits - 1)
    return fields(words + ones if version == 1 else words, bits)


def unsigned(values: Tensor) -> Tensor:
    """Bytes from -128, as codes from 0."""
    import torch

    return values.view(torch.uint8) ^ 128


def block_scales(scales: Tensor, rows: int, height: int) -> Tensor:
    """A row of them for each row of weights. Bytes are exponents."""
    import torch

    if scales.dtype == torch.uint8:
        scales = scales.view(torch.float8_e8m0fnu)
    return scales.float()[..., torch.arange(rows) // height, :]


def grouped(
    held: Grouped | None,
    group: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | int = 0,
    g_idx: Tensor | None = None,
) -> Matrix:
    """`(code - zero) * scale`, in the format `held`, or else expanded."""
    import torch

    zeros = torch.as_tensor(zeros).expand(scales.shape)
    if held:
        return held.build(codes.contiguous(), scales, zeros, group=group, g_idx=g_idx)
    groups = torch.arange(codes.shape[-1]) // group if g_idx is None else g_idx.long()
    return (codes.float() - zeros[..., groups]) * scales.float()[..., groups]


def fp4(packed: Tensor, scales: Tensor, scale: Tensor | None) -> Matrix:
    """NVFP4 if there is a `scale` for the whole matrix, and otherwise MXFP4."""
    import torch
    from torch.nn.functional import pad

    if scale is None:
        return to_mxfp4(packed, scales)
    if Scheme("NVFP4").held_as(inputs := 2 * packed.shape[-1]):
        return to_nvfp4(packed, scales, scale)
    short = -inputs % 64
    padded = pad(packed, (0, short // 2)), pad(scales.view(torch.uint8), (0, short // 16))
    return dense(to_nvfp4(*padded, scale))[..., :inputs]
