"""Matmul straight from GGUF blocks, for one matrix or for each row's experts."""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from paceline_kernels.gpu.blocks import STEP, Planes, decode, expand
from paceline_kernels.gpu.launch import cdiv, kernel, programs_to_fill
from paceline_kernels.gpu.rows import finish, rms_norm
from paceline_kernels.reference import Norm

MAX_ROWS = 256
"""Beyond this, decoding a matrix once for cuBLAS is cheaper than decoding it for every tile."""
_BLOCK_N = 64


class Groups(NamedTuple):
    """For each expert, the (row, rank) pairs that chose it, numbered `row * chosen + rank`."""

    members: Tensor
    counts: Tensor
    pairs_per_input: int


@kernel
def matmul_kernel(
    x: tl.tensor,
    out: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: int,
    splits: int,
    outputs: int,
    out_stride: int,
    codes: tl.tensor,
    scales: tl.tensor,
    code_stride: int,
    scale_stride: int,
    inputs: int,
    KIND: tl.constexpr,
    PAIRS_PER_INPUT: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """The grid is (outputs, splits of the inputs or else experts, rows)."""
    part, row = tl.program_id(1).to(tl.int64), tl.program_id(2) * BLOCK_M + tl.arange(0, BLOCK_M)
    output = tl.program_id(0) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight_row = tl.minimum(output, outputs - 1).to(tl.int64)
    steps = (inputs + STEP - 1) // STEP
    if members is None:
        real, source, destination = row < rows, row.to(tl.int64), part * rows + row
        begin, end = steps * tl.program_id(1) // splits, steps * (tl.program_id(1) + 1) // splits
    else:
        count = tl.load(counts + part)
        real, weight_row = row < count, part * outputs + weight_row
        destination = tl.load(members + part * rows + row, mask=real, other=0).to(tl.int64)
        source = destination // PAIRS_PER_INPUT
        begin, end = 0, tl.where(tl.program_id(2) * BLOCK_M < count, steps, 0)

    # The weights are the left operand, which tensor cores can take from registers.
    codes, scales = codes + weight_row * code_stride, scales + weight_row * scale_stride
    total = tl.full([BLOCK_N, BLOCK_M], 0, tl.float32)
    for step in range(begin, end):
        column = step * STEP + tl.arange(0, STEP)[:, None]
        fed = tl.load(
            x + source[None, :] * inputs + column, mask=real[None, :] & (column < inputs), other=0.0
        )
        weights = decode(codes, scales, step * STEP, inputs, KIND)
        total = tl.dot(weights.to(fed.dtype), fed, total, input_precision="ieee")
    at = out + destination[None, :] * out_stride + output[:, None]
    tl.store(at, total, mask=real[None, :] & (output[:, None] < outputs))


def multiply(x: Tensor, parts: Sequence[Planes], groups: Groups | None = None) -> Tensor:
    """Float32 partial sums [splits, rows or pairs, the parts' outputs side by side]."""
    outputs, rows = sum(part.outputs for part in parts), len(x)
    if groups:
        (depth, rows), splits = groups.members.shape, 1
        out = x.new_empty(1, len(x) * groups.pairs_per_input, outputs, dtype=torch.float32)
    else:
        # By the matrix alone, so that a row's sums do not depend on its batch.
        wanted = cdiv(programs_to_fill(x.device), cdiv(parts[0].outputs, _BLOCK_N))
        depth = splits = max(1, min(wanted, 8, parts[0].inputs // STEP.value))
        out = x.new_empty(splits, rows, outputs, dtype=torch.float32)
    crowded = rows > 64 if groups else rows > 16
    tile = 16 if not crowded or x.element_size() > 2 else 32 if rows <= 32 or groups else 64
    members, counts, pairs_per_input = groups or (None, None, 1)
    for part, columns in zip(parts, out.split([part.outputs for part in parts], -1), strict=True):
        matmul_kernel[cdiv(part.outputs, _BLOCK_N), depth, cdiv(rows, tile)](
            *(x, columns, members, counts, rows, splits, part.outputs, outputs, *part.arguments()),
            *(pairs_per_input, tile, _BLOCK_N),
            num_stages=2,
        )
    return out


class TritonLinear:
    """Unquantised weights go to cuBLAS, which already reads them at the memory's speed."""

    def __init__(
        self,
        parts: Sequence[Planes],
        norm: Norm | None,
        bias: Tensor | None,
        gated: bool,
        deterministic: bool = False,
    ) -> None:
        self._deterministic = deterministic
        self._parts = [_join(list(alike)) for _, alike in groupby(parts, lambda part: part.kind)]
        self._norm, self._bias, self._gated = norm, bias, gated
        self._dense = [part.kind for part in self._parts] == ["dense"]

    def __call__(self, x: Tensor, add_to: Tensor | None = None) -> Tensor:
        x = rms_norm(x, self._norm).contiguous()
        if self._dense and not self._gated:
            weight = self._parts[0].codes
            if add_to is None:
                return functional.linear(x, weight, self._bias)
            add_to.addmm_(x, weight.T)
            return add_to if self._bias is None else add_to.add_(self._bias)
        if self._dense or len(x) > MAX_ROWS:
            products = [functional.linear(x, expand(part, x.dtype)) for part in self._parts]
            partials = (torch.cat(products, dim=1) if products[1:] else products[0])[None]
        else:
            partials = multiply(x, self._parts)
        outputs = partials.shape[2] // (2 if self._gated else 1)
        out = x.new_empty(len(x), outputs) if add_to is None else add_to
        return finish(partials, self._bias, self._gated, out, add=add_to is not None)


def _join(parts: list[Planes]) -> Planes:
    if len(parts) == 1:
        return parts[0]
    codes = torch.cat([part.codes for part in parts])
    scales = codes if parts[0].kind == "dense" else torch.cat([part.scales for part in parts])
    return parts[0]._replace(codes=codes, scales=scales)
