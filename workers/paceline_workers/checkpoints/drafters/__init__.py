"""Opening a drafter, whatever its format."""

from dataclasses import replace
from pathlib import Path
from typing import Literal

from paceline_workers.checkpoints.drafters import eagle3, folder, llamacpp, lucebox, mtp
from paceline_workers.checkpoints.drafters.checks import check_drafter
from paceline_workers.checkpoints.drafters.config import (
    BlockCheckpoint,
    BlockConfig,
    DrafterCheckpoint,
    DrafterConfig,
)
from paceline_workers.checkpoints.drafters.mtp import MTP
from paceline_workers.checkpoints.drafters.side_file import add_heads
from paceline_workers.checkpoints.drafters.small import as_drafter
from paceline_workers.checkpoints.files import config_file, read_json
from paceline_workers.checkpoints.formats import Maker
from paceline_workers.checkpoints.gguf_file import GgufFile
from paceline_workers.checkpoints.gguf_names import holds_drafter
from paceline_workers.checkpoints.hub import locate
from paceline_workers.checkpoints.lineage import folder_format
from paceline_workers.checkpoints.overrides import Overrides
from paceline_workers.checkpoints.stack import EMBEDDING
from paceline_workers.checkpoints.targets import TargetConfig, open_target
from paceline_workers.errors import PacelineError

__all__ = [
    "MTP",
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
    """An ordinary model is not, though it may draft for a larger one."""
    return _kind(path) is not None


def open_drafter(
    ref: str, target: TargetConfig | None, overrides: Overrides | None = None
) -> DrafterCheckpoint:
    """Refuses a drafter that is unsound in itself, or that does not fit the target."""
    overrides = overrides or Overrides()
    if ref == MTP:
        return mtp.read_own(target, overrides)
    match _kind(path := locate(ref, drafter=True)):
        case "block":
            return open_block_drafter(str(path), target, overrides)
        case "EAGLE-3":
            return eagle3.read(path, target, overrides)
        case "MTP":
            return mtp.read(path, target, overrides)
    return as_drafter(open_target(str(path)), target, overrides)


def open_block_drafter(
    ref: str,
    target: TargetConfig | None,
    overrides: Overrides | None = None,
    heads: Path | None = None,
) -> BlockCheckpoint:
    if (kind := "MTP" if ref == MTP else _kind(locate(ref, drafter=True))) in ("EAGLE-3", "MTP"):
        raise PacelineError(
            f"{ref} is an {kind} drafter, and only block drafters are converted or trained. "
            "Give it to --drafter as it is"
        )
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
    if folder_format(read_json(config_file(path))) == "EAGLE-3":
        return eagle3.describe(path, target, overrides, make)
    return _paired(folder.describe(path, overrides, target.vocab_size, make), target)


def _kind(path: Path) -> Literal["block", "EAGLE-3", "MTP"] | None:
    if path.is_dir():
        if eagle3.is_in(path):
            return "EAGLE-3"
        return "block" if folder_format(read_json(config_file(path))) else None
    if not holds_drafter(file := GgufFile(path)):
        return None
    if file.architecture == eagle3.ARCHITECTURE:
        return "EAGLE-3"
    return "MTP" if "nextn_predict_layers" in file else "block"


def _paired(checkpoint: BlockCheckpoint, target: TargetConfig | None) -> BlockCheckpoint:
    check_drafter(checkpoint, target)
    if target:
        known: dict[str, float] = {
            "vocab_size": target.vocab_size,
            "num_target_layers": len(target.stack.layers),
        }
        # z-lab trains through the target's own module, which in Gemma scales. speculators copies.
        borrows = EMBEDDING not in checkpoint.weights and checkpoint.format != "speculators"
        if borrows and "input_embedding_scale" not in checkpoint.config.model_fields_set:
            known["input_embedding_scale"] = target.stack.embedding_scale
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
