"""One decoder layer: its sublayers, with the sums over ranks and the norms around them."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend, Norm
from paceline_workers.checkpoints import stack
from paceline_workers.models.builder import Builder
from paceline_workers.models.collective import Collective
from paceline_workers.models.layers import MixtureOfExperts, Mlp, Sublayer


@dataclass(frozen=True)
class _Summed:
    """One rank's share of a sublayer."""

    share: Sublayer
    group: Collective

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        base = torch.zeros_like(add_to) if self.group.rank else add_to
        return self.group.sum(self.share(x, layout, base))


@dataclass(frozen=True)
class _Normed:
    """Sublayers whose results are added up and normed, before they join the residual."""

    backend: Backend
    sublayers: Sequence[Sublayer]
    norm: Norm

    def __call__(self, x: Tensor, layout: Layout, add_to: Tensor) -> Tensor:
        total = torch.zeros_like(x)
        for sublayer in self.sublayers:
            total = sublayer(x, layout, total)
        return add_to.add_(self.backend.rms_norm(total, self.norm))


class DecoderLayer:
    def __init__(
        self, build: Builder, index: int, mixer: Sublayer, group: Collective | None
    ) -> None:
        name, layer = f"layers.{index}", build.stack.layers[index]

        def summed(share: Sublayer) -> Sublayer:
            return _Summed(share, group) if group else share

        def normed(norm: str, *sublayers: Sublayer) -> Sublayer:
            return _Normed(build.backend, sublayers, build.norm(f"{name}.{norm}"))

        def mlp(described: stack.Mlp | stack.Experts, norm: str) -> Sublayer:
            if isinstance(described, stack.Mlp):
                return summed(Mlp(build, name, build.norm(f"{name}.{norm}")))
            return summed(MixtureOfExperts(build, name, described, build.norm(f"{name}.{norm}")))

        if layer.sandwich:
            before, after = "pre_feedforward_layernorm", "post_feedforward_layernorm"
            mlps = [mlp(layer.dense or layer.mlp, before)]
            if layer.dense:
                experts = mlp(layer.mlp, f"{before}_2")
                mlps = [normed(f"{after}_1", *mlps), normed(f"{after}_2", experts)]
            self._sublayers = (
                normed("post_attention_layernorm", summed(mixer)),
                normed(after, *mlps),
            )
        else:
            self._sublayers = summed(mixer), mlp(layer.mlp, "post_attention_layernorm")
        self._input = _OwnInput(build, name) if build.stack.hidden_size_per_layer_input else None
        self._scalar = build.floats(f"{name}.layer_scalar") if layer.scaled else None

    def __call__(self, residual: Tensor, layout: Layout, own_input: Tensor) -> Tensor:
        """Overwrites the residual. `own_input` is read only with `PerLayerInputs`."""
        for sublayer in self._sublayers:
            residual = sublayer(residual, layout, residual)
        if self._input:
            residual += self._input(residual, own_input)
        return residual if self._scalar is None else residual.mul_(self._scalar)


class PerLayerInputs:
    """Gemma's small models give each layer a narrow embedding of its own."""

    def __init__(self, build: Builder) -> None:
        self._backend, self._width = build.backend, build.stack.hidden_size_per_layer_input
        self.embed = build.backend.embedding(build.read(stack.PER_LAYER_EMBEDDING))
        self._project = build.linear(["per_layer_model_projection"])
        self._norm = build.norm("per_layer_projection_norm")

    def __call__(self, looked_up: Tensor, residual: Tensor) -> Sequence[Tensor]:
        """From the tokens' rows of `embed`, and what enters the first layer."""
        projected = self._project(residual) * residual.shape[1] ** -0.5
        normed = self._backend.rms_norm(projected.view(-1, self._width), self._norm)
        mixed: Tensor = (normed.view_as(looked_up) + looked_up * self._width**0.5) * 0.5**0.5
        return mixed.tensor_split(mixed.shape[1] // self._width, dim=1)


class _OwnInput:
    """What a layer makes of its own input. Every rank computes all of it."""

    def __init__(self, build: Builder, layer: str) -> None:
        self._backend = build.backend
        self._gate = build.linear([f"{layer}.per_layer_input_gate"])
        self._out = build.linear([f"{layer}.per_layer_projection"])
        self._norm = build.norm(f"{layer}.post_per_layer_input_norm")

    def __call__(self, x: Tensor, own_input: Tensor) -> Tensor:
        gated = functional.gelu(self._gate(x), approximate="tanh") * own_input
        return self._backend.rms_norm(self._out(gated), self._norm)
