"""Every target architecture, composed from what its description lists."""

from collections.abc import Sequence
from itertools import count

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.formats import format_of
from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend, Embedding, Linear
from paceline_workers.checkpoints import stack
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.models.builder import Builder
from paceline_workers.models.collective import Collective
from paceline_workers.models.layers import (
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
        state_slots: int = 1,
        group: Collective | None = None,
        token_ids: Tensor | None = None,
        rings: bool = True,
    ) -> None:
        """With a `group`, the checkpoint is this rank's shard.

        As a drafter it may have logits for `token_ids` alone, and pages in place of `rings`.
        """
        config = checkpoint.config
        self.config, self.backend, self.taps = config, backend, taps
        self.positions, self.pages, self.state_slots = positions, pages, state_slots
        self.memory = MemoryPlan(config.stack, positions if rings else 0)
        self._group, self._ring_pages = group, self.memory.ring_pages
        self.cache = self._new_cache(pages, sliding=False)
        self.rings = self._new_cache(state_slots * self._ring_pages, sliding=True)

        build = Builder(backend, checkpoint.weights, config.stack, positions)
        self.embed, self.head = _build_tables(build, config.head, token_ids)
        self._layers: list[tuple[Sublayer, Sublayer, bool]] = []
        paged, ringed = count(), count()
        for index, layer in enumerate(config.stack.layers):
            name, slides = f"layers.{index}", False
            norm = build.norm(f"{name}.input_layernorm")
            mixer: Sublayer
            if isinstance(layer.mixer, stack.DeltaNet):
                mixer = GatedDeltaNet(build, name, layer.mixer, norm, state_slots)
            elif slides := self.memory.slides(layer.mixer):
                mixer = SelfAttention(build, name, layer.mixer, norm, self.rings, next(ringed))
            else:
                mixer = SelfAttention(build, name, layer.mixer, norm, self.cache, next(paged))
            norm = build.norm(f"{name}.post_attention_layernorm")
            if isinstance(layer.mlp, stack.Experts):
                self._layers.append((mixer, MixtureOfExperts(build, name, layer.mlp, norm), slides))
            else:
                self._layers.append((mixer, Mlp(build, name, norm), slides))
        mixers = (mixer for mixer, _, _ in self._layers)
        self._recurrences = [each.recurrence for each in mixers if isinstance(each, GatedDeltaNet)]
        self._norm = build.norm("norm")
        self.parameters = build.parameters

    def forward(self, tokens: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The final residual [rows, hidden], and the features [rows, taps * hidden]."""
        ringed = layout.in_rings(self._ring_pages) if self._ring_pages else layout
        residual, tapped = self._look_up(tokens), {}
        for index, (mixer, mlp, slides) in enumerate(self._layers):
            if index in self.taps:
                tapped[index] = residual.clone()
            residual = self._add(
                mlp, self._add(mixer, residual, ringed if slides else layout), layout
            )
        tapped[len(self._layers)] = residual
        return residual, torch.cat([residual[:, :0], *(tapped[tap] for tap in self.taps)], dim=1)

    def logits(self, residual: Tensor) -> Tensor:
        logits = self.head(self.backend.rms_norm(residual, self._norm))
        return self._group.side_by_side(logits) if self._group else logits

    def keep(self, layout: Layout, leaves: Tensor) -> None:
        """After `forward`: make the path to each segment's leaf its next positions."""
        self.backend.compact(self.cache, layout, leaves)
        if self._ring_pages:
            self.backend.compact(self.rings, layout.in_rings(self._ring_pages), leaves)
        if self._recurrences:
            self._recurrences[0].commit_all(self._recurrences, layout, leaves)

    def copy_state_slot(self, source: int, destination: int) -> None:
        for recurrence in self._recurrences:
            for held in (recurrence.states, recurrence.tails):
                held[destination] = held[source]
        for side in (self.rings.keys, self.rings.values) if self._ring_pages else ():
            rings = side.unflatten(1, (-1, self._ring_pages))
            rings[:, destination] = rings[:, source]

    def _add(self, sublayer: Sublayer, residual: Tensor, layout: Layout) -> Tensor:
        if not self._group:
            return sublayer(residual, layout, residual)
        base = torch.zeros_like(residual) if self._group.rank else residual
        return self._group.sum(sublayer(residual, layout, base))

    def _look_up(self, tokens: Tensor) -> Tensor:
        if not self._group:
            return self.embed(tokens)
        each = self.config.vocab_size // self._group.size
        return self._group.sum(
            self.embed(tokens % each) * (tokens // each == self._group.rank)[:, None]
        )

    def _new_cache(self, pages: int, sliding: bool) -> KVCache:
        layers = self.memory.layers(sliding)
        heads = (layers[0].num_key_value_heads, layers[0].head_dim) if layers else (0, 0)
        return self.backend.cache(len(layers), pages, *heads)


def _build_tables(build: Builder, head: str, ids: Tensor | None) -> tuple[Embedding, Linear]:
    """The head has no norm, so that a drafter can use it too."""
    backend, table = build.backend, build.read(stack.EMBEDDING)
    if ids is not None:
        return backend.embedding(table), backend.linear([build.read(head)[ids.long()]])
    if head == stack.EMBEDDING and backend.ties(format_of(table), table.shape[1]):
        return backend.tied(table)
    return backend.embedding(table), build.linear([head.removesuffix(".weight")])
