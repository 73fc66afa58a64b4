"""Opening a target, whatever its architecture and format."""

from pathlib import Path

from paceline_workers.checkpoints.hub import locate
from paceline_workers.checkpoints.targets import folder, llamacpp
from paceline_workers.checkpoints.targets.config import TargetCheckpoint, TargetConfig

__all__ = ["TargetCheckpoint", "TargetConfig", "open_target", "read_target_config"]


def open_target(ref: str) -> TargetCheckpoint:
    path = locate(ref)
    checkpoint = folder.read(path) if path.is_dir() else llamacpp.read(path)
    checkpoint.weights.check(checkpoint.config.shapes())
    return checkpoint


def read_target_config(path: Path) -> TargetConfig:
    """A folder need not hold its weights."""
    return folder.read_config(path) if path.is_dir() else llamacpp.read(path).config
