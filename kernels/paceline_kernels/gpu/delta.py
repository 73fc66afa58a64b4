"""Gated DeltaNet over trees, in the chunk form that reference/delta.py explains.

Rows go in tiles, parents first. A settled chain moves its state on after each tile. A tree leaves
the state alone: a tile reads the updates of the tiles before it, and the commit adds one path's.
All of it is float32, with no TF32.
"""

from typing import Any

import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.delta_rows import TILE, gated_norm, prepare, save_tails
from paceline_kernels.gpu.launch import cdiv, kernel, padded
from paceline_kernels.layout import Layout
from paceline_kernels.reference import DeltaNet, DeltaSpec

_BLOCK_V = 16  # At 32, a block of the state spills out of the registers.


@kernel
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, input_precision="ieee")


@kernel
def _state(held: tl.tensor, real: tl.tensor, before: tl.tensor) -> tl.tensor:
    return tl.where(tl.load(before) > 0, tl.load(held, mask=real, other=0.0), 0.0)


@kernel
def _fades(
    total: tl.tensor, enter: tl.tensor, above: tl.tensor, enters: tl.tensor, exits: tl.tensor
) -> tl.tensor:
    """[rows, rows above]: the decay from an ancestor to a row, and zero for any other pair."""
    related = (enters[None, :] <= enter[:, None]) & (enter[:, None] < exits[None, :])
    return tl.exp(tl.where(related, total[:, None] - above[None, :], float("-inf")))


@kernel
def recur_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    betas: tl.tensor,
    totals: tl.tensor,
    updates: tl.tensor,
    out: tl.tensor,
    states: tl.tensor,
    enters: tl.tensor,
    exits: tl.tensor,
    starts: tl.tensor,
    cached: tl.tensor,
    seats: tl.tensor,
    settled: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    """A program takes BLOCK_V columns of one head's state, for one segment."""
    segment, head = tl.program_id(1), tl.program_id(2)
    start, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    if start == end:
        return
    moves = tl.load(settled + segment) != 0
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    lane, dim = tl.arange(0, TILE), tl.arange(0, BLOCK_K)
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    k_at, k_real = key_head * KEY_DIM + dim[None, :], dim[None, :] < KEY_DIM
    v_at, v_real = head * VALUE_DIM + column, column < VALUE_DIM
    held = (tl.load(seats + segment).to(tl.int64) * HEADS + head) * KEY_DIM + dim[:, None]
    held, s_real = states + held * VALUE_DIM + column, (dim[:, None] < KEY_DIM) & v_real
    state = _state(held, s_real, cached + segment)

    for first in range(start, end, TILE):
        row, real = first + lane, first + lane < end
        k_rows, v_rows = row[:, None] * KEY_HEADS * KEY_DIM, row[:, None] * HEADS * VALUE_DIM
        q = tl.load(queries + k_rows + k_at, mask=real[:, None] & k_real, other=0.0)
        k = tl.load(keys + k_rows + k_at, mask=real[:, None] & k_real, other=0.0)
        v = tl.load(values + v_rows + v_at, mask=real[:, None] & v_real, other=0.0)
        beta = tl.load(betas + row * HEADS + head, mask=real, other=0.0)[:, None]
        total = tl.load(totals + row * HEADS + head, mask=real, other=0.0)
        enter, leave = (
            tl.load(enters + row, mask=real, other=-1),
            tl.load(exits + row, mask=real, other=-1),
        )
        recalled = tl.exp(total)[:, None] * _dot(k, state)
        result = tl.exp(total)[:, None] * _dot(q, state)
        for earlier in range(start, tl.where(moves, start, first), TILE):
            up = earlier + lane
            k_up = tl.load(keys + up[:, None] * KEY_HEADS * KEY_DIM + k_at, mask=k_real, other=0.0)
            u_up = tl.load(updates + up[:, None] * HEADS * VALUE_DIM + v_at, mask=v_real, other=0.0)
            above = tl.load(totals + up * HEADS + head)
            from_above = _fades(total, enter, above, tl.load(enters + up), tl.load(exits + up))
            recalled += _dot(from_above * _dot(k, tl.trans(k_up)), u_up)
            result += _dot(from_above * _dot(q, tl.trans(k_up)), u_up)

        # Row i depends only on earlier ones, so it is exact after i substitutions.
        fades, wanted = _fades(total, enter, total, enter, leave), beta * (v - recalled)
        coupling = tl.where(lane[None, :] < lane[:, None], beta * fades * _dot(k, tl.trans(k)), 0.0)
        update, last = wanted, tl.minimum(end - first, TILE) - 1
        for _ in range(last):
            update = wanted - _dot(coupling, update)
        result += _dot(fades * _dot(q, tl.trans(k)), update)
        tl.store(out + v_rows + v_at, result, mask=real[:, None] & v_real)
        if moves:
            final = tl.sum(tl.where(lane == last, total, 0.0), axis=0)
            to_last = tl.exp(tl.where(real, final - total, float("-inf")))[:, None]
            state = tl.exp(final) * state + _dot(tl.trans(k * to_last), update)
        else:
            tl.store(updates + v_rows + v_at, update, mask=real[:, None] & v_real)
        tl.debug_barrier()  # The next tile's threads read these updates.
    if moves:
        tl.store(held, state, mask=s_real)


@kernel
def commit_kernel(
    keys: tl.tensor,
    totals: tl.tensor,
    updates: tl.tensor,
    states: tl.tensor,
    leaves: tl.tensor,
    enters: tl.tensor,
    exits: tl.tensor,
    starts: tl.tensor,
    cached: tl.tensor,
    seats: tl.tensor,
    settled: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> None:
    segment, head = tl.program_id(1), tl.program_id(2)
    if tl.load(settled + segment) != 0:
        return
    start = tl.load(starts + segment)
    leaf = start + tl.load(leaves + segment)
    final, enter = tl.load(totals + leaf * HEADS + head), tl.load(enters + leaf)
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    dim = tl.arange(0, BLOCK_K)[:, None]
    column = tl.program_id(0) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    held = (tl.load(seats + segment).to(tl.int64) * HEADS + head) * KEY_DIM + dim
    held, s_real = states + held * VALUE_DIM + column, (dim < KEY_DIM) & (column < VALUE_DIM)
    state = tl.exp(final) * _state(held, s_real, cached + segment)
    for first in range(start, leaf + 1, TILE):
        row = first + tl.arange(0, TILE)
        kept = tl.load(enters + row, mask=row <= leaf, other=2**30) <= enter
        kept &= enter < tl.load(exits + row, mask=row <= leaf, other=0)
        total = tl.load(totals + row * HEADS + head, mask=kept, other=0.0)
        k_at = keys + (row[None, :] * KEY_HEADS + key_head) * KEY_DIM + dim
        u_at = updates + (row[:, None] * HEADS + head) * VALUE_DIM + column
        k = tl.load(k_at, mask=kept[None, :] & (dim < KEY_DIM), other=0.0)
        u = tl.load(u_at, mask=kept[:, None] & (column < VALUE_DIM), other=0.0)
        state += _dot(k, u * tl.exp(final - total)[:, None])
    tl.store(held, state, mask=s_real)


class TritonDeltaNet(DeltaNet):
    def __init__(self, spec: DeltaSpec, seats: int, deterministic: bool = False) -> None:
        super().__init__(spec, seats)
        self._deterministic = deterministic

    def __call__(self, projected: Tensor, layout: Layout) -> Tensor:
        queries, keys, values, betas, totals = prepare(self, projected, layout)
        updates, out = values.new_empty(values.shape), values.new_empty(values.shape)
        tensors = queries, keys, values, betas, totals, updates, out, self.states
        self._launch(recur_kernel, layout, *tensors)
        save_tails(self, projected, layout, leaves=None)
        self.hold(layout, projected, keys, totals, updates)
        return gated_norm(self, out, projected, layout)

    def commit(self, layout: Layout, leaves: Tensor) -> None:
        (projected, *solved), self._held = self._held, []
        self._launch(commit_kernel, layout, *solved, self.states, leaves)
        save_tails(self, projected, layout, leaves)

    def _launch(self, function: Any, layout: Layout, *tensors: Tensor) -> None:
        spec, rows, segments = self.spec, layout.by_row, layout.by_segment
        function[cdiv(spec.value_dim, _BLOCK_V), layout.count, spec.value_heads](
            *(*tensors, rows.enters, rows.exits),
            *(segments.starts, segments.cached, segments.seats, segments.settled),
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.tiled),
            *(padded(spec.key_dim), _BLOCK_V),
            num_warps=8,
            num_stages=1,
        )
