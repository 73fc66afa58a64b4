"""Which proposer runs each kind of drafter checkpoint."""

from collections.abc import Callable
from typing import Any, NamedTuple

from paceline_kernels.reference import Backend, Embedding, Linear
from paceline_workers.checkpoints.drafters import BlockConfig, DrafterCheckpoint, DrafterConfig
from paceline_workers.checkpoints.targets import TargetCheckpoint
from paceline_workers.drafter.block.device import DeviceDrafter
from paceline_workers.drafter.block.host import BlockDrafter
from paceline_workers.drafter.proposer import Proposer
from paceline_workers.models.dflash import DFlashModel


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


PROPOSERS: dict[type[DrafterConfig], Callable[[Parts], Proposer]] = {
    BlockConfig: _block,
}
