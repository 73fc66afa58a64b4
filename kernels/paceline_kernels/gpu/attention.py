"""Paged tree attention in Triton."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from paceline_kernels.layout import PAGE_SIZE, Layout
from paceline_kernels.reference import AttentionSpec

NUM_WARPS = 4


# These change from batch to batch or layer to layer, and must not cause a new compilation.
_VARYING = ["positions", "enters", "exits", "starts", "cached_lengths", "tables"]
_VARYING += ["table_width", "window", "ahead"]


@triton.jit(do_not_specialize=_VARYING)  # type: ignore[untyped-decorator]
def tree_attention_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    out: tl.tensor,
    positions: tl.tensor,
    enters: tl.tensor,
    exits: tl.tensor,
    starts: tl.tensor,
    cached_lengths: tl.tensor,
    tables: tl.tensor,
    table_width: int,
    window: int,
    ahead: int,
    scale: float,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    CAUSAL: tl.constexpr,
    ANCHORED: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """One program takes BLOCK_Q of a segment's (row, head) pairs that share one KV head."""
    tile, segment, kv_head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + segment)
    rows = tl.load(starts + segment + 1) - start
    if tile * BLOCK_Q >= rows * GROUP:
        return
    cached = tl.load(cached_lengths + segment)

    pair = tile * BLOCK_Q + tl.arange(0, BLOCK_Q)
    row = start + tl.minimum(pair // GROUP, rows - 1)
    dim = tl.arange(0, BLOCK_D)
    at = ((row * KV_HEADS + kv_head) * GROUP + pair % GROUP)[:, None] * HEAD_DIM + dim[None, :]
    real = (pair < rows * GROUP)[:, None] & (dim < HEAD_DIM)[None, :]
    query = tl.load(queries + at, mask=real, other=0.0)
    position, enter = tl.load(positions + row), tl.load(enters + row)

    end = cached + rows
    if CAUSAL:  # Ancestors come before their descendants.
        end = tl.minimum(end, cached + ((tile + 1) * BLOCK_Q - 1) // GROUP + 1)
    # Finite, so that a block of keys that a row cannot see at all leaves no NaN behind.
    peak = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    weighted = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for first in range(tl.maximum(cached - window, 0), end, BLOCK_K):
        index = first + tl.arange(0, BLOCK_K)
        present = index < end
        page = tl.load(tables + segment * table_width + index // PAGE, mask=present, other=0)
        slot = (page.to(tl.int64) * KV_HEADS + kv_head) * PAGE + index % PAGE
        where = slot[:, None] * HEAD_DIM + dim[None, :]
        stored = present[:, None] & (dim < HEAD_DIM)[None, :]
        key = tl.load(keys + where, mask=stored, other=0.0)
        value = tl.load(values + where, mask=stored, other=0.0)

        new = present & (index >= cached)
        key_row = start + index - cached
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
        weighted *= fade[:, None]
        weighted += tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = new_peak
    tl.store(out + at, (weighted / total[:, None]).to(out.dtype.element_ty), mask=real)


def constants(
    spec: AttentionSpec, kv_heads: int, head_dim: int, longest: int, dtype: torch.dtype
) -> dict[str, int]:
    """Tiles small enough for the 99 KB of shared memory on sm_86; `longest` is in rows."""
    narrow, group = head_dim * dtype.itemsize <= 256, spec.heads // kv_heads
    return {
        "KV_HEADS": kv_heads,
        "GROUP": group,
        "HEAD_DIM": head_dim,
        "CAUSAL": spec.causal,
        "ANCHORED": spec.anchored,
        "PAGE": PAGE_SIZE,
        "BLOCK_Q": 64 if narrow and longest * group > 64 else 16,
        "BLOCK_K": 64 if narrow else 16,
        "BLOCK_D": max(16, triton.next_power_of_2(head_dim)),
    }


def tree_attention(
    queries: Tensor, keys: Tensor, values: Tensor, layout: Layout, spec: AttentionSpec
) -> Tensor:
    """Contiguous queries [rows, heads, head_dim] against one layer of a contiguous cache."""
    _, kv_heads, _, head_dim = keys.shape
    longest = max(len(segment.parents) for segment in layout.segments)
    fixed = constants(spec, kv_heads, head_dim, longest, queries.dtype)
    grid = (triton.cdiv(longest * fixed["GROUP"], fixed["BLOCK_Q"]), len(layout.segments), kv_heads)
    rows, segments = layout.by_row, layout.by_segment
    out = torch.empty_like(queries)
    tree_attention_kernel[grid](
        *(queries, keys, values, out, rows.positions, rows.enters, rows.exits),
        *(segments.starts, segments.cached, segments.tables, layout.table_width),
        *(spec.window, spec.ahead, head_dim**-0.5),
        **fixed,
        num_warps=NUM_WARPS,
    )
    return out
