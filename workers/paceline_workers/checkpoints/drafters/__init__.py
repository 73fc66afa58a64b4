"""Opening a drafter, whatever its format."""

from dataclasses import replace
from pathlib import Path

from paceline_workers.checkpoints.drafters import folder, llamacpp, lucebox
from paceline_workers.checkpoints.drafters.checks import check_drafter
from paceline_workers.checkpoints.drafters.config import (
    BlockCheckpoint,
    BlockConfig,
    DrafterCheckpoint,
    DrafterConfig,
)
from paceline_workers.checkpoints.drafters.side_file import add_heads
from paceline_workers.checkpoints.drafters.small import as_drafter
from paceline_workers.checkpoints.files import read_json
from paceline_workers.checkpoints.formats import Maker
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.gguf_names import holds_drafter
from paceline_workers.checkpoints.hub import locate
from paceline_workers.checkpoints.lineage import folder_format
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.targets import TargetConfig, open_target
from paceline_workers.errors import PacelineError

__all__ = [
    "BlockCheckpoint",
    "BlockConfig",
    "DrafterCheckpoint",
    "DrafterConfig",
    "Overrides",
    "describe_drafter",
    "is_drafter",
    "open_block_drafter",
    "open_drafter",
]

_SIDE_FILE = "dflash_aux_heads.pt"


def is_drafter(path: Path) -> bool:
    if path.is_dir():
        return folder_format(read_json(path / "config.json")) is not None
    return holds_drafter(GgufFile(path))


def open_drafter(
    ref: str, target: TargetConfig | None, overrides: Overrides | None = None
) -> DrafterCheckpoint:
    """Refuses a drafter that is unsound in itself, or that does not fit the target."""
    if is_drafter(path := locate(ref, drafter=True)):
        return open_block_drafter(str(path), target, overrides)
    return as_drafter(open_target(str(path)), target, overrides or Overrides())


def open_block_drafter(
    ref: str,
    target: TargetConfig | None,
    overrides: Overrides | None = None,
    heads: Path | None = None,
) -> BlockCheckpoint:
    path, overrides = locate(ref, drafter=True), overrides or Overrides()
    if path.is_dir():
        checkpoint = folder.read(path, overrides)
        if not (heads or checkpoint.config.head) and (path / _SIDE_FILE).exists():
            heads = path / _SIDE_FILE
    else:
        checkpoint = _read_gguf(GgufFile(path), target, overrides)
    if heads:
        checkpoint = add_heads(checkpoint, heads)
    return _paired(checkpoint, target)


def describe_drafter(
    path: Path, target: TargetConfig, overrides: Overrides, make: Maker
) -> DrafterCheckpoint:
    """The same from a config.json, or a folder that has one. `make` stands in for the weights."""
    return _paired(folder.describe(path, overrides, target.vocab_size, make), target)


def _paired(checkpoint: BlockCheckpoint, target: TargetConfig | None) -> BlockCheckpoint:
    check_drafter(checkpoint, target)
    if target:
        known = {"vocab_size": target.vocab_size, "num_target_layers": len(target.stack.layers)}
        checkpoint = replace(checkpoint, config=checkpoint.config.model_copy(update=known))
    return checkpoint


def _read_gguf(
    file: GgufFile, target: TargetConfig | None, overrides: Overrides
) -> BlockCheckpoint:
    if file.architecture == llamacpp.ARCHITECTURE:
        return llamacpp.read(file, overrides)
    if file.architecture in lucebox.ARCHITECTURES:
        return lucebox.read(file, target, overrides)
    raise PacelineError(
        f"{file.path}: general.architecture is {file.architecture!r}, which is not a drafter that "
        f"Paceline runs. Use one of {', '.join([llamacpp.ARCHITECTURE, *lucebox.ARCHITECTURES])}"
    )
