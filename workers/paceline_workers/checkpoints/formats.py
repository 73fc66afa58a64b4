"""Opening a drafter, whatever its format."""

from paceline_workers.checkpoints.drafter import DrafterCheckpoint
from paceline_workers.checkpoints.drafter_folder import read_folder
from paceline_workers.checkpoints.drafter_gguf import read_gguf
from paceline_workers.checkpoints.hub import locate
from paceline_workers.checkpoints.target import TargetConfig


def open_drafter(ref: str, target: TargetConfig) -> DrafterCheckpoint:
    """Refuses a drafter that is unsound in itself, or that does not fit the target."""
    path = locate(ref)
    checkpoint = read_folder(path) if path.is_dir() else read_gguf(path)
    checkpoint.check(target)
    return checkpoint
