"""The DFlash backbone: one pass over a block of masked rows, attending to the target's features."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafter import DrafterCheckpoint
from paceline_workers.checkpoints.target import EMBEDDING, TargetCheckpoint
from paceline_workers.errors import PacelineError
from paceline_workers.models.dspark import DSparkHead
from paceline_workers.models.layers import Builder, DecoderLayer, Embedding


class DFlashModel:
    """Of the target it reads the embedding and the head, and only if it has none of its own."""

    def __init__(
        self,
        checkpoint: DrafterCheckpoint,
        target: TargetCheckpoint,
        backend: Backend,
        positions: int,
        pages: int,
    ) -> None:
        config, weights = checkpoint.config, checkpoint.weights
        self.config, self.backend, self.pages = config, backend, pages
        self.positions = min(positions + config.block_size, config.stack.max_position_embeddings)
        build = Builder(backend, weights, config.stack, self.positions, pages)

        self.token_ids: Tensor | None = None
        """With a reduced vocabulary, the target's id for each column of the logits."""
        if "d2t" in weights:
            self.token_ids = weights["d2t"].to(backend.device, torch.int32)
            if not 0 <= self.token_ids.min() <= self.token_ids.max() < target.config.vocab_size:
                raise PacelineError(f"{weights.source}: d2t names tokens that the target lacks")
        if "lm_head.weight" in weights:
            head = weights["lm_head.weight"]
        else:
            head = target.weights[target.config.head]
            head = head if self.token_ids is None else head[self.token_ids.cpu()]
        own = "embed_tokens.weight"
        self._embed = Embedding(
            backend, weights[own] if own in weights else target.weights[EMBEDDING]
        )

        self._fc = build.linear(["fc"])
        self._layers = [
            DecoderLayer(build, "", index, mask.causal, mask.window)
            for index, mask in enumerate(config.masks)
        ]
        context_norm = build.norm("hidden_norm")
        self._context_kv = [
            build.linear([f"layers.{index}.self_attn.{name}_proj" for name in "kv"], context_norm)
            for index in range(len(self._layers))
        ]
        self._norm = build.norm("norm")
        self._head = backend.linear(head)
        self.dspark = DSparkHead(build, config) if config.markov_rank else None

    def extend_context(self, features: Tensor, layout: Layout) -> None:
        """Cache the keys and values of context rows, which depend on their own features alone."""
        context = self._fc(self.backend.activations(features))
        for layer, project in zip(self._layers, self._context_kv, strict=True):
            layer.attention.store(project(context), layout)

    def forward(self, anchors: Sequence[int], layout: Layout) -> Tensor:
        """The hidden rows [requests, block_size, hidden] of one block for each anchor."""
        masks = [self.config.mask_token_id] * (self.config.block_size - 1)
        residual = self._embed([token for anchor in anchors for token in (anchor, *masks)])
        if self.config.input_embedding_scale != 1:
            residual *= self.config.input_embedding_scale
        for layer in self._layers:
            layer(residual, layout)
        return self.backend.rms_norm(residual, self._norm).view(len(anchors), len(masks) + 1, -1)

    def base_logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, draft vocabulary], before any head's correction."""
        logits = self._head(hidden)
        if self.config.output_multiplier != 1:
            logits *= self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        return cap * torch.tanh(logits / cap) if cap else logits
