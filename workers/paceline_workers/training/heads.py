"""The heads in trainable form. Each takes the hidden rows and the true token before each draft."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from paceline_workers.checkpoints.drafters import heads


def matrix(inputs: int, outputs: int, gain: float = 1.0) -> nn.Linear:
    linear = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(linear.weight, std=gain * inputs**-0.5)
    return linear


class Vocabulary(NamedTuple):
    """What a head borrows, frozen."""

    embedding: Tensor
    head: Tensor
    """The target's output rows for the draft vocabulary."""
    columns: Tensor
    """Each target token's column in the draft vocabulary, or one past the last."""


class HeadOutput(NamedTuple):
    """All but the confidence are [blocks, rows, draft vocabulary]."""

    logits: Tensor
    confidence: Tensor | None = None
    base_logits: Tensor | None = None
    """Given if the backbone should first learn to draft without the head."""


class NoHead(nn.Module):
    def forward(self, hidden: Tensor, previous: Tensor, words: Vocabulary) -> HeadOutput:
        return HeadOutput(hidden @ words.head.T)

    def matrices(self) -> list[nn.Module]:
        """The hidden-to-hidden parts, which suit Muon."""
        return []

    def export(self, words: Vocabulary) -> dict[str, Tensor]:
        return {}


class MarkovHead(NoHead):
    """Each table is a map of the target's own embeddings plus a part of the token's own.

    Rare tokens so get sensible rows from little data. `export` folds the two parts together.
    """

    def __init__(self, described: heads.Markov, width: int, drafted: int) -> None:
        super().__init__()
        rank = described.markov_rank
        self.into, self.out_of = matrix(width, rank), matrix(rank, width, gain=0.01)
        self.own_in = nn.Parameter(torch.zeros(drafted + 1, rank))
        self.own_out = nn.Parameter(torch.zeros(drafted, rank))
        self.confidence = nn.Linear(width + rank, 1)

    def forward(self, hidden: Tensor, previous: Tensor, words: Vocabulary) -> HeadOutput:
        message = self._rows(previous, words)
        logits = (hidden + self.out_of(message)) @ words.head.T + message @ self.own_out.T
        seen = torch.cat([hidden, message], dim=-1).detach()
        return HeadOutput(logits, self.confidence(seen).squeeze(-1))

    def matrices(self) -> list[nn.Module]:
        return [self.into, self.out_of]

    def export(self, words: Vocabulary) -> dict[str, Tensor]:
        every_token = torch.arange(len(words.embedding), device=words.embedding.device)
        return {
            heads.MARKOV_IN: self._rows(every_token, words),
            heads.MARKOV_OUT: words.head @ self.out_of.weight + self.own_out,
            **dict(self.confidence.named_parameters(prefix=heads.CONFIDENCE)),
        }

    def _rows(self, tokens: Tensor, words: Vocabulary) -> Tensor:
        embedded = functional.rms_norm(words.embedding[tokens], words.embedding.shape[1:])
        return self.own_in[words.columns[tokens]].add(self.into(embedded))


class DominoHead(NoHead):
    """Its output table is built as the Markov head's is. The GRU reads embeddings of unit size."""

    def __init__(self, described: heads.Domino, words: Vocabulary) -> None:
        super().__init__()
        (drafted, width), inner = words.head.shape, described.emb_dim
        self._scale = float(words.embedding.square().mean().rsqrt())
        self.gru = nn.GRU(width, described.gru_hidden_dim, bias=False, batch_first=True)
        self.mix = matrix(width + described.gru_hidden_dim, inner)
        self.out_of = matrix(inner, width, gain=0.01)
        self.own_out = nn.Parameter(torch.zeros(drafted, inner))

    def forward(self, hidden: Tensor, previous: Tensor, words: Vocabulary) -> HeadOutput:
        states, _ = self.gru(words.embedding[previous] * self._scale)
        inner = functional.silu(self.mix(torch.cat([hidden, states], dim=-1)))
        base = hidden @ words.head.T
        return HeadOutput(base + inner @ self._table(words).T, base_logits=base)

    def matrices(self) -> list[nn.Module]:
        return [self.gru, self.mix, self.out_of]

    def export(self, words: Vocabulary) -> dict[str, Tensor]:
        fed, carried = self.gru.parameters()
        return {
            "domino.input.weight": fed * self._scale,
            "domino.recurrent.weight": carried,
            "domino.hidden.weight": self.mix.weight,
            "domino.output.weight": self._table(words),
        }

    def _table(self, words: Vocabulary) -> Tensor:
        return words.head @ self.out_of.weight + self.own_out


def trainable_head(described: heads.Head | None, words: Vocabulary) -> NoHead:
    if isinstance(described, heads.Markov):
        return MarkovHead(described, words.head.shape[1], len(words.head))
    return DominoHead(described, words) if isinstance(described, heads.Domino) else NoHead()
