"""What is done to one row's logits before a token is chosen from them."""

import math
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from paceline_workers.requests import Sampling

_NONE = np.empty(0, np.int64)


class Adjustment(NamedTuple):
    """All that depends on the tokens before a position, as plain data."""

    allowed: bytearray | None = None
    """A byte for each token, zero for those that are ruled out."""
    seen: NDArray[np.int64] = _NONE
    """The tokens of the prompt and of the output."""
    generated: NDArray[np.int64] = _NONE
    """The output's, each once."""
    counts: NDArray[np.int64] = _NONE


def adjust(logits: Tensor, sampling: Sampling, adjustment: Adjustment | None) -> Tensor:
    """In vLLM's order: mask, bias, penalties, min-p. It never waits for a GPU."""
    if adjustment is None and not sampling.adjusts:
        return logits

    def send(values: object, dtype: torch.dtype | None = None) -> Tensor:
        return torch.as_tensor(values, dtype=dtype).to(logits.device, non_blocking=True)

    logits = logits.to(torch.float32, copy=True)
    allowed, seen, generated, counts = adjustment or Adjustment()
    if allowed is not None:
        logits.masked_fill_(send(np.frombuffer(allowed, np.uint8) == 0), -math.inf)
    if bias := sampling.logit_bias:
        logits[send(list(bias))] += send(list(bias.values()), torch.float32)
    if len(seen):
        old, penalty = logits[ids := send(seen)], sampling.repetition_penalty
        logits[ids] = torch.where(old > 0, old / penalty, old * penalty)
    if len(generated):
        costs = sampling.frequency_penalty * counts + sampling.presence_penalty
        logits[send(generated)] -= send(costs, torch.float32)
    if sampling.min_p and sampling.temperature:
        floor = logits.max() + sampling.temperature * math.log(sampling.min_p)
        logits.masked_fill_(logits < floor, -math.inf)
    return logits
