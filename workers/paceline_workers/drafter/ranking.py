"""From a draft model's logits to the target's tokens, wherever the search for a tree runs."""

from typing import NamedTuple

from torch import Tensor

from paceline_kernels.reference import Backend


class Ranking(NamedTuple):
    backend: Backend
    token_ids: Tensor | None
    """With a reduced vocabulary, the target's id for each column of the logits."""

    def top(self, logits: Tensor, noise: Tensor, width: int) -> tuple[Tensor, Tensor]:
        """For each row, the `width` likeliest tokens and their chances."""
        columns, log_chances = self.backend.rank(logits, noise, width, self.token_ids)
        return self._tokens(columns), log_chances.double().exp()

    def best(self, logits: Tensor, noise: Tensor) -> Tensor:
        return self._tokens(self.backend.add_noise_to_rows(logits, noise, self.token_ids).argmax(1))

    def _tokens(self, columns: Tensor) -> Tensor:
        return columns.int() if self.token_ids is None else self.token_ids[columns]
