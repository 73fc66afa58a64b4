"""EAGLE-3 and MTP: stepwise drafters that pair each position's features with the next token."""

from typing import Generic

import torch
from torch import Tensor

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend, Embedding, Linear, Norm
from paceline_workers.checkpoints.drafters.config import Config, DrafterCheckpoint
from paceline_workers.checkpoints.drafters.eagle3 import Eagle3Config
from paceline_workers.checkpoints.drafters.mtp import MtpConfig
from paceline_workers.checkpoints.stack import Experts
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.models.borrowing import drafter_tables
from paceline_workers.models.builder import Builder
from paceline_workers.models.layers import MixtureOfExperts, Mlp, SelfAttention, Sublayer
from paceline_workers.models.projection import Projection


class _FeatureModel(Generic[Config]):
    """What the two have in common as a `StepwiseModel`."""

    def __init__(
        self,
        checkpoint: DrafterCheckpoint[Config],
        target: TargetCheckpoint,
        backend: Backend,
        positions: int,
        pages: int,
        embed: Embedding | None = None,
        head: Linear | None = None,
    ) -> None:
        """`embed` and `head` are a colocated target's own, to use in place of copies."""
        self.config, stack = checkpoint.config, checkpoint.config.stack
        self.backend, self.positions, self.pages = backend, positions, pages
        self.vocab_size, self.state_width = target.config.vocab_size, stack.hidden_size
        self.feature_width = len(self.config.taps) * target.config.stack.hidden_size
        heads = stack.attentions[0].num_key_value_heads, stack.attentions[0].head_dim
        self.cache = backend.cache(len(stack.layers), pages, *heads)
        build = Builder(backend, checkpoint.weights, stack, positions)
        self._embed, self._head, self.token_ids = drafter_tables(
            build, checkpoint, target, embed, head
        )
        self._norm = build.norm("norm")
        self._build(build)

    def _build(self, build: Builder) -> None:
        raise NotImplementedError

    def _layer(self, build: Builder, index: int, normed: bool = True) -> list[Sublayer]:
        """Unless `normed`, its attention takes rows as they are."""
        name, mlp = f"layers.{index}", build.stack.layers[index].mlp
        first = build.norm(f"{name}.input_layernorm") if normed else None
        second = build.norm(f"{name}.post_attention_layernorm")
        return [
            SelfAttention(build, name, build.stack.attentions[index], first, self.cache, index),
            MixtureOfExperts(build, name, mlp, second)
            if isinstance(mlp, Experts)
            else Mlp(build, name, second),
        ]

    def _embedded(self, tokens: Tensor, norm: Norm) -> Tensor:
        return self.backend.rms_norm(self._embed(tokens), norm)


class MtpModel(_FeatureModel[MtpConfig]):
    """A state is what the target's head would read: a residual after its final norm."""

    def _build(self, build: Builder) -> None:
        self._target_norm, self._embedding_norm, self._hidden_norm = (
            build.norm(f"{name}_norm") for name in ("target", "embedding", "hidden")
        )
        self._fc, self._sublayers = build.linear(["fc"]), self._layer(build, 0)

    def project(self, features: Tensor) -> Tensor:
        return self.backend.rms_norm(self.backend.activations(features), self._target_norm)

    def forward(self, tokens: Tensor, states: Tensor, layout: Layout) -> Tensor:
        embedded = self._embedded(tokens, self._embedding_norm)
        normed = self.backend.rms_norm(states, self._hidden_norm)
        residual = self._fc(torch.cat([embedded, normed], dim=1))
        for sublayer in self._sublayers:
            sublayer(residual, layout, residual)
        return self.backend.rms_norm(residual, self._norm)

    def logits(self, states: Tensor) -> Tensor:
        return self._head(states)


class Eagle3Model(_FeatureModel[Eagle3Config]):
    def _build(self, build: Builder) -> None:
        config = self.config
        self._projection = Projection(build)
        self.feature_width = self._projection.inputs
        self._embedding_norm = build.norm("layers.0.input_layernorm")
        self._hidden_norm = build.norm("layers.0.hidden_norm")
        self._attention, *self._sublayers = self._layer(build, 0, normed=False)
        for index in range(1, len(config.stack.layers)):
            self._sublayers += self._layer(build, index)

    def project(self, features: Tensor) -> Tensor:
        return self._projection(features)

    def forward(self, tokens: Tensor, states: Tensor, layout: Layout) -> Tensor:
        embedded = self._embedded(tokens, self._embedding_norm)
        normed = self.backend.rms_norm(states, self._hidden_norm)
        residual = normed if self.config.norm_before_residual else states
        self._attention(torch.cat([embedded, normed], dim=1), layout, residual)
        for sublayer in self._sublayers:
            sublayer(residual, layout, residual)
        return self.backend.rms_norm(residual, self._norm) if self.config.norm_output else residual

    def logits(self, states: Tensor) -> Tensor:
        normed = self.config.norm_output
        return self._head(states if normed else self.backend.rms_norm(states, self._norm))
