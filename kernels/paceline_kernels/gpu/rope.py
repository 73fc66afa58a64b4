"""The norms of queries and keys, RoPE and the cache write, in one kernel."""

import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.cache import store_heads
from paceline_kernels.gpu.launch import cdiv, kernel, padded, rows_per_program
from paceline_kernels.layout import Layout
from paceline_kernels.reference import Attention


@kernel
def rotate_kernel(
    projected: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    angles: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    v_weight: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rows: int,
    stride: int,
    eps: float,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_H: tl.constexpr,
) -> None:
    """A program takes BLOCK_H (row, head) pairs, each a query or a key with its value."""
    pair = tl.program_id(0).to(tl.int64) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    row, head = pair // (HEADS + KV_HEADS), pair % (HEADS + KV_HEADS)
    dim = tl.arange(0, BLOCK_D)[None, :]
    real, turned = (row < rows) & (dim < HEAD_DIM), (row < rows) & (dim < 2 * HALF)
    partner = tl.where(dim < HALF, dim + HALF, dim - HALF)
    source = projected + row * stride + head * HEAD_DIM
    x = tl.load(source + dim, mask=real, other=0.0).to(tl.float32)
    other = tl.load(source + partner, mask=turned, other=0.0).to(tl.float32)
    if k_weight is not None:
        scale = tl.rsqrt(tl.sum(x * x, axis=1)[:, None] / HEAD_DIM + eps)
        x *= scale * _weights(q_weight, k_weight, dim, head < HEADS, HEAD_DIM)
        other *= scale * _weights(q_weight, k_weight, partner, head < HEADS, HEAD_DIM)
    position = tl.load(positions + row, mask=row < rows, other=0).to(tl.int64)
    angle = angles + position * 2 * HALF + dim % HALF
    cos, sin = tl.load(angle, mask=turned, other=1.0), tl.load(angle + HALF, mask=turned, other=0.0)
    x = x * cos + tl.where(dim < HALF, -other, other) * sin

    tl.store(queries + (row * HEADS + head) * HEAD_DIM + dim, x, mask=real & (head < HEADS))
    slot = tl.load(slots + row, mask=row < rows, other=-1).to(tl.int64)
    cached, at = (head >= HEADS) & (slot >= 0), slot * KV_HEADS + head - HEADS
    store_heads(keys, scales, at, x, cached, HEAD_DIM, 0)
    value = tl.load(source + KV_HEADS * HEAD_DIM + dim, mask=real & cached, other=0.0)
    if v_weight is not None:
        value = value.to(tl.float32)
        value *= tl.rsqrt(tl.sum(value * value, axis=1)[:, None] / HEAD_DIM + eps)
        value *= tl.load(v_weight + dim, mask=dim < HEAD_DIM, other=0.0)
    store_heads(values, scales, at, value, cached, HEAD_DIM, 1)


@kernel
def _weights(
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    dim: tl.tensor,
    is_query: tl.tensor,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    of_query = tl.load(q_weight + dim, mask=dim < HEAD_DIM, other=0.0)
    return tl.where(is_query, of_query, tl.load(k_weight + dim, mask=dim < HEAD_DIM, other=0.0))


def rotate_and_store(layer: Attention, projected: Tensor, heads: int, layout: Layout) -> Tensor:
    """Returns the queries, [rows, heads, head_dim]. Rows of keys and values alone have no heads."""
    spec, dim, rows = layer.spec, layer.head_dim, layout.by_row
    queries = projected.new_empty(layout.rows, heads, dim)
    norms = (
        (spec.q_norm.weight, spec.k_norm.weight) if spec.q_norm and spec.k_norm else (None, None)
    )
    each = max(1, rows_per_program(dim) // 4)
    rotate_kernel[(cdiv(layout.rows * (heads + layer.stored_heads), each),)](
        *(
            projected,
            queries if heads else projected,
            layer.keys,
            layer.values,
            layer.scales,
            spec.angles,
            *norms,
            spec.v_norm.weight if spec.v_norm else None,
        ),
        *(rows.positions, rows.slots, layout.rows, projected.stride(0)),
        spec.k_norm.eps if spec.k_norm else 0.0,
        *(heads, layer.stored_heads, dim, spec.angles.shape[2], padded(dim), each),
        maxnreg=128,  # Left to itself, ptxas spills to stay within 48.
    )
    return queries
