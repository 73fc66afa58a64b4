"""What comes before and after a matmul: the norm, and the bias, gate and residual."""

import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.launch import cdiv, kernel, padded, rows_per_program
from paceline_kernels.reference import Norm

_BLOCK = 1024


@kernel
def norm_kernel(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    rows: int,
    eps: float,
    WIDTH: tl.constexpr,
    BLOCK_W: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = tl.arange(0, BLOCK_W)[None, :]
    real = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, mask=real, other=0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, axis=1)[:, None] / WIDTH + eps)
    values *= tl.load(weight + column, mask=column < WIDTH, other=0.0)
    tl.store(out + row * WIDTH + column, values, mask=real)


def rms_norm(x: Tensor, norm: Norm | None) -> Tensor:
    if norm is None:
        return x
    (rows, width), out = x.shape, x.new_empty(x.shape)
    each = rows_per_program(width)
    norm_kernel[(cdiv(rows, each),)](
        x.contiguous(), norm.weight, out, rows, norm.eps, width, padded(width), each, num_warps=8
    )
    return out


@kernel
def finish_kernel(
    partials: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    splits: int,
    outputs: int,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    real, width = (row < rows) & (column < outputs), outputs * (2 if GATED else 1)
    total, up = (
        tl.full([BLOCK_R, BLOCK_C], 0, tl.float32),
        tl.full([BLOCK_R, BLOCK_C], 0, tl.float32),
    )
    for split in range(splits):
        at = partials + (split * rows + row) * width + column
        total += tl.load(at, mask=real, other=0.0).to(tl.float32)
        if GATED:
            up += tl.load(at + outputs, mask=real, other=0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, mask=column < outputs, other=0.0).to(tl.float32)
    if GATED:
        total *= up / (1 + tl.exp(-total))
    if ADD:
        total += tl.load(out + row * outputs + column, mask=real, other=0.0).to(tl.float32)
    tl.store(out + row * outputs + column, total, mask=real)


def finish(partials: Tensor, bias: Tensor | None, gated: bool, out: Tensor, add: bool) -> Tensor:
    """Sum [splits, rows, columns] in a fixed order, and write the result or add it to `out`."""
    rows, outputs = out.shape
    columns = min(padded(outputs), _BLOCK)
    each = _BLOCK // columns
    finish_kernel[cdiv(rows, each), cdiv(outputs, columns)](
        partials, bias, out, rows, len(partials), outputs, gated, add, columns, each
    )
    return out
