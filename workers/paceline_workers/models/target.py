"""Every target architecture, composed from what its description lists."""

from collections.abc import Sequence

import torch
from torch import Tensor

from paceline_kernels.cache import KVCache
from paceline_kernels.formats import format_of
from paceline_kernels.layout import Layout
from paceline_kernels.reference import Backend, Embedding, Linear
from paceline_workers.checkpoints import stack
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.checkpoints.targets.families import FAMILIES
from paceline_workers.errors import PacelineError
from paceline_workers.models.builder import Builder
from paceline_workers.models.collective import Collective
from paceline_workers.models.decoder import DecoderLayer, PerLayerInputs
from paceline_workers.models.layers import GatedDeltaNet, SelfAttention, Sublayer
from paceline_workers.models.memory import MemoryPlan

_SUPPRESSED = -1e4  # A logit that never wins, and whose log-probability is still a number.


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
        if (
            backend.activation_dtype == torch.float16
            and FAMILIES[config.architecture].overflows_float16
        ):
            raise PacelineError(
                f"{config.architecture} models overflow float16 on a GPU. Use dtype bfloat16"
            )
        self.config, self.backend, self.taps = config, backend, taps
        self.positions, self.pages, self.state_slots = positions, pages, state_slots
        self.memory = MemoryPlan(config.stack, positions if rings else 0)
        self._group, self._ring_pages = group, self.memory.ring_pages
        self.caches: list[KVCache] = []
        self.rings: list[KVCache] = []
        places = self._new_caches(self.caches, pages, sliding=False)
        places |= self._new_caches(self.rings, state_slots * self._ring_pages, sliding=True)

        build = Builder(backend, checkpoint.weights, config.stack, positions, checkpoint.adapters)
        self.adapters = build.adapters
        self.embed, self.head = _build_tables(build, config.head, token_ids)
        self._inputs = PerLayerInputs(build) if config.stack.hidden_size_per_layer_input else None
        self._layers: list[tuple[DecoderLayer, bool]] = []
        self._recurrences = []
        for index, layer in enumerate(config.stack.layers):
            name, described, slides = f"layers.{index}", layer.mixer, False
            norm = build.norm(f"{name}.input_layernorm")
            mixer: Sublayer
            if isinstance(described, stack.DeltaNet):
                mixer = GatedDeltaNet(build, name, described, norm, state_slots)
                self._recurrences.append(mixer.recurrence)
            else:
                owner = index if described.kv_from is None else described.kv_from
                mixer = SelfAttention(build, name, described, norm, *places[owner])
                slides = self.memory.slides(described)
            self._layers.append((DecoderLayer(build, index, mixer, group), slides))
        self._norm = build.norm("norm")
        self.parameters = build.parameters
        ids = [each for each in config.suppressed_token_ids if 0 <= each < config.vocab_size]
        suppresses = ids and token_ids is None
        self._suppressed = torch.tensor(ids, device=backend.device) if suppresses else None

    def forward(self, tokens: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """The final residual [rows, hidden], and the features [rows, taps * hidden]."""
        self.adapters.select(layout)
        ringed = layout.in_rings(self._ring_pages) if self._ring_pages else layout
        residual, tapped = self._look_up(self.embed, tokens), {}
        if (scale := self.config.stack.embedding_scale) != 1:
            residual *= scale
        nothing = residual[:, :0]
        inputs: Sequence[Tensor] = [nothing] * len(self._layers)
        if self._inputs:
            inputs = self._inputs(self._look_up(self._inputs.embed, tokens), residual)
        for index, (layer, slides) in enumerate(self._layers):
            if index in self.taps:
                tapped[index] = residual.clone()
            residual = layer(residual, ringed if slides else layout, inputs[index])
        tapped[len(self._layers)] = residual
        return residual, torch.cat([nothing, *(tapped[tap] for tap in self.taps)], dim=1)

    def logits(self, residual: Tensor) -> Tensor:
        logits = self.head(self.backend.rms_norm(residual, self._norm))
        if cap := self.config.stack.final_logit_softcapping:
            logits.div_(cap).tanh_().mul_(cap)
        logits = self._group.side_by_side(logits) if self._group else logits
        if self._suppressed is not None:
            logits.index_fill_(1, self._suppressed, _SUPPRESSED)
        return logits

    def keep(self, layout: Layout, leaves: Tensor) -> None:
        """After `forward`: make the path to each segment's leaf its next positions."""
        for cache in self.caches:
            self.backend.compact(cache, layout, leaves)
        for cache in self.rings:
            self.backend.compact(cache, layout.in_rings(self._ring_pages), leaves)
        if self._recurrences:
            self._recurrences[0].commit_all(self._recurrences, layout, leaves)

    def copy_state_slot(self, source: int, destination: int) -> None:
        for recurrence in self._recurrences:
            for held in (recurrence.states, recurrence.tails):
                held[destination] = held[source]
        for tensor in (each for cache in self.rings for each in cache.tensors):
            rings = tensor.unflatten(1, (-1, self._ring_pages))
            rings[:, destination] = rings[:, source]

    def _look_up(self, embed: Embedding, tokens: Tensor) -> Tensor:
        if not self._group:
            return embed(tokens)
        each = self.config.vocab_size // self._group.size
        return self._group.sum(embed(tokens % each) * (tokens // each == self._group.rank)[:, None])

    def _new_caches(
        self, caches: list[KVCache], pages: int, sliding: bool
    ) -> dict[int, tuple[KVCache, int]]:
        """Adds one for each shape of heads. Gives each of the stack's layers its place in them."""
        alike: dict[tuple[int, int], list[int]] = {}
        places: dict[int, tuple[KVCache, int]] = {}
        owners = self.memory.layers(sliding)
        for index, layer in enumerate(self.config.stack.layers):
            if isinstance(mixer := layer.mixer, stack.Attention) and mixer in owners:
                alike.setdefault((mixer.num_key_value_heads, mixer.head_dim), []).append(index)
        for heads, layers in alike.items():
            caches.append(self.backend.cache(len(layers), pages, *heads))
            places |= {layer: (caches[-1], place) for place, layer in enumerate(layers)}
        return places


def _build_tables(build: Builder, head: str, ids: Tensor | None) -> tuple[Embedding, Linear]:
    """The head has no norm, so that a drafter can use it too."""
    backend, table = build.backend, build.read(stack.EMBEDDING)
    if ids is not None:
        return backend.embedding(table), backend.linear([build.read(head)[ids.long()]])
    ties = build.weights.quantized or backend.ties(format_of(table), table.shape[1])
    if head == stack.EMBEDDING and ties:
        return backend.tied(table)
    return backend.embedding(table), build.linear([head.removesuffix(".weight")])
