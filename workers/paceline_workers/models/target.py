"""Every target architecture, composed from what its description lists."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.layout import Layout, Segment, chain, slots_of
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints import stack
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.models.builder import Builder
from paceline_workers.models.layers import (
    Embedding,
    GatedDeltaNet,
    MixtureOfExperts,
    Mlp,
    SelfAttention,
    Sublayer,
)
from paceline_workers.models.memory import MemoryPlan


class TargetModel:
    """Tap `t` is the residual stream entering layer `t`; the last leaves the stack."""

    def __init__(
        self,
        checkpoint: TargetCheckpoint,
        backend: Backend,
        positions: int,
        pages: int,
        taps: Sequence[int] = (),
        seats: int = 1,
    ) -> None:
        config = checkpoint.config
        self.config, self.backend, self.taps = config, backend, taps
        self.positions, self.pages, self.seats = positions, pages, seats
        self.memory = MemoryPlan(config.stack, positions)
        self.cache = self._new_cache(pages, sliding=False)
        self.rings = self._new_cache(seats * self.memory.ring_pages, sliding=True)

        build = Builder(backend, checkpoint.weights, config.stack, positions)
        self._embed = Embedding(backend, build.read(stack.EMBEDDING))
        self._layers: list[tuple[Sublayer, Sublayer, bool]] = []
        paged, ringed = count(), count()
        for index, layer in enumerate(config.stack.layers):
            name, slides = f"layers.{index}", False
            norm = build.norm(f"{name}.input_layernorm")
            mixer: Sublayer
            if isinstance(layer.mixer, stack.DeltaNet):
                mixer = GatedDeltaNet(build, name, layer.mixer, norm, seats)
            elif slides := self.memory.slides(layer.mixer):
                mixer = SelfAttention(build, name, layer.mixer, norm, self.rings, next(ringed))
            else:
                mixer = SelfAttention(build, name, layer.mixer, norm, self.cache, next(paged))
            norm = build.norm(f"{name}.post_attention_layernorm")
            if isinstance(layer.mlp, stack.Experts):
                self._layers.append((mixer, MixtureOfExperts(build, name, layer.mlp, norm), slides))
            else:
                self._layers.append((mixer, Mlp(build, name, norm), slides))
        self._recurrent = [
            mixer for mixer, _, _ in self._layers if isinstance(mixer, GatedDeltaNet)
        ]
        self._head = build.linear([config.head.removesuffix(".weight")], build.norm("norm"))
        self.parameters = build.parameters

    def forward(self, tokens: Sequence[int], layout: Layout) -> tuple[Tensor, Tensor]:
        """The final residual [rows, hidden], and the features [rows, taps * hidden]."""
        ringed = Layout(self._in_rings(layout), self.backend.device) if self._slides else layout
        residual = self._embed(tokens)
        tapped = {len(self._layers): residual}
        for index, (mixer, mlp, slides) in enumerate(self._layers):
            if index in self.taps:
                tapped[index] = residual.clone()
            mixer(residual, ringed if slides else layout, residual)
            mlp(residual, layout, residual)
        return residual, torch.cat([residual[:, :0], *(tapped[tap] for tap in self.taps)], dim=1)

    def logits(self, residual: Tensor) -> Tensor:
        return self._head(residual)

    def keep(self, layout: Layout, paths: Sequence[Sequence[int]]) -> None:
        """After `forward`: make one path of each segment its next positions, and drop the rest."""
        _compact(self.cache, layout.segments, paths)
        if self._slides:
            _compact(self.rings, self._in_rings(layout), paths)
        if self._recurrent and layout.unsettled_rows:
            rows, chains = [], []
            for segment, path, first in zip(
                layout.segments, paths, layout.row_starts, strict=False
            ):
                if not segment.settled:
                    rows += [first + node for node in path]
                    chains.append(replace(segment, parents=chain(len(path)), settled=True))
            device = self.backend.device
            picked, settled = torch.tensor(rows, device=device), Layout(chains, device)
            for layer in self._recurrent:
                layer.keep(picked, settled)

    @property
    def _slides(self) -> bool:
        return len(self.rings.keys) > 0

    def _in_rings(self, layout: Layout) -> list[Segment]:
        return [self.memory.in_ring(segment) for segment in layout.segments]

    def _new_cache(self, pages: int, sliding: bool) -> KVCache:
        layers = self.memory.layers(sliding)
        heads = (layers[0].num_key_value_heads, layers[0].head_dim) if layers else (0, 0)
        return self.backend.cache(len(layers), pages, *heads)


def _compact(cache: KVCache, segments: Sequence[Segment], paths: Sequence[Sequence[int]]) -> None:
    sources: list[int] = []
    slots: list[int] = []
    for segment, path in zip(segments, paths, strict=True):
        if path[-1] != len(path) - 1:
            sources += slots_of(segment.pages, [segment.cached + node for node in path])
            slots += slots_of(segment.pages, range(segment.cached, segment.cached + len(path)))
    if sources:
        cache.move(sources, slots)
