"""From logits to what is kept: noise, choice, the tree walk and cache compaction."""

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.gpu.launch import cdiv, kernel, padded
from paceline_kernels.layout import Layout

_TOKENS = 4096


@kernel
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@kernel
def score_kernel(
    logits: tl.tensor,
    noise: tl.tensor,
    ids: tl.tensor,
    floors: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    """Adds noise.py's noise to a block of one row. Given `winners`, keeps only the block's best."""
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    column = first + tl.arange(0, BLOCK)
    score = tl.load(logits + row * count + column, mask=column < count, other=float("-inf"))
    score = score.to(tl.float32)
    if floors is not None:
        score = tl.where(score < tl.load(floors + row), float("-inf"), score)
    temperature = tl.load(noise + row * 3 + 2).to(tl.float32, bitcast=True)
    if temperature > 0:
        token = column if ids is None else tl.load(ids + column, mask=column < count, other=0)
        bits = _scramble((token ^ tl.load(noise + row * 3)).to(tl.uint32, bitcast=True))
        bits = _scramble(bits ^ tl.load(noise + row * 3 + 1).to(tl.uint32, bitcast=True))
        uniform = ((bits >> 9).to(tl.float32) + 0.5) / 8388608.0
        score -= temperature * tl.log(-tl.log(uniform))
    if winners is None:
        tl.store(scores + row * count + column, score, mask=column < count)
    else:
        block = row * tl.num_programs(1) + tl.program_id(1)
        tl.store(scores + block, tl.max(score, axis=0))
        tl.store(winners + block, tl.minimum(first + tl.argmax(score, axis=0), count - 1))


def add_noise(logits: Tensor, noise: Tensor, ids: Tensor | None) -> Tensor:
    (rows, count), scores = logits.shape, logits.new_empty(logits.shape, dtype=torch.float32)
    block = min(padded(count), _TOKENS)
    score_kernel[rows, cdiv(count, block)](logits, noise, ids, None, scores, None, count, block)
    return scores


def choose(logits: Tensor, noise: Tensor, floors: Tensor | None) -> Tensor:
    (rows, count), block = logits.shape, min(padded(logits.shape[1]), _TOKENS)
    best = logits.new_empty(rows, cdiv(count, block), dtype=torch.float32)
    winners = torch.empty_like(best, dtype=torch.int32)
    score_kernel[tuple(best.shape)](logits, noise, None, floors, best, winners, count, block)
    return winners.gather(1, best.argmax(1, keepdim=True))[:, 0]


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
    keys: tl.tensor,
    values: tl.tensor,
    leaves: tl.tensor,
    slots: tl.tensor,
    enters: tl.tensor,
    exits: tl.tensor,
    starts: tl.tensor,
    settled: tl.tensor,
    layer_slots: int,
    WIDTH: tl.constexpr,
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
            source = (layer + tl.load(slots + row)) * WIDTH + column
            target = (layer + tl.load(slots + place)) * WIDTH + column
            tl.store(
                keys + target, tl.load(keys + source, mask=column < WIDTH), mask=column < WIDTH
            )
            tl.store(
                values + target, tl.load(values + source, mask=column < WIDTH), mask=column < WIDTH
            )
            tl.debug_barrier()
        place += kept.to(tl.int32)


def compact(cache: KVCache, layout: Layout, leaves: Tensor) -> None:
    layers, pages, kv_heads, page_size, head_dim = cache.keys.shape
    rows, segments, width = layout.by_row, layout.by_segment, kv_heads * head_dim
    compact_kernel[layout.count, layers](
        *(cache.keys, cache.values, leaves, rows.slots, rows.enters, rows.exits),
        *(segments.starts, segments.settled, pages * page_size, width, padded(width)),
    )
