"""Log-probabilities, for the few rows that need them."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from paceline_workers.models.target import TargetModel
from paceline_workers.requests import Logprobs

_ROWS_AT_ONCE = 64


class Question(NamedTuple):
    row: int
    token: int
    top: int


def measure(model: TargetModel, residual: Tensor, questions: Sequence[Question]) -> list[Logprobs]:
    """Runs the head again, so that choosing tokens need keep no logits."""
    answers = []
    for first in range(0, len(questions), _ROWS_AT_ONCE):
        piece = questions[first : first + _ROWS_AT_ONCE]
        rows, tokens, tops = torch.tensor(piece, device=residual.device).T
        scores = model.logits(residual[rows]).float().log_softmax(-1)
        chosen = scores.gather(1, tokens[:, None])[:, 0]
        values, ids = scores.topk(min(int(tops.max()), scores.shape[1]))
        for question, own, best, its_ids in zip(
            piece, chosen.tolist(), values.tolist(), ids.tolist(), strict=True
        ):
            answers.append(Logprobs(own, list(zip(its_ids, best, strict=True))[: question.top]))
    return answers
