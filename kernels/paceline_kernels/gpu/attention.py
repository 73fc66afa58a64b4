"""Paged tree attention, for prompts, chains, trees and a drafter's blocks alike.

Keys go in tiles that start at multiples of the tile's size. A few rows cannot fill a GPU, so their
tiles are dealt out in turn to several *splits*, whose parts are then merged.

To be deterministic, the tiles and splits never vary, and a tree node takes its ancestors at their
positions instead of their slots. A tile that a row cannot see leaves its sums exactly as they were.
"""

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.gpu.cache import UNIT, widen
from paceline_kernels.gpu.launch import cdiv, kernel, padded, programs_to_fill
from paceline_kernels.gpu.merge import Gate, Parts, gate_of, gated, merge
from paceline_kernels.gpu.rope import rotate_and_store
from paceline_kernels.layout import PAGE_SIZE, Layout
from paceline_kernels.reference import NO_WINDOW, Attention, AttentionSpec

_MAX_SPLITS = 32
_FIXED_SPLITS, _FIXED_TILE = 8, 32
_PAGE = tl.constexpr(PAGE_SIZE)
_LOG2_E = tl.constexpr(1.4426950408889634)


@kernel
def _absorb(
    sums: tl.tuple,
    query: tl.tensor,
    cache: tl.tuple,
    slot: tl.tensor,
    present: tl.tensor | None,
    visible: tl.tensor | None,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Adds some of a sequence's slots to a running softmax, in base 2. A mask of None is full."""
    peak, total, weighted = sums
    keys, values, table = cache[:3]
    dim = tl.arange(0, query.shape[1])[None, :]
    if present is None:
        page, stored = tl.load(table + slot // _PAGE), dim < HEAD_DIM
    else:
        page = tl.load(table + slot // _PAGE, mask=present, other=0)
        stored = present[:, None] & (dim < HEAD_DIM)
    place = (page * _PAGE + slot % _PAGE).to(tl.int64)
    at = place[:, None] * (KV_HEADS * HEAD_DIM) + dim
    key = widen(tl.load(keys + at, mask=stored, other=0.0), query.dtype)
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * (_LOG2_E * HEAD_DIM**-0.5)
    if len(cache) > 3:  # Codes are multiplied as they are, and their scales go on the scores.
        scales = cache[3] + place * (2 * KV_HEADS)
        scores *= _scales(scales, present)
    if visible is not None:
        scores = tl.where(visible, scores, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, axis=1))
    weights, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    value = widen(tl.load(values + at, mask=stored, other=0.0), query.dtype)
    weighted *= fade[:, None]
    scaled = weights * _scales(scales + 1, present) if len(cache) > 3 else weights
    weighted = tl.dot(scaled.to(value.dtype), value, weighted, input_precision="ieee")
    return new_peak, total * fade + tl.sum(weights, axis=1), weighted


@kernel
def _scales(at: tl.tensor, present: tl.tensor | None) -> tl.tensor:
    scales = tl.load(at) if present is None else tl.load(at, mask=present, other=0.0)
    return scales[None, :] * UNIT


@kernel
def _first_tile(slot: tl.tensor, split: tl.tensor, splits: int, SIZE: tl.constexpr) -> tl.tensor:
    """Where a split's first tile begins, of those that end after `slot`."""
    return (slot // SIZE + (split + splits - slot // SIZE % splits) % splits) * SIZE


@kernel
def attend_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    outputs: tl.tensor,
    log_sums: tl.tensor,
    out: tl.tensor,
    gates: tl.tensor,
    sinks: tl.tensor,
    positions: tl.tensor,
    enters: tl.tensor,
    exits: tl.tensor,
    parents: tl.tensor,
    starts: tl.tensor,
    cached: tl.tensor,
    table_starts: tl.tensor,
    tables: tl.tensor,
    rows: int,
    splits: int,
    window: int,
    ahead: int,
    gate_stride: int,
    GATE: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    WINDOWED: tl.constexpr,
    ANCHORED: tl.constexpr,
    BY_POSITION: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes BLOCK_Q of a segment's (row, head) pairs of one KV head, and a split.

    A lone split writes `out`, if there is one. Otherwise each writes its part.
    """
    HEADS: tl.constexpr = KV_HEADS * GROUP
    program = tl.num_programs(0) - 1 - tl.program_id(0)  # A prompt's longest sums start first.
    first_pair, split = program // splits * BLOCK_Q, program % splits
    segment, kv_head = tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - start
    if first_pair >= length * GROUP:
        return
    before, table = tl.load(cached + segment), tables + tl.load(table_starts + segment)
    cache = keys + kv_head * HEAD_DIM, values + kv_head * HEAD_DIM, table
    if scales is not None:
        cache += (scales + 2 * kv_head,)  # type: ignore[assignment]

    pair, dim = first_pair + tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)[None, :]
    node, head = tl.minimum(pair // GROUP, length - 1), kv_head * GROUP + pair % GROUP
    first_node, last_node = first_pair // GROUP, (first_pair + BLOCK_Q - 1) // GROUP
    # Only the first row's offset is in 64 bits, which saves registers.
    first_row, place = (start + first_node).to(tl.int64), (node - first_node) * HEADS + head
    at = place[:, None] * HEAD_DIM + dim
    query = tl.load(queries + first_row * HEADS * HEAD_DIM + at, mask=dim < HEAD_DIM, other=0.0)
    position, enter = tl.load(positions + start + node), tl.load(enters + start + node)

    # These rows see slots from `begin` to `end`. Each one below `common` lies behind them all.
    common, end = before, before + length
    if CAUSAL:  # Ancestors come before their descendants.
        is_chain = tl.load(positions + start + length - 1) == end - 1
        common += tl.where(is_chain, first_node, 0)
        end = tl.minimum(end, before + last_node + 1)
    begin = tl.maximum(before - window if ANCHORED else common - window + 1, 0)
    oldest = (begin + 0 * position if ANCHORED else position - window + 1)[:, None]
    common = common // BLOCK_K * BLOCK_K

    # The peak is finite, so that a tile that a row cannot see at all leaves no NaN behind.
    peak, total = tl.full([BLOCK_Q], -1e30, tl.float32), tl.full([BLOCK_Q], 0, tl.float32)
    if sinks is not None:  # The first split has seen that key already.
        peak = tl.where(split == 0, tl.load(sinks + head) * _LOG2_E, peak)
        total = tl.where(split == 0, 1.0, total)
    sums = peak, total, tl.full([BLOCK_Q, BLOCK_D], 0, tl.float32)
    for first in range(_first_tile(begin, split, splits, BLOCK_K), common, splits * BLOCK_K):
        slot = first + tl.arange(0, BLOCK_K)
        if WINDOWED:
            near = slot[None, :] >= oldest
            sums = _absorb(sums, query, cache, slot, slot >= begin, near, KV_HEADS, HEAD_DIM)
        else:
            sums = _absorb(sums, query, cache, slot, None, None, KV_HEADS, HEAD_DIM)

    if BY_POSITION:
        # A pass takes the path to the last row still waiting, and serves all the rows on it.
        rest = _first_tile(common, split, splits, BLOCK_K)
        waiting = tl.where(rest < end, node, -1)
        while tl.max(waiting) >= 0:
            leaf = tl.max(waiting)
            leaf_at, leaf_enter = tl.load(positions + start + leaf), tl.load(enters + start + leaf)
            served = (waiting >= 0) & (enter <= leaf_enter)
            served &= leaf_enter < tl.load(exits + start + node)
            waiting, newest = tl.where(served, -1, waiting), tl.where(served, position, -1)[:, None]
            for first in tl.range(rest, leaf_at + 1, splits * BLOCK_K, num_stages=1):
                index = first + tl.arange(0, BLOCK_K)
                slot, above, above_at = index, leaf, leaf_at
                while before + above != above_at:  # From there up, slots are positions.
                    slot = tl.where(index == above_at, before + above, slot)
                    above, above_at = tl.load(parents + start + above), above_at - 1
                present = (index >= begin) & (index <= leaf_at)
                visible = (index[None, :] >= oldest) & (index[None, :] <= newest)
                sums = _absorb(sums, query, cache, slot, present, visible, KV_HEADS, HEAD_DIM)
    else:
        HALF: tl.constexpr = max(16, BLOCK_K // 2)  # The masks need the other half's registers.
        rest = _first_tile(common, split, splits, HALF)
        for first in tl.range(rest, end, splits * HALF, num_stages=1):
            slot = first + tl.arange(0, HALF)
            present, key_row = (slot >= begin) & (slot < end), start + slot - before
            new = present & (slot >= before)
            key_at = tl.where(new, tl.load(positions + key_row, mask=new, other=0), slot)[None, :]
            visible = present[None, :]
            if WINDOWED:
                visible &= key_at >= oldest
            if CAUSAL:  # A cached key gets the interval that contains every row.
                visible &= tl.load(enters + key_row, mask=new, other=0)[None, :] <= enter[:, None]
                visible &= enter[:, None] < tl.load(exits + key_row, mask=new, other=2**30)[None, :]
            else:
                visible &= key_at - position[:, None] < ahead
            sums = _absorb(sums, query, cache, slot, present, visible, KV_HEADS, HEAD_DIM)

    peak, total, weighted = sums
    real, divisor = pair < length * GROUP, tl.maximum(total, 1e-30)
    weighted, kept = weighted / divisor[:, None], real[:, None] & (dim < HEAD_DIM)
    if out is not None and splits == 1:
        own = ((node - first_node) * gate_stride + head * GATE_WIDTH)[:, None]
        weighted = gated(weighted, gates + first_row * gate_stride + own, dim, GATE, GATE_WIDTH)
        tl.store(out + first_row * HEADS * HEAD_DIM + at, weighted, mask=kept)
    else:
        part = (split.to(tl.int64) * rows + first_row) * HEADS
        log_sum = tl.where(total > 0, peak / _LOG2_E + tl.log(divisor), float("-inf"))
        tl.store(log_sums + part + place, log_sum, mask=real)
        tl.store(outputs + part * HEAD_DIM + at, weighted, mask=kept)


class TritonAttention(Attention):
    """Its cache is [pages, PAGE_SIZE, kv_heads, head_dim] in memory, as FlashAttention's is."""

    def __init__(
        self, spec: AttentionSpec, cache: KVCache, layer: int, deterministic: bool = False
    ) -> None:
        super().__init__(spec, cache, layer)
        self._deterministic = deterministic

    def __call__(self, projected: Tensor, layout: Layout) -> Tensor:
        queries = rotate_and_store(self, projected, self.spec.heads, layout)
        return self.finish(queries, gate_of(self, projected), layout).flatten(1)

    def store(self, kv: Tensor, layout: Layout) -> None:
        rotate_and_store(self, kv, 0, layout)

    def finish(self, queries: Tensor, gate: Gate, layout: Layout) -> Tensor:
        """Attends and gates. Padding rows come out as zero."""
        tiles = cdiv(layout.rows * self.spec.heads // self.kv_heads, self._tile(queries, layout))
        splits = cdiv(programs_to_fill(queries.device), max(layout.count, tiles) * self.kv_heads)
        splits = _FIXED_SPLITS if self._deterministic else min(splits, _MAX_SPLITS)
        if splits == 1:
            out = torch.zeros_like(queries)
            self.launch(queries, gate, layout, 1, Parts.empty(1, queries[:1]), out)
            return out
        parts, out = Parts.empty(splits, queries), torch.empty_like(queries)
        self.launch(queries, gate, layout, splits, parts, out)
        return merge(parts, gate, layout, out)

    def launch(
        self,
        queries: Tensor,
        gate: Gate,
        layout: Layout,
        splits: int,
        parts: Parts,
        out: Tensor | None,
    ) -> None:
        """With no `out`, the cached keys are left to another part."""
        spec, dim, group = self.spec, self.head_dim, self.spec.heads // self.kv_heads
        rows, segments, tile = layout.by_row, layout.by_segment, self._tile(queries, layout)
        window, anchored = (0, True) if out is None else (spec.window, spec.anchored)
        # Small enough for the 99 KB of shared memory on sm_86.
        block_k = min(64, max(16, 2**14 // (padded(dim) * queries.element_size())))
        attend_kernel[cdiv(layout.longest * group, tile) * splits, layout.count, self.kv_heads](
            *(queries, self.keys, self.values, self.scales, *parts, out, gate.columns, spec.sinks),
            *(rows.positions, rows.enters, rows.exits, rows.parents),
            *(segments.starts, segments.cached, segments.table_starts, segments.tables),
            *(layout.rows, splits, window, spec.ahead, gate.columns.stride(0)),
            *(gate.kind, gate.width, self.kv_heads, group, dim),
            *(spec.causal, window != NO_WINDOW, anchored, self._deterministic and spec.causal),
            *(tile, block_k, padded(dim)),
            num_warps=4 if dim <= 128 or tile * dim <= 4096 else 8,
            num_stages=3 if dim <= 256 else 2,
            maxnreg=255,  # Or ptxas may spill a few, to fit one more program.
            # The loops must round alike, since a tile of keys may fall to either.
            enable_fp_fusion=not self._deterministic,
        )

    def _tile(self, queries: Tensor, layout: Layout) -> int:
        """How many (row, head) pairs a program takes. With more it would spill."""
        wide = queries.element_size() > 2 or self.head_dim > 256
        most = 16 if wide else 64 if self.spec.window == NO_WINDOW else 32
        wanted = padded(layout.longest * self.spec.heads // self.kv_heads)
        return min(most, _FIXED_TILE if self._deterministic else wanted)
