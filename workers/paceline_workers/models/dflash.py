"""The DFlash backbone: one pass over a block of masked rows, attending to the target's features."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend, Embedding, Linear
from paceline_workers.checkpoints.drafters import BlockCheckpoint
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.models.borrowing import drafter_tables
from paceline_workers.models.builder import Builder
from paceline_workers.models.convolution import Convolved
from paceline_workers.models.decoder import DecoderLayer
from paceline_workers.models.heads import build_head
from paceline_workers.models.layers import Mlp, SelfAttention
from paceline_workers.models.projection import Projection


class DFlashModel:
    """Of the target it reads the embedding and the head, and only if it has none of its own."""

    def __init__(
        self,
        checkpoint: BlockCheckpoint,
        target: TargetCheckpoint,
        backend: Backend,
        positions: int,
        pages: int,
        embed: Embedding | None = None,
        to_logits: Linear | None = None,
    ) -> None:
        """`embed` and `to_logits` are a colocated target's own, to use in place of copies."""
        config, weights = checkpoint.config, checkpoint.weights
        self.config, self.backend, self.pages = config, backend, pages
        self.positions = min(positions + config.block_size, config.stack.max_position_embeddings)
        build = Builder(backend, weights, config.stack, self.positions)

        self._embed, self._to_logits, self.token_ids = drafter_tables(
            build, checkpoint, target, embed, to_logits
        )
        self.head = build_head(build, config.head, self._embed, self.token_ids)

        self.project = Projection(build)
        self._context_norm, self._norm = build.norm("hidden_norm"), build.norm("norm")
        self._layers: list[Callable[[Tensor, Layout, Tensor], Tensor]] = []
        self._context: list[tuple[Linear, SelfAttention]] = []
        self._build_layers(build)

    def _build_layers(self, build: Builder) -> None:
        config, layers = self.config, self.config.stack.attentions
        heads = layers[0].num_key_value_heads, layers[0].head_dim
        cache = self.backend.cache(len(layers), self.pages, *heads)
        for index, described in enumerate(layers):
            name = f"layers.{index}"
            first = build.norm(f"{name}.input_layernorm")
            if config.convolution:
                attention = SelfAttention(build, name, described, None, cache, index)
                mlp, second = Mlp(build, name, None), build.norm(f"{name}.post_attention_layernorm")
                self._layers += [
                    Convolved(build, f"{name}.attention_conv", first, attention, config.block_size),
                    Convolved(build, f"{name}.mlp_conv", second, mlp, config.block_size),
                ]
            else:
                attention = SelfAttention(build, name, described, first, cache, index)
                self._layers.append(DecoderLayer(build, index, attention, None))
            modules = [f"{name}.self_attn.{side}_proj" for side in described.projections[1:3]]
            project = build.linear(modules, first if config.context_norm else None)
            self._context.append((project, attention))

    def extend_context(self, features: Tensor, layout: Layout) -> None:
        """Cache the keys and values of context rows, which depend on their own features alone."""
        context = self.backend.rms_norm(self.project(features), self._context_norm)
        for project, layer in self._context:
            layer.attention.store(project(context), layout)

    def forward(self, anchors: Tensor, layout: Layout) -> Tensor:
        """The hidden rows [requests, block_size, hidden] of one block for each anchor."""
        masks = (0, self.config.block_size - 1)
        tokens = functional.pad(anchors[:, None], masks, value=self.config.mask_token_id)
        residual = self._embed(tokens.flatten())
        if self.config.input_embedding_scale != 1:
            residual *= self.config.input_embedding_scale
        for layer in self._layers:
            layer(residual, layout, residual)
        return self.backend.rms_norm(residual, self._norm).view(*tokens.shape, -1)

    def base_logits(self, hidden: Tensor) -> Tensor:
        """[rows, hidden] to [rows, draft vocabulary], before any head's correction."""
        logits = self._to_logits(hidden)
        if self.config.output_multiplier != 1:
            logits *= self.config.output_multiplier
        cap = self.config.final_logit_softcapping
        return cap * torch.tanh(logits / cap) if cap else logits
