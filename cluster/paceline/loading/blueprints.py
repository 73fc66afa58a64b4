"""What an engine will be, worked out before anything loads. The loader and `plan` both use it."""

from collections.abc import Callable, Collection
from typing import NamedTuple, TypeVar

from paceline.config import Settings
from paceline.loading import sizing
from paceline.loading.backends import Card, drafter_backend, target_backend
from paceline.loading.capacity import (
    Capacity,
    NoRoom,
    Room,
    drafter_pages,
    find_room,
    gib,
    target_capacity,
)
from paceline.loading.footprints import DrafterFootprint, TargetFootprint
from paceline.loading.models import M, Models, with_next_drafter
from paceline_kernels.reference import Backend
from paceline_workers.checkpoints.drafters import DrafterCheckpoint
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.checkpoints.targets.sharding import shard
from paceline_workers.errors import PacelineError

T = TypeVar("T")
_HOST_FILL = 0.8  # The rest is for the caches and the processes.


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
    projection: DrafterCheckpoint | None
    """With a thin link, the part of a split drafter that the target runs."""


def open_shard(settings: Settings, whole: TargetCheckpoint, rank: int) -> TargetCheckpoint:
    ranks = settings.tensor_parallel_size
    return shard(whole, rank, ranks) if ranks > 1 else whole


def target_blueprint(
    settings: Settings, models: Models, gpu_share: float, card: Card | None, colocated: bool
) -> TargetBlueprint:
    whole, drafter = models.open_with_adapters(), None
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
    projection = None
    if settings.thin_link and (split := models.open_drafter(whole.config, settings.overrides)):
        projection, _ = split.cut_after_projection()
    target = TargetFootprint(settings, checkpoint, backend, len(models.taps), projection)
    if guest:
        _check_host(models, room, target.weights + guest.weights)
    capacity = target_capacity(settings, models, target, room, guest)
    return TargetBlueprint(checkpoint, backend, capacity, drafter, projection)


def drafter_blueprint(
    settings: Settings, models: Models, gpu_share: float, card: Card | None
) -> tuple[DrafterBlueprint, int]:
    """For a drafter in a replica of its own, with its number of pages."""
    target = models.open_target()
    checkpoint = models.open_drafter(target.config, settings.overrides)
    assert checkpoint
    if settings.thin_link:
        _, checkpoint = checkpoint.cut_after_projection()
    backend = drafter_backend(settings, checkpoint.config.stack, gpu_share, card)
    footprint = DrafterFootprint(settings, checkpoint, target, backend)
    room = find_room(settings, backend, gpu_share, card)
    if settings.drafter_gpus is None and not settings.drafter_nodes:  # So it is beside a target.
        _check_host(models, room, sizing.target_bytes(target, backend) + footprint.weights)
    pages = drafter_pages(settings, models, footprint, room)
    return DrafterBlueprint(checkpoint, target, backend, (), footprint), pages


def first_that_fits(settings: Settings, models: M, draw: Callable[[M], T]) -> tuple[M, T]:
    """What `draw` makes of the models, with the next drafter while an unnamed one is refused.

    It may not fit, or this node may be unable to fetch what the launcher's could.
    """
    while True:
        try:
            return models, draw(models)
        except PacelineError as refusal:
            if models.fallbacks:
                draw(models.without_draft_model())  # Raises if the drafter is not to blame.
            models = with_next_drafter(models, settings, refusal)


def _check_host(models: Models, room: Room, weights: int) -> None:
    """A CPU has no budget for weights, but a drafter that nobody asked for must not exhaust it."""
    if models.fallbacks and room.device is None and weights > room.host * _HOST_FILL:
        raise NoRoom(f"with it the weights take {gib(weights)} of this machine's {gib(room.host)}")
