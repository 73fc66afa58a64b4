"""Gated DeltaNet over trees, one row at a time, by the recurrence in reference/delta.py.

A few columns of a state stay in one warp's registers while a segment's rows go by, depth first.
After a leaf, the state above the next row is rebuilt from the saved updates of its ancestors. A
settled chain then stores its state. A tree leaves it alone, and the commit applies one path.

All of it is float32, with no `tl.dot`. Every row takes the same sums in the same order, whether it
is plain or in a prompt, a chain or a tree, so this is always deterministic.
"""

from collections.abc import Sequence
from typing import Self

import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.delta_rows import gated_norm, prepare, save_tail
from paceline_kernels.gpu.launch import cdiv, kernel, padded
from paceline_kernels.layout import Layout
from paceline_kernels.reference import DeltaNet

_STATE_PER_WARP = 1024  # 32 registers a thread, of which a tree needs two sets.
_LAYERS_PER_COMMIT = 16  # Each adds its pointers to the launch's arguments.


@kernel
def _advance(state: tl.tensor, fade: tl.tensor, key: tl.tensor, update: tl.tensor) -> tl.tensor:
    """An explicit `fma` leaves the compiler no choice of where to round."""
    return tl.fma(key[:, None], update, fade * state)


@kernel
def recur_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    betas: tl.tensor,
    fades: tl.tensor,
    order: tl.tensor,
    paths: tl.tensor,
    updates: tl.tensor,
    out: tl.tensor,
    projected: tl.tensor,
    states: tl.tensor,
    tails: tl.tensor,
    positions: tl.tensor,
    enters: tl.tensor,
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
    TILED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """A program takes BLOCK_V columns of one head's state, for one segment."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    part, segment = tl.program_id(0), tl.program_id(1)
    start, end = tl.load(starts + segment), tl.load(starts + segment + 1)
    if start == end:
        return
    state_slot, before = tl.load(state_slots + segment).to(tl.int64), tl.load(cached + segment)
    head, k_at, v_at, s_at, k_real, v_real = _columns(
        part, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TILED, BLOCK_K, BLOCK_V
    )
    held = states + state_slot * KEY_DIM * VALUES + s_at
    state = tl.where(before > 0, tl.load(held, mask=k_real[:, None] & v_real, other=0.0), 0.0)
    # The state after the first `forked` ancestors that all the rows still to come have in common.
    trunk, forked = state, 0

    row = start.to(tl.int64)
    q = tl.load(queries + row * KEYS + k_at, mask=k_real, other=0.0)
    k = tl.load(keys + row * KEYS + k_at, mask=k_real, other=0.0)
    v = tl.load(values + row * VALUES + v_at, mask=v_real, other=0.0)
    beta, fade = tl.load(betas + row * HEADS + head), tl.load(fades + row * HEADS + head)
    for place in range(start + 1, end + 1):
        # The next row's inputs arrive while this one is worked on.
        after = tl.load(order + tl.minimum(place, end - 1)).to(tl.int64)
        next_q = tl.load(queries + after * KEYS + k_at, mask=k_real, other=0.0)
        next_k = tl.load(keys + after * KEYS + k_at, mask=k_real, other=0.0)
        next_v = tl.load(values + after * VALUES + v_at, mask=v_real, other=0.0)
        scalars = after * HEADS + head
        next_beta, next_fade = tl.load(betas + scalars), tl.load(fades + scalars)
        is_leaf = start + tl.load(parents + after) != row

        update = beta * (v - tl.sum(fade * state * k[:, None], axis=0, keep_dims=True))
        state = _advance(state, fade, k, update)
        at = row * VALUES + v_at
        tl.store(updates + at, update, mask=v_real)
        tl.store(out + at, tl.sum(state * q[:, None], axis=0, keep_dims=True), mask=v_real)

        if is_leaf & (place < end):
            tl.debug_barrier()  # Other threads stored the updates.
            state, first = trunk, forked
            # Not `range(forked, ...)`: Triton 3.7 drops a carried value that only bounds a loop.
            for step in range(tl.load(positions + after) - before - first):
                depth = first + step
                above = tl.load(paths + after * rows + depth).to(tl.int64)
                state = _advance(
                    state,
                    tl.load(fades + above * HEADS + head),
                    tl.load(keys + above * KEYS + k_at, mask=k_real, other=0.0),
                    tl.load(updates + above * VALUES + v_at, mask=v_real, other=0.0),
                )
                if tl.load(enters + above) == depth:  # A line of first children, which go last.
                    trunk, forked = state, depth + 1
        row, q, k, v, beta, fade = after, next_q, next_k, next_v, next_beta, next_fade

    if tl.load(settled + segment) != 0:
        tl.store(held, state, mask=k_real[:, None] & v_real)
        channel, last = part * BLOCK_C + tl.arange(0, BLOCK_C), end - start - 1
        CHANNELS: tl.constexpr = 2 * KEYS + VALUES
        save_tail(
            projected,
            tails,
            parents,
            start,
            last,
            state_slot,
            before,
            channel,
            stride,
            CHANNELS,
            TAPS,
        )


@kernel
def commit_kernel(
    layers: tl.tuple,
    leaves: tl.tensor,
    enters: tl.tensor,
    exits: tl.tensor,
    parents: tl.tensor,
    starts: tl.tensor,
    cached: tl.tensor,
    state_slots: tl.tensor,
    settled: tl.tensor,
    stride: int,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    TAPS: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    BLOCK_C: tl.constexpr,
) -> None:
    """A program takes BLOCK_V columns of one head's state, for one segment and one layer."""
    KEYS: tl.constexpr = KEY_HEADS * KEY_DIM
    VALUES: tl.constexpr = HEADS * VALUE_DIM
    part, segment = tl.program_id(0), tl.program_id(1)
    if tl.load(settled + segment) != 0:
        return
    states, tails, projected, keys, fades, updates = layers[0]
    for index in tl.static_range(1, len(layers)):
        if tl.program_id(2) == index:
            states, tails, projected, keys, fades, updates = layers[index]
    state_slot, before = tl.load(state_slots + segment).to(tl.int64), tl.load(cached + segment)
    head, k_at, v_at, s_at, k_real, v_real = _columns(
        part, KEY_HEADS, HEADS, KEY_DIM, VALUE_DIM, TILED, BLOCK_K, BLOCK_V
    )
    held = states + state_slot * KEY_DIM * VALUES + s_at
    state = tl.where(before > 0, tl.load(held, mask=k_real[:, None] & v_real, other=0.0), 0.0)
    start, leaf = tl.load(starts + segment).to(tl.int64), tl.load(leaves + segment)
    enter = tl.load(enters + start + leaf)
    for row in range(start, start + leaf + 1):
        if (tl.load(enters + row) <= enter) & (enter < tl.load(exits + row)):
            state = _advance(
                state,
                tl.load(fades + row * HEADS + head),
                tl.load(keys + row * KEYS + k_at, mask=k_real, other=0.0),
                tl.load(updates + row * VALUES + v_at, mask=v_real, other=0.0),
            )
    tl.store(held, state, mask=k_real[:, None] & v_real)
    channel = part * BLOCK_C + tl.arange(0, BLOCK_C)
    CHANNELS: tl.constexpr = 2 * KEYS + VALUES
    save_tail(
        projected, tails, parents, start, leaf, state_slot, before, channel, stride, CHANNELS, TAPS
    )


@kernel
def _columns(
    part: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A part's head; its offsets in a row's keys and values and in a state; their masks."""
    PARTS: tl.constexpr = (VALUE_DIM + BLOCK_V - 1) // BLOCK_V
    head, dim = part // PARTS, tl.arange(0, BLOCK_K)
    column = part % PARTS * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    key_head = head % KEY_HEADS if TILED else head // (HEADS // KEY_HEADS)
    k_at, v_at = key_head * KEY_DIM + dim, head * VALUE_DIM + column
    s_at = (head * KEY_DIM + dim[:, None]) * VALUE_DIM + column
    return head, k_at, v_at, s_at, dim < KEY_DIM, column < VALUE_DIM


class TritonDeltaNet(DeltaNet):
    def __call__(self, projected: Tensor, layout: Layout) -> Tensor:
        prepared, rows, segments = (
            prepare(self, projected, layout),
            layout.by_row,
            layout.by_segment,
        )
        updates, out = (prepared.values.new_empty(prepared.values.shape) for _ in range(2))
        parts, sizes = self._cut(warps=1)
        recur_kernel[parts, layout.count](
            *(*prepared, updates, out, projected, self.states, self.tails),
            *(rows.positions, rows.enters, rows.parents),
            *(segments.starts, segments.cached, segments.state_slots, segments.settled),
            *(layout.rows, projected.stride(0), *sizes),
            num_warps=1,
        )
        self.hold(layout, projected, prepared.keys, prepared.fades, updates)
        return gated_norm(self, out, projected, layout)

    def commit(self, layout: Layout, leaves: Tensor) -> None:
        self.commit_all([self], layout, leaves)

    @classmethod
    def commit_all(cls, layers: Sequence[Self], layout: Layout, leaves: Tensor) -> None:
        rows, segments = layout.by_row, layout.by_segment
        for first in range(0, len(layers), _LAYERS_PER_COMMIT):
            group = layers[first : first + _LAYERS_PER_COMMIT]
            parts, sizes = group[0]._cut(warps=4)
            commit_kernel[parts, layout.count, len(group)](
                tuple((layer.states, layer.tails, *layer._held) for layer in group),
                *(leaves, rows.enters, rows.exits, rows.parents),
                *(segments.starts, segments.cached, segments.state_slots, segments.settled),
                *(group[0]._held[0].stride(0), *sizes),
                num_warps=4,
            )
        for layer in layers:
            layer._held = []

    def _cut(self, warps: int) -> tuple[int, tuple[int, ...]]:
        """How many programs share a state slot's state and tail, and the kernels' constants."""
        spec, block_k = self.spec, padded(self.spec.key_dim)
        block_v = min(warps * _STATE_PER_WARP // block_k, padded(spec.value_dim))
        parts = spec.value_heads * cdiv(spec.value_dim, block_v)
        return parts, (
            *(spec.key_heads, spec.value_heads, spec.key_dim, spec.value_dim, spec.tiled),
            *(len(spec.convolution), block_k, block_v, padded(cdiv(spec.channels, parts))),
        )
