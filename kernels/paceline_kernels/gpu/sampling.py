"""From logits to tokens: each row's rule, Gumbel noise, and the best score. Nothing is sorted."""

import torch
import triton.language as tl
from torch import Tensor

from paceline_kernels.gpu.launch import cdiv, kernel, padded
from paceline_kernels.rules import RECORD_WORDS

_TOKENS = 4096
_RECORD = tl.constexpr(RECORD_WORDS)
# The words of a record in rules.py, after the two of its key.
_TEMPERATURE, _TOP_K, _TOP_P, _MIN_P, _REPETITION = map(tl.constexpr, range(2, 7))
_FREQUENCY, _PRESENCE, _ROOT, _ENTRIES, _ENTRY_COUNT, _MASK = map(tl.constexpr, range(7, 13))


@kernel
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@kernel
def _scramble(x: tl.tensor) -> tl.tensor:
    x = (x ^ x >> 16) * 0x21F0AAAD
    x = (x ^ x >> 15) * 0x735A2D97
    return x ^ x >> 15


@kernel
def _with_noise(score: tl.tensor, token: tl.tensor, noise: tl.tensor) -> tl.tensor:
    """That of noise.py. `noise` points to a key and a temperature."""
    temperature = _real(noise + _TEMPERATURE)
    if temperature > 0:
        bits = _scramble((token ^ tl.load(noise)).to(tl.uint32, bitcast=True))
        bits = _scramble(bits ^ tl.load(noise + 1).to(tl.uint32, bitcast=True))
        uniform = ((bits >> 9).to(tl.float32) + 0.5) / 8388608.0
        score -= temperature * tl.log(-tl.log(uniform))
    return score


@kernel
def noise_kernel(
    logits: tl.tensor,
    noise: tl.tensor,
    ids: tl.tensor,
    scores: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    score = tl.load(logits + row * count + column, mask=column < count).to(tl.float32)
    token = column if ids is None else tl.load(ids + column, mask=column < count)
    score = _with_noise(score, token, noise + row * 3)
    tl.store(scores + row * count + column, score, mask=column < count)


def add_noise(logits: Tensor, noise: Tensor, ids: Tensor | None) -> Tensor:
    (rows, count), scores = logits.shape, logits.new_empty(logits.shape, dtype=torch.float32)
    block = min(padded(count), _TOKENS)
    noise_kernel[rows, cdiv(count, block)](logits, noise, ids, scores, count, block)
    return scores


@kernel
def _penalises(record: tl.tensor) -> tl.tensor:
    additive = (_real(record + _FREQUENCY) != 0) | (_real(record + _PRESENCE) != 0)
    return additive | (_real(record + _REPETITION) != 1)


@kernel
def _cuts(record: tl.tensor) -> tl.tensor:
    ranked = (tl.load(record + _TOP_K) > 0) | (_real(record + _TOP_P) < 1)
    return (_real(record + _TEMPERATURE) > 0) & (ranked | (_real(record + _MIN_P) > 0))


@kernel
def _has_rules(record: tl.tensor) -> tl.tensor:
    listed = (tl.load(record + _ENTRY_COUNT) | tl.load(record + _MASK)) != 0
    return listed | _penalises(record) | _cuts(record)


@kernel
def _masked(
    value: tl.tensor, token: tl.tensor, live: tl.tensor, rules: tl.tensor, at: int
) -> tl.tensor:
    if at != 0:
        bits = tl.load(rules + at + (token >> 5), mask=live, other=0)
        value = tl.where(bits >> (token & 31) & 1 != 0, value, float("-inf"))
    return value


@kernel
def _penalised(
    value: tl.tensor,
    token: tl.tensor,
    times: tl.tensor,
    prompted: tl.tensor,
    record: tl.tensor,
    row: int,
    tokens: tl.tensor,
    parents: tl.tensor,
) -> tl.tensor:
    root = tl.load(record + _ROOT)
    while row > root:
        times += (token == tl.load(tokens + row)).to(tl.int32)
        row = root + tl.load(parents + row)
    repetition = tl.where((times | prompted) != 0, _real(record + _REPETITION), 1.0)
    cost = times * _real(record + _FREQUENCY) + tl.minimum(times, 1) * _real(record + _PRESENCE)
    return tl.where(value > 0, value / repetition, value * repetition) - cost


@kernel
def adjust_kernel(
    logits: tl.tensor,
    adjusted: tl.tensor,
    rules: tl.tensor,
    scored: tl.tensor,
    tokens: tl.tensor,
    parents: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    """Copies a row that has rules to float32. Tokens on its path, then its entries, overwrite."""
    row, lane = tl.load(scored + tl.program_id(0)), tl.arange(0, BLOCK)
    record, offset = rules + row * _RECORD, tl.program_id(0).to(tl.int64) * count
    if not _has_rules(record):
        return
    logits, adjusted, mask = logits + offset, adjusted + offset, tl.load(record + _MASK)
    for first in range(0, count, BLOCK):
        token = first + lane
        value = tl.load(logits + token, mask=token < count).to(tl.float32)
        tl.store(adjusted + token, _masked(value, token, token < count, rules, mask), token < count)
    tl.debug_barrier()
    root = tl.load(record + _ROOT)
    if _penalises(record) & (row > root):
        # Every token of the tree up to this row. Those that are not on its path count 0 times.
        for first in range(root + 1, row + 1, BLOCK):
            live = first + lane <= row
            token = tl.load(tokens + first + lane, mask=live, other=0)
            value, never = tl.load(logits + token).to(tl.float32), tl.zeros_like(token)
            value = _penalised(value, token, never, never, record, row, tokens, parents)
            tl.store(adjusted + token, _masked(value, token, live, rules, mask), live)
    tl.debug_barrier()
    entries, total = rules + tl.load(record + _ENTRIES), tl.load(record + _ENTRY_COUNT)
    for first in range(0, total, BLOCK):
        entry, live = entries + 4 * (first + lane), first + lane < total
        token, bias = tl.load(entry, live, 0), tl.load(entry + 1, live, 0)
        value = tl.load(logits + token).to(tl.float32) + bias.to(tl.float32, bitcast=True)
        times, prompted = tl.load(entry + 2, live, 0), tl.load(entry + 3, live, 0)
        value = _penalised(value, token, times, prompted, record, row, tokens, parents)
        tl.store(adjusted + token, _masked(value, token, live, rules, mask), live)


@kernel
def _weigh(
    values: tl.tensor, count: int, pivot: float, peak: float, scale: float, BLOCK: tl.constexpr
) -> tuple[float, float, float]:
    """The weight of the values from `pivot` up, the least of them, and the greatest of the rest.

    A value weighs exp((value - peak) * scale), so with a scale of 0 this counts them.
    """
    weight = tl.zeros([BLOCK], tl.float32)
    above, below = weight + float("inf"), weight - float("inf")
    for first in range(0, count, BLOCK):
        at = first + tl.arange(0, BLOCK)
        value = tl.load(values + at, mask=at < count, other=float("-inf"))
        weight += tl.where(value >= pivot, tl.exp(tl.maximum(value - peak, -3e38) * scale), 0.0)
        above = tl.minimum(above, tl.where(value >= pivot, value, float("inf")))
        below = tl.maximum(below, tl.where(value < pivot, value, float("-inf")))
    return tl.sum(weight), tl.min(above), tl.max(below)


@kernel
def _bisect(
    values: tl.tensor, count: int, goal: float, peak: float, scale: float, BLOCK: tl.constexpr
) -> tl.tensor:
    """The greatest value from which upwards the weight reaches `goal`, or minus infinity."""
    low, high = tl.full([], float("-inf"), tl.float32), peak
    while low < high:
        pivot = tl.maximum(low * 0.5 + high * 0.5, -3e38)
        pivot = tl.where((low < pivot) & (pivot < high), pivot, high)
        weight, above, below = _weigh(values, count, pivot, peak, scale, BLOCK)
        low, high = tl.where(weight >= goal, above, low), tl.where(weight >= goal, high, below)
    return low


@kernel
def floor_kernel(
    adjusted: tl.tensor,
    shortlists: tl.tensor,
    floors: tl.tensor,
    rules: tl.tensor,
    scored: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    """The lowest logit that min-p, top-k and top-p let through.

    Two passes over the vocabulary leave a shortlist, and a bisection of that finds the cut.
    """
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    record, floor = rules + tl.load(scored + index) * _RECORD, tl.full([], -3e38, tl.float32)
    if _cuts(record):
        values, shortlist = adjusted + index * count, shortlists + index * count
        temperature = tl.maximum(_real(record + _TEMPERATURE), 1e-30)
        top_k, top_p = tl.load(record + _TOP_K).to(tl.float32), _real(record + _TOP_P)
        tops = tl.full([BLOCK], float("-inf"), tl.float32)
        for first in range(0, count, BLOCK):
            value = tl.load(values + first + lane, mask=first + lane < count, other=float("-inf"))
            tops = tl.maximum(tops, value)
        peak, scale, min_p = tl.max(tops), 1 / temperature, _real(record + _MIN_P)
        if min_p > 0:
            floor = peak + temperature * tl.log(min_p)
        if top_k > 0:  # The k-th of the lanes' best is at most the k-th of all.
            tl.store(shortlist + lane, tops, mask=lane < count)
            tl.debug_barrier()
            bound = _bisect(shortlist, tl.minimum(count, BLOCK), top_k, peak, 0.0, BLOCK)
            tl.debug_barrier()
        else:  # All that lie below this hold less than 1 - top_p together.
            bound = peak + temperature * tl.log(tl.maximum(1 - top_p, 1e-30) / count)
        bound, listed, weights = tl.maximum(bound, floor), 0, tl.zeros([BLOCK], tl.float32)
        for first in range(0, count, BLOCK):
            value = tl.load(values + first + lane, mask=first + lane < count, other=float("-inf"))
            weights += tl.where(value >= floor, tl.exp((value - peak) * scale), 0.0)
            kept = (value >= bound).to(tl.int32)
            tl.store(shortlist + listed + tl.cumsum(kept, 0) - 1, value, mask=kept != 0)
            listed += tl.sum(kept)
        tl.debug_barrier()
        total = tl.sum(weights)
        if top_k > 0:
            floor = tl.maximum(floor, _bisect(shortlist, listed, top_k, peak, 0.0, BLOCK))
            total, _, _ = _weigh(shortlist, listed, floor, peak, scale, BLOCK)
        if top_p < 1:
            floor = tl.maximum(floor, _bisect(shortlist, listed, top_p * total, peak, scale, BLOCK))
    tl.store(floors + index, floor)


@kernel
def choose_kernel(
    logits: tl.tensor,
    adjusted: tl.tensor,
    floors: tl.tensor,
    rules: tl.tensor,
    scored: tl.tensor,
    scores: tl.tensor,
    winners: tl.tensor,
    count: int,
    BLOCK: tl.constexpr,
) -> None:
    """The best token in one block of a row."""
    index, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    record, token = rules + tl.load(scored + index) * _RECORD, first + tl.arange(0, BLOCK)
    at, live = index * count + token, token < count
    if _has_rules(record):
        score = tl.load(adjusted + at, mask=live, other=float("-inf"))
    else:
        score = tl.load(logits + at, mask=live, other=float("-inf")).to(tl.float32)
    score = tl.where(score < tl.load(floors + index), float("-inf"), score)
    score = _with_noise(score, token, record)
    block = index * tl.num_programs(1) + tl.program_id(1)
    tl.store(scores + block, tl.max(score, axis=0))
    tl.store(winners + block, tl.minimum(first + tl.argmax(score, axis=0), count - 1))


def floors(logits: Tensor, rules: Tensor, scored: Tensor) -> Tensor:
    (rows, count), block = logits.shape, min(padded(logits.shape[1]), _TOKENS)
    shortlists, lowest = torch.empty_like(logits), logits.new_empty(rows)
    floor_kernel[(rows,)](logits, shortlists, lowest, rules, scored, count, block, num_warps=16)
    return lowest


def choose(
    logits: Tensor, rules: Tensor, scored: Tensor, tokens: Tensor, parents: Tensor
) -> Tensor:
    (rows, count), block = logits.shape, min(padded(logits.shape[1]), _TOKENS)
    adjusted = torch.empty_like(logits, dtype=torch.float32)
    adjust_kernel[(rows,)](
        logits, adjusted, rules, scored, tokens, parents, count, block, num_warps=16
    )
    best = adjusted.new_empty(rows, cdiv(count, block))
    lowest, winners = floors(adjusted, rules, scored), torch.empty_like(best, dtype=torch.int32)
    choose_kernel[tuple(best.shape)](
        logits, adjusted, lowest, rules, scored, best, winners, count, block
    )
    return winners.gather(1, best.argmax(1, keepdim=True))[:, 0]
