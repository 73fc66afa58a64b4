"""Choosing the token for one position from the target's own logits."""

from math import inf

from torch import Tensor

from paceline_kernels.noise import noise_key
from paceline_kernels.reference import Backend
from paceline_kernels.rules import Rule
from paceline_workers.requests import Sampling


def rule_of(sampling: Sampling) -> Rule:
    return Rule(
        *(sampling.temperature, sampling.top_k or 0, sampling.top_p, sampling.min_p),
        *(sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty),
    )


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
