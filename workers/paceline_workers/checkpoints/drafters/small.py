"""An ordinary model as the drafter for a larger one of its family."""

from typing import ClassVar

from pydantic import PositiveInt

from paceline_workers.checkpoints.drafters.config import DrafterCheckpoint, DrafterConfig
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.targets import TargetCheckpoint, TargetConfig


class SmallModelConfig(DrafterConfig):
    borrows: ClassVar[bool] = False

    own: TargetConfig
    shared: PositiveInt
    """Ids below this mean the same to both models, but for the `differing` ones."""
    differing: frozenset[int] = frozenset()

    @property
    def lineage(self) -> str:
        return "small model"


def as_drafter(
    small: TargetCheckpoint, target: TargetConfig | None, overrides: Overrides
) -> DrafterCheckpoint[SmallModelConfig]:
    """It trusts that the ids agree: comparing their texts takes the tokenizers."""
    own = small.config
    overrides.allow_only((), f"{own.source} is an ordinary model")
    size = (target or own).vocab_size
    shared = min(size, own.vocab_size)
    config = SmallModelConfig(stack=own.stack, vocab_size=size, own=own, shared=shared)
    return DrafterCheckpoint(config, small.weights, own.architecture)
