"""A mixture of experts: each row goes through a few of many gated MLPs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from paceline_kernels.formats import Matrix
from paceline_kernels.reference.linear import Linear


class MlpWeights(NamedTuple):
    gate: Matrix
    up: Matrix
    down: Matrix

    def unstack(self) -> list["MlpWeights"]:
        """From matrices with a leading dimension of experts, to one MLP for each."""
        return [MlpWeights(*(stack[index] for stack in self)) for index in range(len(self.gate))]


class ExpertBiases(NamedTuple):
    """Each is [experts, outputs] in float32."""

    gate_up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Routing:
    """How a row's router logits choose and weigh its experts."""

    experts: int
    chosen: int
    sigmoid: bool = False
    """Whether a score is the sigmoid of one logit, rather than the softmax of all."""
    normalize: bool = True
    scale: float = 1.0
    softcap: float = 0.0
    bias: Tensor | None = None
    """[experts] in float32. Added to the scores to choose, but not to weigh."""
    expert_scales: Tensor | None = None
    """[experts] in float32. Multiplies the weights, as `scale` does."""

    def __call__(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """Float32 logits [rows, experts] to weights and experts, each [rows, chosen]."""
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        scores = logits.sigmoid() if self.sigmoid else logits.softmax(-1)
        experts = (scores if self.bias is None else scores + self.bias).topk(self.chosen).indices
        weights = scores.gather(1, experts)
        if self.normalize:
            weights = weights / weights.sum(1, keepdim=True)
        if self.expert_scales is not None:
            weights = weights * self.expert_scales[experts]
        return weights * self.scale, experts


class Experts(Protocol):
    def __call__(self, x: Tensor, logits: Tensor, add_to: Tensor) -> Tensor:
        """Add the weighed outputs to `add_to`, and return it.

        Every row also takes the shared expert, if there is one. Its weight is 1, or the sigmoid of
        a further, last logit.
        """


@dataclass(frozen=True)
class TorchExperts:
    routing: Routing
    mlps: Sequence[tuple[Linear, Linear]]
    """Gate and up, then down. Any beyond the routed ones is shared."""

    def __call__(self, x: Tensor, logits: Tensor, add_to: Tensor) -> Tensor:
        routed, shared = logits.tensor_split([self.routing.experts], dim=1)
        weights, experts = self.routing(routed)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in experts.unique().tolist():
            rows, ranks = (experts == expert).nonzero(as_tuple=True)
            gate_up, down = self.mlps[expert]
            total[rows] += weights[rows, ranks, None] * down(gate_up(x[rows]))
        for gate_up, down in self.mlps[self.routing.experts :]:
            total += down(gate_up(x)) * (shared.sigmoid() if shared.numel() else 1)
        return add_to.add_(total)
