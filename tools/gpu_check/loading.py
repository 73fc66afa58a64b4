"""A synthetic pair, as the loader of `paceline serve` takes it."""

from dataclasses import dataclass, field

from paceline.models import Models
from paceline_workers.checkpoints.drafters import DrafterCheckpoint, Overrides
from paceline_workers.checkpoints.targets import TargetCheckpoint, TargetConfig
from tools.gpu_check.synthetic import Pair


@dataclass(frozen=True)
class Synthetic(Models):
    pair: Pair = field(kw_only=True)

    @classmethod
    def of(cls, pair: Pair, max_model_len: int) -> "Synthetic":
        drafter = f"{pair.name}'s drafter"
        return cls(pair.name, pair.name, drafter, False, pair.taps, max_model_len, {}, pair=pair)

    def open_target(self) -> TargetCheckpoint:
        return self.pair.target()

    def open_drafter(self, target: TargetConfig, overrides: Overrides) -> DrafterCheckpoint:
        return self.pair.drafter_checkpoint()
