"""What an engine will be, worked out before anything loads. The loader and `plan` both use it."""

from collections.abc import Collection
from typing import NamedTuple

from paceline.config import Settings
from paceline.loading import sizing
from paceline.loading.backends import Card, drafter_backend, target_backend
from paceline.loading.capacity import Capacity, drafter_pages, find_room, target_capacity
from paceline.loading.footprints import DrafterFootprint, TargetFootprint
from paceline.loading.models import Models
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafters import DrafterCheckpoint
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.checkpoints.targets.sharding import shard


class DrafterBlueprint(NamedTuple):
    checkpoint: DrafterCheckpoint
    target: TargetCheckpoint
    backend: Backend
    lent: Collection[str]
    """Which of its embedding and head a colocated target shares."""
    footprint: DrafterFootprint


class TargetBlueprint(NamedTuple):
    checkpoint: TargetCheckpoint
    """The first rank's shard."""
    backend: Backend
    capacity: Capacity
    drafter: DrafterBlueprint | None


def open_shard(settings: Settings, whole: TargetCheckpoint, rank: int) -> TargetCheckpoint:
    ranks = settings.tensor_parallel_size
    return shard(whole, rank, ranks) if ranks > 1 else whole


def target_blueprint(
    settings: Settings, models: Models, gpu_share: float, card: Card | None, colocated: bool
) -> TargetBlueprint:
    whole, drafter = models.open_target(), None
    checkpoint = open_shard(settings, whole, rank=0)
    backend = target_backend(settings, checkpoint.config.stack, gpu_share, card)
    if colocated and (theirs := models.open_drafter(whole.config, settings.overrides)):
        ranks = settings.tensor_parallel_size
        own = drafter_backend(settings, theirs.config.stack, gpu_share, card, ranks)
        # A rank has only its part of the vocabulary, so it has nothing whole to lend.
        lent = sizing.lendable(whole, backend, theirs, own) if ranks == 1 else set()
        footprint = DrafterFootprint(settings, theirs, whole, own, lent)
        drafter = DrafterBlueprint(theirs, whole, own, lent, footprint)
    room = find_room(settings, backend, gpu_share, card)
    guest = drafter.footprint if drafter else None
    target = TargetFootprint(settings, checkpoint, backend, len(models.taps))
    capacity = target_capacity(settings, models, target, room, guest)
    return TargetBlueprint(checkpoint, backend, capacity, drafter)


def drafter_blueprint(
    settings: Settings, models: Models, gpu_share: float, card: Card | None
) -> tuple[DrafterBlueprint, int]:
    """For a block drafter in a replica of its own, with its number of pages."""
    target = models.open_target()
    checkpoint = models.open_drafter(target.config, settings.overrides)
    assert checkpoint
    backend = drafter_backend(settings, checkpoint.config.stack, gpu_share, card)
    footprint = DrafterFootprint(settings, checkpoint, target, backend)
    room = find_room(settings, backend, gpu_share, card)
    pages = drafter_pages(settings, models, footprint, room)
    return DrafterBlueprint(checkpoint, target, backend, (), footprint), pages
