"""Whether models fit given cards, and if not, what would. The arithmetic is the loader's."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from paceline.config import Settings
from paceline.loading import sizing
from paceline.loading.backends import Card, target_backend
from paceline.loading.blueprints import (
    drafter_blueprint,
    first_that_fits,
    open_shard,
    target_blueprint,
)
from paceline.loading.capacity import GRAPH_ROWS, NoRoom
from paceline.loading.described import Described
from paceline.loading.placement import gpu_shares, placed
from paceline_kernels.layout import PAGE_SIZE
from paceline_workers.errors import PacelineError

_SMALLER_FORMATS = ("Q8_0", "Q6_K", "Q5_K_M", "Q4_K_M")
_USEFUL_TOKENS = 16_384
_RANKS = (2, 4, 8, 16)
_CARD_GIB = (16, 24, 32, 40, 48, 80, 96, 140, 180)


@dataclass(frozen=True)
class Plan:
    """The figures are for one replica of each kind."""

    fits: bool
    placement: str
    weight_bytes: int
    """The target's, over all its cards."""
    weight_types: Mapping[str, str]
    """For each type that its matrices are stored in, the one that a card holds them in."""
    cache_tokens: int = 0
    max_model_len: int = 0
    max_num_seqs: int = 0
    graph_rows: int = 0
    card_bytes: Mapping[str, int] = field(default_factory=dict)
    """On the target's first card, for each purpose."""
    drafter_card_bytes: Mapping[str, int] = field(default_factory=dict)
    """The same for a drafter in a replica of its own."""
    host_bytes: int = 0
    reason: str | None = None
    """Why it does not fit."""


@dataclass(frozen=True)
class Setup:
    settings: Settings
    models: Described
    gpus: int
    memory: int
    """Of each card."""

    def plan(self) -> Plan:
        settings, models = placed(self.settings, self.models, self.gpus), self.models
        share, drafter_share = gpu_shares(settings, models, self.gpus)
        card, colocated = Card(self.memory, runs=False), settings.placement == "colocated"
        shard = open_shard(settings, models.open_target(), rank=0)
        backend = target_backend(settings, shard.config.stack, share, card)
        weight_bytes = settings.tensor_parallel_size * sizing.target_bytes(shard, backend)
        given = settings.placement, weight_bytes, sizing.held_types(shard.weights, backend)
        drafter_uses = {}
        try:
            capacity = target_blueprint(settings, models, share, card, colocated).capacity
            if drafter_share:
                drafter, pages = drafter_blueprint(settings, models, drafter_share, card)
                cache = {"the drafter's cache": pages * drafter.footprint.page_bytes}
                drafter_uses = {**drafter.footprint.needs(GRAPH_ROWS[0]), **cache}
        except NoRoom as refusal:
            return Plan(False, *given, reason=refusal.args[0])
        return Plan(
            *(True, *given),
            *(
                capacity.pages * PAGE_SIZE,
                capacity.positions,
                capacity.state_slots,
                capacity.graph_rows,
            ),
            *(capacity.uses, drafter_uses, capacity.host_bytes),
        )

    def as_served(self) -> "Setup":
        """With the drafter that a server would end up with, if the user named none."""

        def draw(models: Described) -> None:
            if reason := replace(self, models=models).plan().reason:
                raise NoRoom(reason)

        with contextlib.suppress(NoRoom):
            return replace(self, models=first_that_fits(self.settings, self.models, draw)[0])
        return self

    def remedies(self) -> dict[str, Plan]:
        """By their options. Each kind of change goes on until it leaves a cache of some use."""
        found, enough = {}, min(_USEFUL_TOKENS, self.models.max_model_len)
        for changes in self._changes():
            for options, setup in changes:
                with contextlib.suppress(PacelineError):  # Not every size divides a model.
                    if (plan := setup.plan()).fits:
                        found[options] = plan
                    if plan.cache_tokens >= enough:
                        break
        if found or self.models.weights == (least := _SMALLER_FORMATS[-1]):
            return found
        further = self._stored_as(least).remedies()
        return {f"--weights {least} {options}": plan for options, plan in further.items()}

    def _changes(self) -> Iterator[list[tuple[str, "Setup"]]]:
        settings, models = self.settings, self.models
        if settings.max_model_len:
            yield [("without --max-model-len", self._with(max_model_len=None))]
        if settings.kv_cache_memory_bytes:
            yield [("without --kv-cache-memory-bytes", self._with(kv_cache_memory_bytes=None))]
        if settings.kv_cache_dtype == "auto":
            yield [("--kv-cache-dtype int8", self._with(kv_cache_dtype="int8"))]
        if models.draft_model:
            if not settings.drafters:
                yield [("--placement colocated", self._with(placement="colocated"))]
            yield [("--drafter lookup", replace(self, models=models.without_draft_model()))]
        yield from ([(f"--weights {each}", self._stored_as(each))] for each in _SMALLER_FORMATS)
        yield list(self._more_cards())
        yield [(f"--gpu-memory {gib}", replace(self, memory=gib * 2**30)) for gib in _CARD_GIB]

    def _more_cards(self) -> Iterator[tuple[str, "Setup"]]:
        for ranks in _RANKS:
            gpus = max(self.gpus, ranks * self.settings.targets)
            setup = replace(self._with(tensor_parallel_size=ranks), gpus=gpus)
            yield f"--gpus {gpus} --tensor-parallel-size {ranks}", setup

    def _stored_as(self, weights: str) -> "Setup":
        return replace(self, models=replace(self.models, weights=weights))

    def _with(self, **changes: Any) -> "Setup":
        return replace(self, settings=self.settings.model_copy(update=changes))
