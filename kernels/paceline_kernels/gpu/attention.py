"""Paged tree attention, for prompts, chains, trees and a drafter's blocks alike.

A few rows cannot fill a GPU, so their keys are split among programs. Each gives a *part*: a softmax
over its own keys, with the logarithm of that softmax's denominator. A second kernel merges them.
"""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.gpu.launch import cdiv, kernel, padded, programs_to_fill, rows_per_program
from paceline_kernels.gpu.rope import rotate_and_store
from paceline_kernels.layout import PAGE_SIZE, Layout
from paceline_kernels.reference import Attention, AttentionSpec

_MAX_SPLITS = 32
_PAGE = tl.constexpr(PAGE_SIZE)


class Parts(NamedTuple):
    outputs: Tensor
    """[parts, rows, heads, head_dim]"""
    log_sums: Tensor
    """[parts, rows, heads], infinite where a part had no key to see."""


@kernel
def attend_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    positions: tl.tensor,
    enters: tl.tensor,
    exits: tl.tensor,
    starts: tl.tensor,
    cached: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    rows: int,
    splits: int,
    window: int,
    ahead: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    ANCHORED: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes BLOCK_Q of a segment's (row, head) pairs of one KV head, and a split."""
    tile, split = tl.program_id(0) // splits, tl.program_id(0) % splits
    segment, kv_head = tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - start
    if tile * BLOCK_Q >= length * GROUP:
        return
    before, table = tl.load(cached + segment), tables + tl.load(table_starts + segment)

    pair = tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    row = start + tl.minimum(pair // GROUP, length - 1)
    head = (row.to(tl.int64) * KV_HEADS + kv_head) * GROUP + pair % GROUP
    dim = tl.arange(0, BLOCK_D)[None, :]
    query = tl.load(queries + head[:, None] * HEAD_DIM + dim, mask=dim < HEAD_DIM, other=0.0)
    position, enter = tl.load(positions + row), tl.load(enters + row)

    begin, end = tl.maximum(before - window, 0), before + length
    if CAUSAL:  # Ancestors come before their descendants.
        end = tl.minimum(end, before + ((tile + 1) * BLOCK_Q - 1) // GROUP + 1)
    share = ((end - begin - 1) // (splits * BLOCK_K) + 1) * BLOCK_K
    begin, end = begin + split * share, tl.minimum(end, begin + (split + 1) * share)
    # Finite, so that a block of keys that a row cannot see at all leaves no NaN behind.
    peak = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.full([BLOCK_Q], 0, tl.float32)
    weighted = tl.full([BLOCK_Q, BLOCK_D], 0, tl.float32)
    for first in range(begin, end, BLOCK_K):
        index = first + tl.arange(0, BLOCK_K)
        present = index < end
        page = tl.load(table + index // _PAGE, mask=present, other=0).to(tl.int64)
        where = ((page * _PAGE + index % _PAGE) * KV_HEADS + kv_head)[:, None] * HEAD_DIM + dim
        stored = present[:, None] & (dim < HEAD_DIM)
        key = tl.load(keys + where, mask=stored, other=0.0)
        value = tl.load(values + where, mask=stored, other=0.0)

        new, key_row = present & (index >= before), start + index - before
        key_position = tl.where(new, tl.load(positions + key_row, mask=new, other=0), index)
        behind = position[:, None] - key_position[None, :]
        visible = present[None, :] & (-behind < ahead)
        if not ANCHORED:
            visible &= behind < window
        if CAUSAL:  # A cached key gets the interval that contains every row.
            key_enter = tl.load(enters + key_row, mask=new, other=0)
            key_exit = tl.load(exits + key_row, mask=new, other=2**30)
            visible &= (key_enter[None, :] <= enter[:, None]) & (enter[:, None] < key_exit[None, :])

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, axis=1))
        weights, fade = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        total = total * fade + tl.sum(weights, axis=1)
        weighted = tl.dot(
            weights.to(value.dtype), value, weighted * fade[:, None], input_precision="ieee"
        )
        peak = new_peak

    head += split.to(tl.int64) * rows * KV_HEADS * GROUP
    real, divisor = pair < length * GROUP, tl.maximum(total, 1e-30)
    tl.store(log_sums + head, tl.where(total > 0, peak + tl.log(divisor), float("-inf")), mask=real)
    at = outputs + head[:, None] * HEAD_DIM + dim
    tl.store(at, weighted / divisor[:, None], mask=real[:, None] & (dim < HEAD_DIM))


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
    GATE_SPAN: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """Also applies any gate. Padding rows, which no part covers, come out as zero."""
    pair = tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    row, dim = pair // HEADS, tl.arange(0, BLOCK_D)[None, :]
    live = tl.load(slots + row, mask=row < rows, other=-1) >= 0
    peak, total = tl.full([BLOCK_H, 1], -1e30, tl.float32), tl.full([BLOCK_H, 1], 0, tl.float32)
    merged = tl.full([BLOCK_H, BLOCK_D], 0, tl.float32)
    for split in range(splits):
        at = split * rows * HEADS + pair
        log_sum = tl.load(log_sums + at, mask=live, other=float("-inf"))
        seen = tl.abs(log_sum) < float("inf")  # FlashAttention 2 says +inf for no keys.
        log_sum = tl.where(seen, log_sum, float("-inf"))
        part = tl.load(outputs + at * HEAD_DIM + dim, mask=seen & (dim < HEAD_DIM), other=0.0)
        new_peak = tl.maximum(peak, log_sum)
        weight, fade = tl.exp(log_sum - new_peak), tl.exp(peak - new_peak)
        merged, total = merged * fade + part.to(tl.float32) * weight, total * fade + weight
        peak = new_peak
    merged /= tl.maximum(total, 1e-30)
    real = (row < rows) & (dim < HEAD_DIM)
    if GATE is not None:
        column = (pair % HEADS * HEAD_DIM + dim) // GATE_SPAN
        gate = tl.load(gates + row * gate_stride + column, mask=real, other=0.0).to(tl.float32)
        if GATE == "sigmoid":
            merged /= 1 + tl.exp(-gate)
        else:
            merged *= tl.maximum(gate, 0.0) + tl.log(1 + tl.exp(-tl.abs(gate)))
    tl.store(out + pair * HEAD_DIM + dim, merged, mask=real)


class TritonAttention(Attention):
    """Its cache is [pages, PAGE_SIZE, kv_heads, head_dim] in memory, as FlashAttention's is."""

    def __init__(
        self, spec: AttentionSpec, cache: KVCache, layer: int, deterministic: bool = False
    ) -> None:
        super().__init__(spec, cache, layer)
        self._deterministic = deterministic

    def __call__(self, projected: Tensor, layout: Layout) -> Tensor:
        heads, dim = self.spec.heads, self.head_dim
        parts = self.parts(rotate_and_store(self, projected, heads, layout), layout)
        gates = projected[:, (heads + 2 * self.kv_heads) * dim :] if self.spec.gate else projected
        span = heads * dim // gates.shape[1] if self.spec.gate else 1
        out, each = (
            projected.new_empty(layout.rows, heads * dim),
            max(1, rows_per_program(dim) // 8),
        )
        merge_kernel[(cdiv(layout.rows * heads, each),)](
            *(*parts, gates, out, layout.by_row.slots, layout.rows, len(parts.outputs)),
            *(gates.stride(0), self.spec.gate, span, heads, dim, padded(dim), each),
        )
        return out

    def store(self, kv: Tensor, layout: Layout) -> None:
        rotate_and_store(self, kv, 0, layout)

    def parts(self, queries: Tensor, layout: Layout, own_rows_only: bool = False) -> Parts:
        """With `own_rows_only` the cached keys are left out, and a last part is left to fill."""
        spec, dim, group = self.spec, self.head_dim, self.spec.heads // self.kv_heads
        # Tiles small enough for the 99 KB of shared memory on sm_86.
        narrow = padded(dim) * queries.element_size() <= 256
        tile = (
            16
            if layout.longest * group <= 16 or queries.element_size() > 2
            else 64
            if narrow
            else 32
        )
        busy = max(layout.count, cdiv(layout.rows * group, tile)) * self.kv_heads
        splits = (
            1 if own_rows_only else min(cdiv(programs_to_fill(queries.device), busy), _MAX_SPLITS)
        )
        outputs = queries.new_empty(splits + own_rows_only, *queries.shape, dtype=torch.float32)
        parts = Parts(outputs, outputs.new_empty(outputs.shape[:-1]))
        rows, segments = layout.by_row, layout.by_segment
        window, anchored = (0, True) if own_rows_only else (spec.window, spec.anchored)
        attend_kernel[cdiv(layout.longest * group, tile) * splits, layout.count, self.kv_heads](
            *(queries, self.keys, self.values, *parts, rows.positions, rows.enters, rows.exits),
            *(segments.starts, segments.cached, segments.table_starts, segments.tables),
            *(layout.rows, splits, window, spec.ahead, dim**-0.5),
            *(self.kv_heads, group, dim, spec.causal, anchored),
            *(tile, 64 if narrow else 32 if queries.element_size() == 2 else 16, padded(dim)),
        )
        return parts
