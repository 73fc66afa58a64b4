"""GGUF's block formats on a GPU.

A block's codes and its scales go into two arrays, each with its bytes in GGUF's order. That costs
no memory, and aligns the codes for wide loads.
"""

from typing import NamedTuple

import gguf
import torch
import triton.language as tl
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from paceline_kernels.gpu.launch import cdiv, kernel
from paceline_kernels.quantized import Matrix, Quantized

STEP = tl.constexpr(128)
"""Inputs that are decoded at a time."""

# Where the scales lie in a block. The rest is codes.
_SCALES = {
    Type.Q4_K: slice(0, 16),
    Type.Q5_K: slice(0, 16),
    Type.Q6_K: slice(192, 210),
    Type.Q5_0: slice(0, 2),
    Type.Q8_0: slice(0, 2),
    Type.IQ4_XS: slice(0, 8),
}
_EXPAND_ROWS = 32


class Planes(NamedTuple):
    """A matrix, or a stack of them, as the kernels read it."""

    kind: str
    codes: Tensor
    """[..., outputs, bytes], or if `kind` is "dense", the weights themselves."""
    scales: Tensor
    inputs: int

    @property
    def outputs(self) -> int:
        return self.codes.shape[-2]

    def arguments(self) -> tuple[Tensor | int | str, ...]:
        """As the kernels list them."""
        return (
            self.codes,
            self.scales,
            self.codes.shape[-1],
            self.scales.shape[-1],
            self.inputs,
            self.kind,
        )


def to_planes(matrix: Matrix, device: torch.device, dtype: torch.dtype) -> Planes:
    if not isinstance(matrix, Quantized):
        weights = matrix.to(device, dtype).contiguous()
        return Planes("dense", weights, weights, weights.shape[-1])
    blocks = matrix.data.to(device).unflatten(-1, (-1, gguf.GGML_QUANT_SIZES[matrix.type][1]))
    where = _SCALES[matrix.type]
    codes = blocks[..., : where.start] if where.start else blocks[..., where.stop :]
    planes = (part.contiguous().flatten(-2) for part in (codes, blocks[..., where]))
    return Planes(matrix.type.name, next(planes), next(planes), matrix.shape[-1])


@kernel
def _byte(at: tl.tensor) -> tl.tensor:
    return tl.load(at).to(tl.int32)


@kernel
def _half(at: tl.tensor) -> tl.tensor:
    return tl.load(at.to(tl.pointer_type(tl.float16))).to(tl.float32)


@kernel
def _minus(code: tl.tensor, amount: tl.constexpr) -> tl.tensor:
    """As a float, by its bits: a GPU converts integers several times slower than it adds."""
    return (code | 0x4B000000).to(tl.float32, bitcast=True) - (8388608.0 + amount)


@kernel
def decode(
    codes: tl.tensor, scales: tl.tensor, first: tl.tensor, inputs: int, KIND: tl.constexpr
) -> tl.tensor:
    """STEP weights from input `first`, for rows that start at pointers [rows]: [rows, STEP].

    Those past the end of a row are finite, and must be multiplied by zero.
    """
    if KIND == "dense":
        column = first + tl.arange(0, STEP)[None, :]
        weights = tl.load(codes[:, None] + column, mask=column < inputs, other=0.0)
    else:
        SIZE: tl.constexpr = 16 if KIND == "Q6_K" else 32  # Weights that share a scale.
        group = first // SIZE + tl.arange(0, STEP // SIZE)[None, :, None]
        grouped = _decode_groups(
            codes[:, None, None],
            scales[:, None, None],
            tl.minimum(group, inputs // SIZE - 1),
            tl.arange(0, SIZE)[None, None, :],
            KIND,
        )
        weights = tl.reshape(grouped, [codes.shape[0], STEP])
    return weights


@kernel
def _decode_groups(
    codes: tl.tensor, scales: tl.tensor, group: tl.tensor, i: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    if KIND == "Q8_0":
        weights = _half(scales + group * 2) * _minus(_byte(codes + group * 32 + i) ^ 128, 128)
    elif KIND == "Q5_0":
        low = _byte(codes + group * 20 + 4 + i % 16) >> i // 16 * 4 & 15
        high = _byte(codes + group * 20 + i // 8) >> i % 8 & 1
        weights = _half(scales + group * 2) * _minus(low | high << 4, 16)
    elif KIND == "Q6_K":
        codes, scales, group = codes + group // 16 * 192, scales + group // 16 * 18, group % 16
        low = _byte(codes + group // 8 * 64 + group % 4 * 16 + i) >> group % 8 // 4 * 4 & 15
        high = _byte(codes + 128 + group // 8 * 32 + group % 2 * 16 + i) >> group % 8 // 2 * 2 & 3
        scale = _half(scales + 16) * _minus(_byte(scales + group) ^ 128, 128)
        weights = scale * _minus(low | high << 4, 32)
    elif KIND == "IQ4_XS":
        index = _byte(codes + group * 16 + i % 16) >> i // 16 * 4 & 15
        scales, group = scales + group // 8 * 8, group % 8
        low = _byte(scales + 4 + group // 2) >> group % 2 * 4 & 15
        high = _byte(scales + 2 + group // 4) >> group % 4 * 2 & 3
        # Its sixteen levels, a signed byte each.
        four = tl.where(index < 4, -0x4052677F, tl.where(index < 8, -0x09152231, 0x26190D01))
        level = tl.where(index < 12, four, 0x71594535) >> index % 4 * 8 & 255
        weights = _half(scales) * _minus(low | high << 4, 32) * _minus(level ^ 128, 128)
    else:
        block, group = group // 8, group % 8
        if KIND == "Q4_K":
            code = _byte(codes + block * 128 + group // 2 * 32 + i) >> group % 2 * 4 & 15
        else:
            code = _byte(codes + block * 160 + 32 + group // 2 * 32 + i) >> group % 2 * 4 & 15
            code |= (_byte(codes + block * 160 + i) >> group & 1) << 4
        scales = scales + block * 16
        times, minimum = _byte(scales + 4 + group % 4), _byte(scales + 8 + group % 4)
        low = _byte(scales + 12 + group % 4)
        times = tl.where(group < 4, times & 63, (low & 15) | times >> 6 << 4)
        minimum = tl.where(group < 4, minimum & 63, low >> 4 | minimum >> 6 << 4)
        weights = _half(scales) * _minus(times, 0) * _minus(code, 0)
        weights -= _half(scales + 2) * _minus(minimum, 0)
    return weights


@kernel
def expand_kernel(
    picked: tl.tensor,
    out: tl.tensor,
    rows: int,
    codes: tl.tensor,
    scales: tl.tensor,
    code_stride: int,
    scale_stride: int,
    inputs: int,
    KIND: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)
    source, first = tl.minimum(row, rows - 1), tl.program_id(1) * STEP
    if picked is not None:
        source = tl.load(picked + source).to(tl.int64)
    weights = decode(
        codes + source * code_stride, scales + source * scale_stride, first, inputs, KIND
    )
    column = first + tl.arange(0, STEP)[None, :]
    tl.store(
        out + row[:, None] * inputs + column,
        weights,
        mask=(row[:, None] < rows) & (column < inputs),
    )


def expand(planes: Planes, dtype: torch.dtype, picked: Tensor | None = None) -> Tensor:
    """The weights of all the rows, or of those picked."""
    if planes.kind == "dense":
        return planes.codes if picked is None else planes.codes.index_select(0, picked)
    rows = planes.outputs if picked is None else len(picked)
    out = planes.codes.new_empty(rows, planes.inputs, dtype=dtype)
    grid = cdiv(rows, _EXPAND_ROWS), cdiv(planes.inputs, STEP.value)
    expand_kernel[grid](picked, out, rows, *planes.arguments(), _EXPAND_ROWS)
    return out
