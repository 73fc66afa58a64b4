"""The end of attention: merging its parts, and gating the result.

A *part* is a softmax over some of the keys, with the logarithm of that softmax's denominator.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.launch import cdiv, kernel, padded, rows_per_program
from paceline_kernels.layout import Layout
from paceline_kernels.reference import Attention

_PARTS_AT_ONCE = 8


class Parts(NamedTuple):
    outputs: Tensor
    """[parts, rows, heads, head_dim]"""
    log_sums: Tensor
    """[parts, rows, heads], infinite where a part had no key to see."""

    @staticmethod
    def empty(count: int, queries: Tensor) -> "Parts":
        outputs = queries.new_empty(count, *queries.shape, dtype=torch.float32)
        return Parts(outputs, outputs.new_empty(outputs.shape[:-1]))


class Gate(NamedTuple):
    kind: str | None
    columns: Tensor
    width: int
    """Columns for each head: one, or one a channel."""


def gate_of(layer: Attention, projected: Tensor) -> Gate:
    spec, dim = layer.spec, layer.head_dim
    if not spec.gate:
        return Gate(None, projected, 1)
    columns = projected[:, (spec.heads + 2 * layer.stored_heads) * dim :]
    return Gate(spec.gate, columns, columns.shape[1] // spec.heads)


@kernel
def gated(
    x: tl.tensor, gates: tl.tensor, dim: tl.tensor, GATE: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tensor:
    """`gates` points at each head's first column."""
    if GATE is not None:
        gate = tl.load(gates) if WIDTH == 1 else tl.load(gates + dim, mask=dim < WIDTH, other=0.0)
        gate = gate.to(tl.float32)
        if GATE == "sigmoid":
            x /= 1 + tl.exp(-gate)
        else:
            x *= tl.maximum(gate, 0.0) + tl.log(1 + tl.exp(-tl.abs(gate)))
    return x


@kernel
def merge_kernel(
    outputs: tl.tensor,
    log_sums: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    rows: int,
    splits: int,
    gate_stride: int,
    GATE: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_S: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes BLOCK_H (row, head) pairs, and BLOCK_S of their parts at a time."""
    pair = tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None, None]
    row, dim = pair // HEADS, tl.arange(0, BLOCK_D)[None, None, :]
    live = tl.load(slots + row, mask=row < rows, other=-1) >= 0
    peak = tl.full([BLOCK_H, 1, 1], -1e30, tl.float32)
    total = tl.full([BLOCK_H, 1, 1], 0, tl.float32)
    merged = tl.full([BLOCK_H, 1, BLOCK_D], 0, tl.float32)
    for first in range(0, splits, BLOCK_S):
        split = first + tl.arange(0, BLOCK_S)[None, :, None]
        at, written = split.to(tl.int64) * rows * HEADS + pair, live & (split < splits)
        log_sum = tl.load(log_sums + at, mask=written, other=float("-inf"))
        part = tl.load(outputs + at * HEAD_DIM + dim, mask=written & (dim < HEAD_DIM), other=0.0)
        seen = tl.abs(log_sum) < float("inf")  # FlashAttention 2 says +inf for no keys.
        log_sum = tl.where(seen, log_sum, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(log_sum, axis=1, keep_dims=True))
        weight, fade = tl.exp(log_sum - new_peak), tl.exp(peak - new_peak)
        part = tl.where(seen, part.to(tl.float32), 0.0) * weight
        merged = merged * fade + tl.sum(part, axis=1, keep_dims=True)
        peak, total = new_peak, total * fade + tl.sum(weight, axis=1, keep_dims=True)
    merged /= tl.maximum(total, 1e-30)
    gates += tl.minimum(row, rows - 1) * gate_stride + pair % HEADS * GATE_WIDTH
    merged = tl.where(live, gated(merged, gates, dim, GATE, GATE_WIDTH), 0.0)
    tl.store(out + pair * HEAD_DIM + dim, merged, mask=(row < rows) & (dim < HEAD_DIM))


def merge(parts: Parts, gate: Gate, layout: Layout, out: Tensor) -> Tensor:
    """Into `out`, [rows, heads, head_dim]. Padding rows, which no part covers, come out as zero."""
    rows, heads, dim = out.shape
    each = max(1, rows_per_program(dim) // _PARTS_AT_ONCE)
    merge_kernel[(cdiv(rows * heads, each),)](
        *(*parts, gate.columns, out, layout.by_row.slots, rows, len(parts.outputs)),
        *(gate.columns.stride(0), gate.kind, gate.width, heads, dim),
        *(each, _PARTS_AT_ONCE, padded(dim)),
    )
    return out
