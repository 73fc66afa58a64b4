"""The parts of gated DeltaNet that are not the recurrence: convolution, gates, tail and norm."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.launch import cdiv, kernel, padded
from paceline_kernels.layout import Layout
from paceline_kernels.reference import DeltaNet

_PREPARED, _NORMED_HEADS = 1024, 16  # By one program: elements, and heads.


class Prepared(NamedTuple):
    """All are by row."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    betas: Tensor
    fades: Tensor
    """exp(g)"""
    order: Tensor
    """Each segment's rows depth first, with a row's first child after its others."""
    paths: Tensor
    """[unsettled rows, rows]: a tree node's ancestor at each depth."""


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
    fades: tl.tensor,
    order: tl.tensor,
    paths: tl.tensor,
    positions: tl.tensor,
    exits: tl.tensor,
    parents: tl.tensor,
    starts: tl.tensor,
    cached: tl.tensor,
    state_slots: tl.tensor,
    settled: tl.tensor,
    rows: int,
    stride: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TAPS: tl.constexpr,
    TILE: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """A program takes a tile of a segment's rows, and one head of queries, keys or values.

    The last takes no head, and traces the rows' order and paths.
    """
    CHANNELS: tl.constexpr = 2 * KEY_HEADS * KEY_DIM + HEADS * VALUE_DIM
    first, segment, which = tl.program_id(0) * TILE, tl.program_id(1), tl.program_id(2)
    start = tl.load(starts + segment).to(tl.int64)
    length = tl.load(starts + segment + 1) - start
    if first >= length:
        return
    own, dim = first + tl.arange(0, TILE)[:, None], tl.arange(0, BLOCK_D)[None, :]
    head = which - 2 * KEY_HEADS  # Of the values; negative for queries and keys.
    before, above = tl.load(cached + segment), parents + start
    if head == HEADS:
        inside = own < length
        depth = tl.load(positions + start + own, mask=inside, other=before) - before
        place = length - tl.load(exits + start + own, mask=inside, other=0) + depth
        tl.store(order + start + place, start + own, mask=inside)
        if tl.load(settled + segment) == 0:
            node = own
            for up in range(1, tl.max(depth) + 1):
                node = tl.load(above + node, mask=up <= depth, other=0)
                tl.store(paths + (start + own) * rows + depth - up, start + node, mask=up <= depth)
        return
    channel = tl.where(head < 0, which * KEY_DIM, CHANNELS - (HEADS - head) * VALUE_DIM) + dim
    used = dim < tl.where(head < 0, KEY_DIM, VALUE_DIM)
    real, inputs = (own < length) & used, projected + start * stride
    tail = tails + (tl.load(state_slots + segment).to(tl.int64) + 1) * (TAPS - 1) * CHANNELS

    index, mixed = own, tl.full([TILE, BLOCK_D], 0, tl.float32)
    for back in tl.static_range(TAPS):
        weights = tl.load(
            convolution + (TAPS - 1 - back) * CHANNELS + channel, mask=used, other=0.0
        )
        mixed += weights * _input(inputs, tail, index, channel, real, before, stride, CHANNELS)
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
        place, scalars = (start + own) * HEADS + head, inputs + CHANNELS + HEADS * VALUE_DIM + head
        tl.store(values + place * VALUE_DIM + dim, mixed, mask=real)
        beta = tl.load(scalars + own * stride, mask=own < length, other=0.0).to(tl.float32)
        tl.store(betas + place, 1 / (1 + tl.exp(-beta)), mask=own < length)
        a = tl.load(scalars + HEADS + own * stride, mask=own < length, other=0.0).to(tl.float32)
        a += tl.load(step_bias + head)
        softplus = tl.maximum(a, 0.0) + tl.log(1 + tl.exp(-tl.abs(a)))
        tl.store(fades + place, tl.exp(tl.load(decay + head) * softplus), mask=own < length)


@kernel
def save_tail(
    projected: tl.tensor,
    tails: tl.tensor,
    parents: tl.tensor,
    start: tl.tensor,
    leaf: tl.tensor,
    state_slot: tl.tensor,
    before: tl.tensor,
    channel: tl.tensor,
    stride: int,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
) -> None:
    """Keeps the last inputs on the path to `leaf`, in channels that no other program touches."""
    tail, inputs = (
        tails + (state_slot + 1) * (TAPS - 1) * CHANNELS,
        projected + start.to(tl.int64) * stride,
    )
    age = tl.arange(0, 2 ** (TAPS - 2).bit_length())[:, None]
    node = leaf + 0 * age
    for up in tl.static_range(1, TAPS - 1):
        parent = tl.load(parents + start + node, mask=node >= 0, other=0)
        node = tl.where(age < up, node, tl.where(node >= 0, parent, node - 1))
    real = (age < TAPS - 1) & (channel < CHANNELS)
    x = _input(inputs, tail, node, channel, real, before, stride, CHANNELS)
    tl.debug_barrier()  # The old tail may supply some of the new one.
    tl.store(tail - (age + 1) * CHANNELS + channel, x, mask=real)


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


def prepare(layer: DeltaNet, projected: Tensor, layout: Layout) -> Prepared:
    spec, heads, rows, segments = (
        layer.spec,
        layer.spec.value_heads,
        layout.by_row,
        layout.by_segment,
    )
    widths = [spec.key_heads * spec.key_dim] * 2 + [heads * spec.value_dim, heads, heads]
    made = Prepared._make(
        [projected.new_empty(layout.rows, width, dtype=torch.float32) for width in widths]
        + [rows.parents.new_empty(n, layout.rows) for n in (1, max(1, layout.unsettled_rows))]
    )
    block = padded(max(spec.key_dim, spec.value_dim))
    tile = _PREPARED // block
    prepare_kernel[cdiv(layout.longest, tile), layout.count, 2 * spec.key_heads + heads + 1](
        *(projected, layer.tails, spec.convolution, spec.decay, spec.step_bias, *made),
        *(rows.positions, rows.exits, rows.parents),
        *(segments.starts, segments.cached, segments.state_slots, segments.settled),
        *(layout.rows, projected.stride(0), spec.key_heads, heads, spec.key_dim, spec.value_dim),
        *(len(spec.convolution), tile, block),
    )
    return made


def gated_norm(layer: DeltaNet, x: Tensor, projected: Tensor, layout: Layout) -> Tensor:
    spec, out = layer.spec, projected.new_empty(x.shape)
    gated_norm_kernel[(cdiv(layout.rows * spec.value_heads, _NORMED_HEADS),)](
        *(x, projected[:, spec.channels :], spec.norm.weight, out, layout.by_row.slots),
        *(layout.rows, projected.stride(0), spec.norm.eps),
        *(spec.value_heads, spec.value_dim, padded(spec.value_dim), _NORMED_HEADS),
    )
    return out
