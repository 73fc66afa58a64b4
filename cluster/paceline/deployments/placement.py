"""How a cluster's GPUs are divided between targets and drafters."""

import math

from paceline.config import Settings
from paceline.models import Models

# Of a card that a drafter shares with targets. A block drafter is a few of a target's layers.
_DRAFTER_SHARE = 0.25


def gpu_shares(settings: Settings, models: Models, gpus: int) -> tuple[float, float]:
    """The share of one GPU for each target and for each drafter, such that all of them fit."""
    drafters = settings.drafter_replicas if models.block_drafter else 0
    if gpus == 0:
        target = drafter = 0.0
    elif gpus > settings.targets or not drafters:
        target = 1 / math.ceil(settings.targets / gpus)
        drafter = 1 / math.ceil(drafters / (gpus - settings.targets)) if drafters else 0
    else:
        target = (1 - _DRAFTER_SHARE) / math.ceil(settings.targets / gpus)
        drafter = _DRAFTER_SHARE / math.ceil(drafters / gpus)
    return (
        _round_down(target) if settings.target_gpus is None else settings.target_gpus,
        _round_down(drafter) if settings.drafter_gpus is None else settings.drafter_gpus,
    )


def _round_down(share: float) -> float:
    return math.floor(share * 1000) / 1000
