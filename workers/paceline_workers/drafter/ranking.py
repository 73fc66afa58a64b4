"""From a draft model's logits to the target's tokens, wherever the search for a tree runs."""

import math

from torch import Tensor

from paceline_kernels.reference import Backend
from paceline_workers.drafter.guesses import Guesses


class Ranking:
    def __init__(self, backend: Backend, token_ids: Tensor | None) -> None:
        """With a reduced vocabulary, `token_ids` has the target's id for each column."""
        self._backend, self._ids = backend, token_ids
        self._listed_ids: list[int] = []

    def top(self, logits: Tensor, noise: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """For each row, the `width` likeliest tokens after noise, and their chances."""
        scores = self._backend.add_noise_to_rows(logits, noise, self._ids).log_softmax(1)
        log_chances, columns = scores.topk(min(width, scores.shape[1]))
        return self._tokens(columns), log_chances.double().exp()

    def top_of_row(self, logits: Tensor, key: int, temperature: float, width: int) -> Guesses:
        """The same for one row, on the host. On a CPU, small tensors would cost a node 80 µs."""
        if temperature:
            logits = self._backend.add_noise(logits, key, temperature, self._ids)
        columns, log_chances = self._backend.top_log_probs(logits, width)
        if self._ids is not None:
            self._listed_ids = self._listed_ids or self._ids.tolist()
            columns = [self._listed_ids[column] for column in columns]
        return Guesses(columns, list(map(math.exp, log_chances)))

    def best(self, logits: Tensor, noise: Tensor) -> Tensor:
        return self._tokens(self._backend.add_noise_to_rows(logits, noise, self._ids).argmax(1))

    def _tokens(self, columns: Tensor) -> Tensor:
        return columns.int() if self._ids is None else self._ids[columns]
