"""Llama and Qwen3."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.target import EMBEDDING, TargetCheckpoint
from paceline_workers.models.layers import Builder, DecoderLayer, Embedding


class TargetModel:
    """Tap `t` is the residual stream entering layer `t`; the last leaves the stack."""

    def __init__(
        self,
        checkpoint: TargetCheckpoint,
        backend: Backend,
        positions: int,
        pages: int,
        taps: Sequence[int] = (),
    ) -> None:
        config, weights = checkpoint.config, checkpoint.weights
        build = Builder(backend, weights, config.stack, positions, pages)
        self.config, self.backend, self.taps = config, backend, taps
        self.positions, self.pages, self.cache = positions, pages, build.cache
        self._embed = Embedding(backend, weights[EMBEDDING])
        self._layers = [
            DecoderLayer(build, "model.", index) for index in range(config.stack.num_hidden_layers)
        ]
        self._head = backend.linear(weights[config.head], build.norm("model.norm"))

    def forward(self, tokens: Sequence[int], layout: Layout) -> tuple[Tensor, Tensor]:
        """The final residual [rows, hidden], and the features [rows, taps * hidden]."""
        residual = self._embed(tokens)
        tapped = {len(self._layers): residual}
        for index, layer in enumerate(self._layers):
            if index in self.taps:
                tapped[index] = residual.clone()
            layer(residual, layout)
        return residual, torch.cat([residual[:, :0], *(tapped[tap] for tap in self.taps)], dim=1)

    def logits(self, residual: Tensor) -> Tensor:
        return self._head(residual)
