"""DSpark's heads: a Markov correction that knows the token before a draft, and a confidence."""

import math

import torch
from torch import Tensor

from paceline_workers.checkpoints.drafter import CONFIDENCE, MARKOV_IN, DrafterConfig
from paceline_workers.models.layers import Builder


class DSparkHead:
    """Works on one node at a time: `hidden` is its depth's row, and every tensor is [1, width]."""

    def __init__(self, build: Builder, config: DrafterConfig) -> None:
        self._kind = config.markov_head_type
        self._table = build.backend.activations(build.weights[MARKOV_IN])
        self._to_logits = build.linear(["markov_head.markov_w2"])
        if self._kind != "vanilla":
            mixer = "gate_proj" if self._kind == "gated" else "joint_proj"
            self._mix = build.linear([f"markov_head.{mixer}"])
        self._confidence = build.linear([CONFIDENCE]) if config.enable_confidence_head else None
        self._confidence_with_markov = config.confidence_head_with_markov
        self.start = torch.zeros_like(self._table[:1])
        """The state at the anchor. Only the recurrent kind reads or changes it."""

    def correct(
        self, base_logits: Tensor, hidden: Tensor, previous: int, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The logits for the token after `previous`, and the state that its children inherit."""
        message = self._table[previous : previous + 1]
        if self._kind == "gated":
            message = self._mix(torch.cat([hidden, message], dim=1)).sigmoid() * message
        elif self._kind == "rnn":
            keep, update, out = self._mix(torch.cat([state, message, hidden], dim=1)).chunk(
                3, dim=1
            )
            message, state = out.tanh(), torch.lerp(update.tanh(), state, keep.sigmoid())
        return self._to_logits(message, base_logits.clone()), state

    def confidence(self, hidden: Tensor, previous: int) -> float:
        """The chance that the best draft after `previous` is accepted; 1 without that head."""
        if self._confidence is None:
            return 1.0
        if self._confidence_with_markov:
            hidden = torch.cat([hidden, self._table[previous : previous + 1]], dim=1)
        return (1 + math.tanh(self._confidence(hidden).item() / 2)) / 2
