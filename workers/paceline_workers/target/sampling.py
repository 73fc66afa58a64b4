"""Choosing the token for one position from the target's own logits."""

from collections.abc import Sequence
from math import inf

import torch
from torch import Tensor

from paceline_kernels.noise import noise_key
from paceline_kernels.reference import Backend
from paceline_workers.requests import Sampling

SORTED_AT_ONCE = 64


def choose(backend: Backend, logits: Tensor, sampling: Sampling, position: int) -> int:
    """A function of its arguments alone, so drafts and batches cannot change what it returns."""
    if sampling.temperature == 0:
        return backend.argmax(logits)
    # Scaling the noise instead of dividing the logits cannot overflow at a tiny temperature.
    scores = backend.add_noise(logits, noise_key(sampling.seed, position), sampling.temperature)
    if sampling.top_k is None and sampling.top_p == 1:
        return backend.argmax(scores)

    logits = logits.float()
    if sampling.top_k is not None and sampling.top_k < len(logits):
        kept = logits >= logits.topk(sampling.top_k).values[-1]
        logits, scores = logits.where(kept, -inf), scores.where(kept, -inf)
    if sampling.top_p == 1:
        return backend.argmax(scores)
    return _best_in_nucleus(backend, logits, scores, sampling)


def _best_in_nucleus(backend: Backend, logits: Tensor, scores: Tensor, sampling: Sampling) -> int:
    """Top-p without a sort: a token is in the nucleus if likelier ones hold less than `top_p`.

    A winner that fails rules out everything less likely too, so a few tries are enough.
    """
    chances = ((logits - logits.max()) / sampling.temperature).softmax(-1)
    while True:
        token = backend.argmax(scores)
        likelier = logits > logits[token]
        if not likelier.any() or (chances * likelier).sum() < sampling.top_p:
            return token
        scores = scores.where(likelier, -inf)


def cut_offs(samplings: Sequence[Sampling]) -> Tensor:
    """Top-k and top-p as float32 [rows, 2], where no limit is infinity."""
    return torch.tensor(
        [
            (min(each.top_k or inf, 2**24), each.top_p if each.top_p < 1 else inf)
            for each in samplings
        ]
    )


def floors(logits: Tensor, temperatures: Tensor, cuts: Tensor) -> Tensor:
    """For each row, with no wait for a GPU: the lowest logit that top-k and top-p let through."""
    lowest = []
    pieces = (x.split(SORTED_AT_ONCE) for x in (logits, temperatures[:, None], cuts))
    for rows, temperature, cut in zip(*pieces, strict=True):
        ranked, (top_k, top_p) = rows.sort(descending=True).values.float(), cut.split(1, dim=1)
        kth = ranked.gather(1, top_k.clamp(max=ranked.shape[1]).long() - 1)
        scaled = (ranked - ranked[:, :1]) / temperature.clamp(min=1e-30)
        chances = scaled.where(ranked >= kth, -inf).softmax(1)
        last = (chances.cumsum(1) - chances < top_p).sum(1, keepdim=True).clamp(min=1) - 1
        lowest.append(ranked.gather(1, last).maximum(kth))
    return torch.cat(lowest)[:, 0]
