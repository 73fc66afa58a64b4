"""The parts of gated DeltaNet that are not the recurrence: convolution, gates, tail and norm."""

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.launch import cdiv, kernel, padded
from paceline_kernels.layout import Layout
from paceline_kernels.reference import DeltaNet

TILE = tl.constexpr(16)
"""Rows that the recurrence solves for at once."""
_CHANNELS, _NORMED_HEADS = 1024, 16


@kernel
def _input(
    projected: tl.tensor,
    tail: tl.tensor,
    index: tl.tensor,
    channel: tl.tensor,
    real: tl.tensor,
    before: tl.tensor,
    stride: int,
    CHANNELS: tl.constexpr,
) -> tl.tensor:
    """A segment's row `index`. Negative ones are in its tail, if `before` has that many."""
    new = tl.load(projected + index * stride + channel, mask=real & (index >= 0), other=0.0)
    old = tl.load(
        tail + index * CHANNELS + channel, mask=real & (index < 0) & (index >= -before), other=0.0
    )
    return new.to(tl.float32) + old


@kernel
def prepare_kernel(
    projected: tl.tensor,
    tails: tl.tensor,
    convolution: tl.tensor,
    decay: tl.tensor,
    step_bias: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    betas: tl.tensor,
    totals: tl.tensor,
    parents: tl.tensor,
    starts: tl.tensor,
    cached: tl.tensor,
    seats: tl.tensor,
    settled: tl.tensor,
    stride: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes one tile of a segment's rows, and one head of queries, keys or values."""
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    first, segment, which = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + segment).to(tl.int64)
    length = tl.load(starts + segment + 1) - start
    if first >= length:
        return
    own, dim = first + tl.arange(0, TILE)[:, None], tl.arange(0, BLOCK_D)[None, :]
    head = which - 2 * KEY_HEADS  # Of the values; negative for queries and keys.
    channel = tl.where(head < 0, which * KEY_DIM, CHANNELS - (HEADS - head) * VALUE_DIM) + dim
    used = dim < tl.where(head < 0, KEY_DIM, VALUE_DIM)
    real, rows, above = (own < length) & used, projected + start * stride, parents + start
    tail = tails + (tl.load(seats + segment).to(tl.int64) + 1) * (TAPS - 1) * CHANNELS
    before = tl.load(cached + segment)

    index, mixed = own, tl.full([TILE, BLOCK_D], 0, tl.float32)
    for back in tl.static_range(TAPS):
        weights = tl.load(
            convolution + (TAPS - 1 - back) * CHANNELS + channel, mask=used, other=0.0
        )
        mixed += weights * _input(rows, tail, index, channel, real, before, stride, CHANNELS)
        inside = (own < length) & (index >= 0)
        index = tl.where(inside, tl.load(above + index, mask=inside, other=0), index - 1)
    mixed /= 1 + tl.exp(-mixed)

    if head < 0:
        unit = mixed * tl.rsqrt(tl.sum(mixed * mixed, axis=1)[:, None] + 1e-6)
        at = ((start + own) * KEY_HEADS + which % KEY_HEADS) * KEY_DIM + dim
        if which < KEY_HEADS:
            tl.store(queries + at, unit * KEY_DIM**-0.5, mask=real)
        else:
            tl.store(keys + at, unit, mask=real)
    else:
        place, scalars = (start + own) * HEADS + head, rows + CHANNELS + HEADS * VALUE_DIM + head
        tl.store(values + place * VALUE_DIM + dim, mixed, mask=real)
        beta = tl.load(scalars + own * stride, mask=own < length, other=0.0).to(tl.float32)
        tl.store(betas + place, 1 / (1 + tl.exp(-beta)), mask=own < length)
        # The log decay since the state: the tile's first row if that moves, or else the root.
        since = tl.where(tl.load(settled + segment) != 0, first, 0)
        node, total = tl.where(own < length, own, -1), tl.full([TILE, 1], 0, tl.float32)
        while tl.max(node) >= since:
            a = tl.load(scalars + HEADS + node * stride, mask=node >= since, other=0.0)
            a = a.to(tl.float32) + tl.load(step_bias + head)
            total += tl.where(
                node >= since, tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a))), 0.0
            )
            node = tl.load(above + node, mask=node >= since, other=-1)
        tl.store(totals + place, total * tl.load(decay + head), mask=own < length)


@kernel
def tail_kernel(
    projected: tl.tensor,
    tails: tl.tensor,
    leaves: tl.tensor,
    parents: tl.tensor,
    starts: tl.tensor,
    cached: tl.tensor,
    seats: tl.tensor,
    settled: tl.tensor,
    stride: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Saves the settled segments' last inputs or, given `leaves`, those of the others' paths."""
    segment, channel = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(starts + segment)
    index = tl.load(starts + segment + 1) - start - 1
    if (index < 0) | ((tl.load(settled + segment) != 0) == (leaves is not None)):
        return
    if leaves is not None:
        index = tl.load(leaves + segment)
    tail = tails + (tl.load(seats + segment).to(tl.int64) + 1) * (TAPS - 1) * CHANNELS
    rows, real = projected + start.to(tl.int64) * stride, channel < CHANNELS
    # Oldest first, since the old tail may supply some of the new one.
    for age in tl.static_range(TAPS - 1, 0, -1):
        node = index + tl.full([1], 0, tl.int32)
        for _ in tl.static_range(age - 1):
            node = tl.where(
                node >= 0, tl.load(parents + start + node, mask=node >= 0, other=0), node - 1
            )
        x = _input(rows, tail, node, channel, real, tl.load(cached + segment), stride, CHANNELS)
        tl.debug_barrier()
        tl.store(tail - age * CHANNELS + channel, x, mask=real)


@kernel
def gated_norm_kernel(
    x: tl.tensor,
    gates: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    rows: int,
    stride: int,
    eps: float,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    pair = tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    row, dim = pair // HEADS, tl.arange(0, BLOCK_D)[None, :]
    live = (tl.load(slots + row, mask=row < rows, other=-1) >= 0) & (dim < DIM)
    value = tl.load(x + pair * DIM + dim, mask=live, other=0.0)
    gate = tl.load(gates + row * stride + pair % HEADS * DIM + dim, mask=live, other=0.0).to(
        tl.float32
    )
    value *= tl.rsqrt(tl.sum(value * value, axis=1)[:, None] / DIM + eps)
    value *= tl.load(weight + dim, mask=dim < DIM, other=0.0) * gate / (1 + tl.exp(-gate))
    tl.store(out + pair * DIM + dim, value, mask=(row < rows) & (dim < DIM))


def prepare(layer: DeltaNet, projected: Tensor, layout: Layout) -> list[Tensor]:
    """Each row's queries, keys, values, beta and summed log decay."""
    spec, heads, segments = layer.spec, layer.spec.value_heads, layout.by_segment
    widths = [spec.key_heads * spec.key_dim] * 2 + [heads * spec.value_dim, heads, heads]
    made = [projected.new_empty(layout.rows, width, dtype=torch.float32) for width in widths]
    prepare_kernel[cdiv(layout.longest, TILE.value), layout.count, 2 * spec.key_heads + heads](
        *(projected, layer.tails, spec.convolution, spec.decay, spec.step_bias, *made),
        *(
            layout.by_row.parents,
            segments.starts,
            segments.cached,
            segments.seats,
            segments.settled,
        ),
        *(projected.stride(0), spec.key_heads, heads, spec.key_dim, spec.value_dim),
        *(len(spec.convolution), padded(max(spec.key_dim, spec.value_dim))),
    )
    return made


def save_tails(layer: DeltaNet, projected: Tensor, layout: Layout, leaves: Tensor | None) -> None:
    spec, segments = layer.spec, layout.by_segment
    tail_kernel[layout.count, cdiv(spec.channels, _CHANNELS)](
        *(projected, layer.tails, leaves, layout.by_row.parents),
        *(segments.starts, segments.cached, segments.seats, segments.settled),
        *(projected.stride(0), spec.channels, len(spec.convolution), _CHANNELS),
    )


def gated_norm(layer: DeltaNet, x: Tensor, projected: Tensor, layout: Layout) -> Tensor:
    spec, out = layer.spec, projected.new_empty(x.shape)
    gated_norm_kernel[(cdiv(layout.rows * spec.value_heads, _NORMED_HEADS),)](
        *(x, projected[:, spec.channels :], spec.norm.weight, out, layout.by_row.slots),
        *(layout.rows, projected.stride(0), spec.norm.eps),
        *(spec.value_heads, spec.value_dim, padded(spec.value_dim), _NORMED_HEADS),
    )
    return out
