"""What comes before and after a matmul: the norm, and the bias, gate and residual."""

import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.launch import cdiv, kernel, padded, rows_per_program
from paceline_kernels.reference import Activation, Norm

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
def gate(first: tl.tensor, second: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Each activation is its input times a sigmoid."""
    logit = first
    if ACTIVATION == "gelu":
        logit = 1.5957691216 * (first + 0.044715 * first * first * first)
    if ACTIVATION == "clamped":
        first, second = tl.minimum(first, 7.0), tl.minimum(tl.maximum(second, -7.0), 7.0) + 1
        logit = 1.702 * first
    return first * second / (1 + tl.exp(-logit))


@kernel
def _biased(product: tl.tensor, bias: tl.tensor, column: tl.tensor, real: tl.tensor) -> tl.tensor:
    total = tl.load(product + column, mask=real, other=0.0).to(tl.float32)
    if bias is not None:
        total += tl.load(bias + column, mask=real, other=0.0).to(tl.float32)
    return total


@kernel
def finish_kernel(
    product: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: int,
    outputs: int,
    GATED: tl.constexpr,
    ADD: tl.constexpr,
    BLOCK_C: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    column = tl.program_id(1) * BLOCK_C + tl.arange(0, BLOCK_C)[None, :]
    column, real = column.broadcast_to(BLOCK_R, BLOCK_C), (row < rows) & (column < outputs)
    product += row * outputs * (1 if GATED is None else 2)
    total = _biased(product, bias, column, real)
    if GATED is not None:
        total = gate(total, _biased(product, bias, column + outputs, real), GATED)
    if ADD:
        total += tl.load(out + row * outputs + column, mask=real, other=0.0).to(tl.float32)
    tl.store(out + row * outputs + column, total, mask=real)


def finish(
    product: Tensor, bias: Tensor | None, gated: Activation | None, out: Tensor, add: bool
) -> None:
    """What follows a product from cuBLAS. Writes the result to `out`, or adds it."""
    rows, outputs = out.shape
    columns = min(padded(outputs), _BLOCK)
    each = _BLOCK // columns
    finish_kernel[cdiv(rows, each), cdiv(outputs, columns)](
        product, bias, out, rows, outputs, gated, add, columns, each
    )
