"""Which proposer runs each kind of drafter checkpoint."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from paceline_kernels.reference import Backend, Embedding, Linear
from paceline_workers.checkpoints.drafters import BlockConfig, DrafterCheckpoint, DrafterConfig
from paceline_workers.checkpoints.drafters.eagle3 import Eagle3Config
from paceline_workers.checkpoints.drafters.mtp import MtpConfig
from paceline_workers.checkpoints.drafters.small import SmallModelConfig
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.drafter.block.device import DeviceDrafter
from paceline_workers.drafter.block.host import BlockDrafter
from paceline_workers.drafter.proposer import Proposer
from paceline_workers.drafter.stepwise.device import DevicePasses
from paceline_workers.drafter.stepwise.passes import Passes
from paceline_workers.drafter.stepwise.proposer import StepwiseDrafter
from paceline_workers.models.dflash import DFlashModel
from paceline_workers.models.eagle import Eagle3Model, MtpModel
from paceline_workers.models.small import SmallModel
from paceline_workers.models.stepwise import StepwiseModel


class Parts(NamedTuple):
    """What the loader has worked out for a proposer."""

    checkpoint: DrafterCheckpoint[Any]
    """Of the kind that the row is for."""
    target: TargetCheckpoint
    backend: Backend
    positions: int
    pages: int
    embed: Embedding | None
    head: Linear | None
    """A colocated target's own, where they can be shared."""
    graphs: bool
    max_rows: int


def _block(parts: Parts) -> Proposer:
    checkpoint, target, backend, positions, pages, embed, head, graphs, max_rows = parts
    model = DFlashModel(checkpoint, target, backend, positions, pages, embed, head)
    if backend.asynchronous:
        return DeviceDrafter(model, graphs, max_rows)
    return BlockDrafter(model)


def stepwise(model: StepwiseModel, parts: Parts, state_slots: int = 0) -> Proposer:
    if parts.backend.asynchronous:
        return StepwiseDrafter(DevicePasses(model, parts.max_rows, parts.graphs), state_slots)
    return StepwiseDrafter(Passes(model, parts.max_rows), state_slots)


def _small(parts: Parts) -> Proposer:
    model = SmallModel(parts.checkpoint, parts.backend, parts.positions, parts.pages)
    return stepwise(model, parts, parts.checkpoint.config.state_slots)


def _reading_features(network: type[Eagle3Model | MtpModel], parts: Parts) -> Proposer:
    checkpoint, target, backend, positions, pages, embed, head, *_ = parts
    return stepwise(network(checkpoint, target, backend, positions, pages, embed, head), parts)


PROPOSERS: dict[type[DrafterConfig], Callable[[Parts], Proposer]] = {
    BlockConfig: _block,
    SmallModelConfig: _small,
    Eagle3Config: partial(_reading_features, Eagle3Model),
    MtpConfig: partial(_reading_features, MtpModel),
}
