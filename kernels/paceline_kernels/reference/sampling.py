"""What is done to one row's logits before a token is chosen, in vLLM's order."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from paceline_kernels.rules import Entries, Mask, Rule


def adjust(
    logits: Tensor, rule: Rule, entries: Entries, path: Sequence[int], mask: Mask | None
) -> Tensor:
    """Bias, penalties, mask and min-p. `path` was generated after the entries were counted."""
    path, min_p = path if rule.penalises else (), rule.min_p if rule.temperature else 0
    if not (len(entries) or path or mask or min_p):
        return logits
    values = logits.to("cpu", torch.float32, copy=True).numpy()
    values[entries["token"]] += entries["bias"]
    if rule.penalises:
        counts = np.zeros_like(values)
        counts[entries["token"]] = entries["count"]
        np.add.at(counts, list(path), 1)
        seen = counts > 0
        seen[entries["token"]] |= entries["prompted"] != 0
        (ids,), repetition = seen.nonzero(), np.float32(rule.repetition_penalty)
        old, times = values[ids], counts[ids]
        costs = times * rule.frequency_penalty + times.clip(max=1) * rule.presence_penalty
        values[ids] = np.where(old > 0, old / repetition, old * repetition) - costs
    if mask:
        bits = np.unpackbits(np.frombuffer(mask, np.uint8), count=len(values), bitorder="little")
        values = np.where(bits, values, -np.inf)
    if min_p:
        values[values < values.max() + rule.temperature * math.log(min_p)] = -np.inf
    return torch.from_numpy(values).to(logits.device)


def lowest_kept(logits: Tensor, rule: Rule) -> Tensor:
    """The lowest logit that top-k and then top-p let through. Ties stay together."""
    ranked = logits.double().sort(descending=True).values
    if 0 < rule.top_k < len(ranked):
        ranked = ranked[ranked >= ranked[rule.top_k - 1]]
    if rule.top_p < 1 and rule.temperature:
        chances = ((ranked - ranked[0]) / rule.temperature).softmax(0)
        ranked = ranked[: 1 + int((chances.cumsum(0) < rule.top_p).sum())]
    return ranked[-1]
