"""A mixture of experts, with the rows grouped on the device so that no size reaches the host."""

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.formats import Planes
from paceline_kernels.gpu.launch import cdiv, kernel, padded
from paceline_kernels.gpu.matmul import Groups, Matmul
from paceline_kernels.reference import Activation, ExpertBiases, Linear, Routing

_ROUTED_ROWS, _GROUPED_PAIRS, _COLUMNS = 4, 256, 512


@kernel
def route_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    expert_scales: tl.tensor,
    weights: tl.tensor,
    choices: tl.tensor,
    rows: int,
    stride: int,
    scale: float,
    SOFTCAP: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALIZE: tl.constexpr,
    EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_R: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None]
    expert = tl.arange(0, BLOCK_E)[None, :]
    exists = expert < EXPERTS
    scores = tl.load(logits + row * stride + expert, mask=(row < rows) & exists, other=0.0)
    if SOFTCAP > 0:
        scores = SOFTCAP * (2 / (1 + tl.exp(-2 * scores / SOFTCAP)) - 1)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-scores))
    else:
        scores = tl.where(exists, scores, float("-inf"))
        scores = tl.exp(scores - tl.max(scores, axis=1)[:, None])
        scores /= tl.sum(scores, axis=1)[:, None]
    ranking = scores
    if bias is not None:
        ranking += tl.load(bias + expert, mask=exists, other=0.0)
    # A row of NaN must still choose different experts that exist.
    ranking = tl.where(exists, tl.where(ranking == ranking, ranking, 0.0), float("-inf"))
    rank = tl.full([BLOCK_R, BLOCK_E], CHOSEN, tl.int32)
    for turn in range(CHOSEN):
        best = expert == tl.argmax(ranking, axis=1)[:, None]
        rank, ranking = tl.where(best, turn, rank), tl.where(best, float("-inf"), ranking)
    if NORMALIZE:
        scores /= tl.sum(tl.where(rank < CHOSEN, scores, 0.0), axis=1)[:, None]
    if expert_scales is not None:
        scores *= tl.load(expert_scales + expert, mask=exists, other=0.0)
    taken = (row < rows) & (rank < CHOSEN)
    tl.store(weights + row * CHOSEN + rank, scores * scale, mask=taken)
    tl.store(choices + row * CHOSEN + rank, expert + 0 * row, mask=taken)


@kernel
def group_kernel(
    choices: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: int,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    expert, count = tl.program_id(0), 0
    for first in range(0, rows * CHOSEN, BLOCK):
        pair = first + tl.arange(0, BLOCK)
        mine = tl.load(choices + pair, mask=pair < rows * CHOSEN, other=-1) == expert
        tl.store(
            members + expert * rows + count + tl.cumsum(mine.to(tl.int32), 0) - 1, pair, mask=mine
        )
        count += tl.sum(mine.to(tl.int32), 0)
    tl.store(counts + expert, count)


@kernel
def combine_kernel(
    results: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    shared_logits: tl.tensor,
    out: tl.tensor,
    width: int,
    stride: int,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    real = column < width
    total = tl.full([BLOCK], 0, tl.float32)
    if shared is not None:
        total += tl.load(shared + row * width + column, mask=real, other=0.0).to(tl.float32)
    if shared_logits is not None:
        total /= 1 + tl.exp(-tl.load(shared_logits + row * stride))
    for rank in range(CHOSEN):
        pair = row * CHOSEN + rank
        total += tl.load(weights + pair) * tl.load(
            results + pair * width + column, mask=real, other=0.0
        )
    total += tl.load(out + row * width + column, mask=real, other=0.0).to(tl.float32)
    tl.store(out + row * width + column, total, mask=real)


class TritonExperts:
    def __init__(
        self,
        routing: Routing,
        stacked: list[Planes],
        shared: tuple[Linear, Linear] | None,
        deterministic: bool,
        activation: Activation,
        biases: ExpertBiases | None,
    ) -> None:
        self._routing, self._shared = routing, shared
        gate_up_bias, down_bias = biases or (None, None)
        self._gate_up = Matmul(stacked[:2], gate_up_bias, activation, deterministic)
        self._down = Matmul(stacked[2:], down_bias, None, deterministic)

    def __call__(self, x: Tensor, logits: Tensor, add_to: Tensor) -> Tensor:
        (rows, width), routing, stride = x.shape, self._routing, logits.stride(0)
        experts, chosen = routing.experts, routing.chosen
        weights = logits.new_empty(rows, chosen)
        choices, members, counts = (
            x.new_empty(shape, dtype=torch.int32)
            for shape in ((rows, chosen), (experts, rows), (experts,))
        )
        route_kernel[(cdiv(rows, _ROUTED_ROWS),)](
            *(logits, routing.bias, routing.expert_scales, weights, choices, rows, stride),
            *(routing.scale, routing.softcap),
            *(routing.sigmoid, routing.normalize, experts, chosen, padded(experts), _ROUTED_ROWS),
        )
        group_kernel[(experts,)](choices, members, counts, rows, chosen, _GROUPED_PAIRS)
        inner = self._gate_up.grouped(x, Groups(members, counts, chosen), x.dtype)
        results = self._down.grouped(inner, Groups(members, counts, 1), torch.float32)
        shared = self._shared[1](self._shared[0](x)) if self._shared else None
        shared_logits = logits[:, experts:] if logits.shape[1] > experts else None
        combine_kernel[rows, cdiv(width, _COLUMNS)](
            results, weights, shared, shared_logits, add_to, width, stride, chosen, _COLUMNS
        )
        return add_to
