"""From the chosen tokens to what is kept: the tree walk, and cache compaction."""

import triton.language as tl
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.gpu.launch import kernel, padded
from paceline_kernels.layout import Layout


@kernel
def walk_kernel(
    tokens: tl.tensor,
    chosen: tl.tensor,
    leaves: tl.tensor,
    parents: tl.tensor,
    starts: tl.tensor,
    settled: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    segment, node = tl.program_id(0), tl.arange(0, BLOCK)
    start = tl.load(starts + segment)
    length = tl.load(starts + segment + 1) - start
    parent = tl.load(parents + start + node, mask=node < length, other=-1)
    token = tl.load(tokens + start + node, mask=node < length, other=-1)
    leaf, child = length - 1, tl.where(tl.load(settled + segment) != 0, -1, 0)
    while child >= 0:
        leaf = child
        holds = (parent == leaf) & (token == tl.load(chosen + start + leaf))
        child = tl.max(tl.where(holds, node, -1), axis=0)
    tl.store(leaves + segment, leaf)


def walk(layout: Layout, tokens: Tensor, chosen: Tensor, most_nodes: int) -> Tensor:
    leaves, segments = chosen.new_empty(layout.count), layout.by_segment
    walk_kernel[(layout.count,)](
        tokens, chosen, leaves, layout.by_row.parents, segments.starts, segments.settled, most_nodes
    )
    return leaves


@kernel
def compact_kernel(
    tensors: tl.tuple,
    leaves: tl.tensor,
    slots: tl.tensor,
    enters: tl.tensor,
    exits: tl.tensor,
    starts: tl.tensor,
    settled: tl.tensor,
    layer_slots: int,
    WIDTHS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """From the root down, so that a row only lands where the row before has already been moved."""
    segment, column = tl.program_id(0), tl.arange(0, BLOCK)
    if tl.load(settled + segment) != 0:
        return
    start, layer = tl.load(starts + segment), tl.program_id(1).to(tl.int64) * layer_slots
    leaf = start + tl.load(leaves + segment)
    enter, place = tl.load(enters + leaf), start
    for row in range(start, leaf + 1):
        kept = (tl.load(enters + row) <= enter) & (enter < tl.load(exits + row))
        if kept & (row != place):
            source, target = layer + tl.load(slots + row), layer + tl.load(slots + place)
            for each in tl.static_range(len(WIDTHS)):
                at, real = tensors[each] + column, column < WIDTHS[each]
                moved = tl.load(at + source * WIDTHS[each], mask=real)
                tl.store(at + target * WIDTHS[each], moved, mask=real)
            tl.debug_barrier()
        place += kept.to(tl.int32)


def compact(cache: KVCache, layout: Layout, leaves: Tensor) -> None:
    layers, pages, kv_heads, page_size, _ = cache.keys.shape
    rows, segments, tensors = layout.by_row, layout.by_segment, tuple(cache.tensors)
    widths = tuple(kv_heads * each.shape[-1] for each in tensors)
    compact_kernel[layout.count, layers](
        *(tensors, leaves, rows.slots, rows.enters, rows.exits),
        *(segments.starts, segments.settled, pages * page_size, widths, padded(max(widths))),
    )
